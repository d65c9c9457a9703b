#!/usr/bin/env bash
# Installs Debian's Chromium for the page's tests, if there is none and this user can.
# Otherwise those tests are skipped, or fail under WAFERC_REQUIRE_BROWSER.
set -u
for name in "${CHROMIUM:-chromium}" chromium-browser google-chrome; do
    command -v "$name" >/dev/null && exit 0
done
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null && exit 0
fi
echo "Chromium is missing and could not be installed, so the report page cannot be tested." >&2
