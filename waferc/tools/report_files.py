"""Writes an artifact's report as a page or a picture."""

import os
from pathlib import Path

from codegen.report.page.document import render_page
from codegen.report.page.floor_plan import floor_plans
from codegen.report.page.overlays import OVERLAYS
from wafer_model.errors import Error
from wafer_model.files import write_atomically
from waferc.program import Program, load
from waferc.tools.destinations import check_destinations

PathLike = str | os.PathLike[str]


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


def save_report(
    program: Program | PathLike,
    *,
    html: PathLike | None = None,
    svg: PathLike | None = None,
    png: PathLike | None = None,
    trace: PathLike | None = None,
    ir: PathLike | None = None,
    overlay: str = "kind",
    name: str | None = None,
) -> list[Path]:
    """Writes the page and the pictures that are named, of a Program or an artifact's folder.

    The page takes a timeline from `trace` and each stage's IR from the folder `ir`. `overlay`
    colours the pictures. `name` heads them all, and is the folder's by default.
    """
    named = {"html": html, "svg": svg, "png": png}
    files = {kind: Path(path) for kind, path in named.items() if path is not None}
    overlay = overlay.strip().lower().replace("utilisation", "utilization")
    if overlay not in OVERLAYS:
        raise Error(f"overlay {overlay!r} is unknown. Use {', '.join(OVERLAYS)}.")
    if html is None and (trace is not None or ir is not None):
        raise Error("a trace and IR are shown only on the page. Add --html FILE.")
    if not files:
        raise Error("there is no file to write the report to. Name one with html, svg or png.")
    folder = None if isinstance(program, Program) else Path(program)
    check_destinations(files.values(), filter(None, (folder, _path(trace))))
    program = program if isinstance(program, Program) else load(program)
    name = name or (folder.resolve().name if folder else "model")
    report, plans = program.report, floor_plans(program._fed_phases()[0], program.report)
    contents = {}
    if html is not None:
        page = render_page(name, report, program.target, plans, _path(trace), _path(ir))
        contents["html"] = page.encode()
    for kind in ("svg", "png"):
        if kind in files:
            from codegen.report.page.picture import render_picture  # Matplotlib is slow to import.

            contents[kind] = render_picture(name, report, plans, overlay, kind)
    for kind, content in contents.items():
        write_atomically(files[kind], content)
    return list(files.values())
