"""The commands that explain a compile."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import waferc
from waferc.cli.options import (
    Bindings,
    Dims,
    Folder,
    Model,
    Shapes,
    given_options,
    with_compile_flags,
)

_SWEPT = ("batch", "precision", "mode", "replicas", "target")
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def _file(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning)


def _say_written(paths: list[Path], as_json: bool) -> None:
    from codegen.report.formatting import printable

    for path in paths:
        print(printable(f"Wrote {path}"), file=sys.stderr if as_json else sys.stdout)


def report(
    folder: Folder,
    as_json: AsJson = False,
    html: Annotated[Path | None, _file("FILE", "Write the report as one offline page.")] = None,
    svg: Annotated[Path | None, _file("FILE", "Draw the floor plan as SVG.")] = None,
    png: Annotated[Path | None, _file("FILE", "Draw the floor plan as PNG.")] = None,
    overlay: Annotated[
        str, typer.Option(metavar="kind|busy|utilization|memory|links", help="Colours the picture.")
    ] = "kind",
    trace: Annotated[
        Path | None, _file("FILE.json", "Add a timeline to the page, from `simulate --trace`.")
    ] = None,
    ir: Annotated[
        Path | None, _file("FOLDER", "Add each stage's IR to the page, from `compile --dump-ir`.")
    ] = None,
) -> None:
    """Print an artifact's compile report, or write it as a page or a picture."""
    from wafer_model.artifact import folder as artifact

    if overlay != "kind" and not (svg or png):
        raise waferc.Error("--overlay colours a picture. Add --svg FILE or --png FILE.")
    if writes := any((html, svg, png, trace, ir)):
        files = {"html": html, "svg": svg, "png": png, "trace": trace, "ir": ir}
        _say_written(waferc.save_report(folder, overlay=overlay, name=None, **files), as_json)
    if as_json or not writes:
        found = artifact.load(folder)
        print(json.dumps(found.report, indent=1) if as_json else found.report_text.rstrip("\n"))


def _values(given: list[str] | None) -> list[str]:
    """A flag may be repeated, or hold a list with commas."""
    parts = ([text] if Path(text).is_file() else text.split(",") for text in given or [])
    return [value.strip() for values in parts for value in values]


@with_compile_flags(*_SWEPT)
def sweep(
    context: typer.Context,
    model: Model,
    batch: Annotated[
        list[str] | None, typer.Option(metavar="N,...", help="Default: the model's own.")
    ] = None,
    precision: Annotated[
        list[str] | None, typer.Option(metavar="fp32,mixed", help="Default: both.")
    ] = None,
    mode: Annotated[
        list[str] | None, typer.Option(metavar="auto,pipelined,streaming", help="Default: auto.")
    ] = None,
    replicas: Annotated[
        list[str] | None, typer.Option(metavar="N,...|auto", help="Default: 1.")
    ] = None,
    try_replicas: Annotated[
        bool, typer.Option(help="Add a row wherever replicas beat one copy.")
    ] = True,
    target: Annotated[
        list[str] | None, typer.Option(metavar="wse2,wse3,WxH,FILE.json", help="Default: wse2.")
    ] = None,
    smallest: Annotated[
        bool, typer.Option(help="Search for the smallest fabric that fits.")
    ] = True,
    plot: Annotated[Path | None, _file("FILE.svg|FILE.png", "Also draw the results.")] = None,
    as_json: AsJson = False,
    dim: Dims = None,
    shape: Shapes = None,
    bind: Bindings = None,
    task: Annotated[
        str | None, typer.Option(metavar="train|prefill", help="MODEL is a config, as for plan.")
    ] = None,
    sequence: Annotated[
        int | None, typer.Option(metavar="N", help="With --task: tokens in a sequence.")
    ] = None,
    **_: Any,
) -> None:
    """Compile a model for each batch, precision, mode, replicas and target, and compare."""
    from waferc.tools.destinations import check_destinations
    from waferc.tools.sweeps.results import plot_format

    if plot:
        plot_format(plot)
        check_destinations([plot], [model])
    lists = {"batches": batch, "precisions": precision, "modes": mode, "targets": target}
    lists["replicas"] = replicas
    options: dict[str, Any] = {key: _values(given) for key, given in lists.items() if given}
    options |= given_options(context, *_SWEPT) | {"task": task, "sequence": sequence}
    if sys.stderr.isatty():
        options["progress"] = lambda doing: print(doing, file=sys.stderr)
    found = waferc.sweep(model, try_replicas=try_replicas, smallest=smallest, **options)
    print(json.dumps(found.to_json(), indent=1) if as_json else found)
    if plot:
        found.save_plot(plot)
        _say_written([plot], as_json)


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="An artifact from `waferc compile`.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The artifact to compare it with.")],
    as_json: AsJson = False,
) -> None:
    """Compare two artifacts: settings, speed, memory, kernels and weights."""
    difference = waferc.diff(a, b)
    print(json.dumps(difference.found, indent=1) if as_json else difference)


def register(app: typer.Typer) -> None:
    for command in (report, sweep, diff):
        app.command()(command)
