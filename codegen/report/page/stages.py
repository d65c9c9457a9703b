"""Reads the IR from `waferc compile --dump-ir`, and cuts it to the room that the page has."""

from pathlib import Path
from typing import Any

from codegen.fingerprint import in_comment
from codegen.report.formatting import printable
from codegen.report.page.packing import pack
from wafer_model.errors import Error

# Packed bytes for all stages together.
MOST_BYTES = 2_500_000
_LONGEST_LINE, _SHORTEST_LINE = 4000, 250
_REMEDY = "Write one with `waferc compile MODEL -o DIR --dump-ir FOLDER`"


def _read(folder: Path) -> dict[str, list[str]]:
    if not folder.is_dir():
        raise Error(f"{folder}: there is no such folder of IR. {_REMEDY}.")
    try:
        texts = {
            path.stem: path.read_text("utf-8", "replace") for path in sorted(folder.glob("*.mlir"))
        }
    except OSError as error:
        raise Error(
            f"{error.filename}: cannot read the IR ({error.strerror}). {_REMEDY}."
        ) from None
    if not texts:
        raise Error(f"{folder} holds no .mlir file. {_REMEDY}.")
    return {name: text.rstrip("\n").split("\n") for name, text in texts.items()}


def _stage(name: str, lines: list[str], width: int, count: int) -> dict[str, Any]:
    shown = [
        line
        if len(line) <= width
        else f"{line[:width]} ... ({len(line) - width:,} more characters)"
        for line in lines[:count]
    ]
    return {
        "name": printable(name),
        "lines": len(lines),
        "cut": len(lines) > count or any(len(line) > width for line in lines),
        "text": pack("\n".join(map(printable, shown)).encode()),
    }


def read_stages(folder: Path, build: str, most_bytes: int = MOST_BYTES) -> dict[str, Any]:
    """Refuses the IR of another build. `certain` is false if the IR names no build."""
    stages = _read(folder)
    builds = {in_comment(line) for lines in stages.values() for line in lines} - {None}
    if builds and build not in builds:
        raise Error(f"{folder} holds the IR of another build than this artifact. {_REMEDY}.")
    return {"list": _cut(stages, most_bytes), "certain": bool(builds)}


def _cut(stages: dict[str, list[str]], most_bytes: int) -> list[dict[str, Any]]:
    """Long lines, which are router tables, lose their ends first; then stages lose theirs."""
    width, count = _LONGEST_LINE, max(map(len, stages.values()))
    while True:
        found = [_stage(name, lines, width, count) for name, lines in stages.items()]
        if sum(len(stage["text"]) for stage in found) <= most_bytes or count <= 1:
            return found
        width, count = (width // 4, count) if width > _SHORTEST_LINE else (width, count // 2)
