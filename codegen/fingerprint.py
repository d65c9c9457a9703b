"""Names a build, so that a trace or a dump of IR can say which one it belongs to."""

import hashlib
import json
import re
from collections.abc import Sequence

from wafer_model.loader.phase import LoadedPhase
from wafer_model.records import to_plain

# The key in a trace's `otherData`.
TRACE_KEY = "waferc_build"
_COMMENT = "// waferc build "


def fingerprint(phases: Sequence[LoadedPhase]) -> str:
    """Of the target, the programs and the routes. Weights stay out, since training changes them."""
    digest = hashlib.sha256()
    for loaded in phases:
        digest.update(json.dumps(to_plain((loaded.target, loaded.phase.kernels))).encode())
        digest.update(loaded.phase.routes.astype("<i4").tobytes())
    return digest.hexdigest()[:16]


def as_comment(build: str) -> str:
    return f"{_COMMENT}{build}\n"


def in_comment(line: str) -> str | None:
    found = re.fullmatch(rf"{_COMMENT}(\w+)", line)
    return found[1] if found else None
