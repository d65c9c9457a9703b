"""Headless Chromium, for the report page's test and benchmark."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

MISSING = "there is no Chromium. Install it (apt install chromium), or set CHROMIUM to its path."
_NAMES = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


def find_chromium() -> str | None:
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else _NAMES
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        yield browser
        browser.close()


def watched_page(browser: Browser, file: Path, complaints: list[str]) -> Page:
    """An empty tab for `file`. Console messages, errors and other requests go to `complaints`."""
    page = browser.new_page(viewport={"width": 1440, "height": 900}, offline=True)

    def requested(url: str) -> None:
        if url != file.as_uri() and not url.startswith(("data:", "blob:")):
            complaints.append(f"request for {url}")

    page.on("request", lambda request: requested(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    return page


def open_report(page: Page, file: Path) -> None:
    """Returns once the page has filled itself in and been drawn."""
    page.goto(file.as_uri())
    page.wait_for_selector("body[data-ready]")
    page.evaluate("new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))")
