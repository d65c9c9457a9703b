"""The commands that find a pass at fault."""

import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import waferc
from waferc.cli.options import (
    Bindings,
    Dims,
    Shapes,
    TargetName,
    given_options,
    with_compile_flags,
)

if TYPE_CHECKING:
    from waferc.debug import Reduction

Subject = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A model, or a snapshot with its own settings.")
]
SomeInputs = Annotated[
    Path | None, typer.Option("--input", metavar="IN.npz", help="The inputs (default: random).")
]
Engines = Annotated[
    list[str] | None,
    typer.Option(
        metavar="fast|tiles|cycle", help="Run the artifact on this (default: fast, tiles)."
    ),
]


def _say(text: object) -> None:
    from codegen.report.formatting import printable

    print(printable(str(text)), flush=True)


def _arrays(path: Path | None) -> dict[str, Any] | None:
    from waferc.cli.npz import read_arrays

    return None if path is None else read_arrays(path)


def _engines(names: list[str] | None) -> list[str] | None:
    return [name.lower() for name in names] if names else None


@with_compile_flags()
def bisect(
    context: typer.Context,
    model: Subject,
    inputs: SomeInputs = None,
    expect: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="The right outputs, to judge the import.")
    ] = None,
    engine: Engines = None,
    target: TargetName = None,
    dim: Dims = None,
    shape: Shapes = None,
    bind: Bindings = None,
    **_: Any,
) -> None:
    """Run a model after every stage, and name the first pass and op that break it."""
    from waferc import debug

    if expect and not inputs:
        raise waferc.Error("--expect needs the inputs that give those outputs. Add --input IN.npz.")
    found = debug.bisect(
        model,
        _arrays(inputs),
        expected=_arrays(expect),
        engines=_engines(engine),
        show=lambda stage, verdict: _say(f"{stage:35} {verdict}"),
        **given_options(context),
    )
    _say(found)
    raise typer.Exit(1 if found.finding else 0)


def _passes_test(command: str, case: "Reduction") -> bool:
    with tempfile.TemporaryDirectory(prefix="waferc-reduce-") as folder:
        case.save(folder)
        try:
            words = [*shlex.split(command), folder]
            done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise waferc.Error(f"--test {command!r} cannot be run ({cause}). Check it.") from None
    return done.returncode == 0


@with_compile_flags()
def reduce(
    context: typer.Context,
    model: Subject,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="Where the small model goes.")
    ] = Path("reduced"),
    inputs: SomeInputs = None,
    test: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", help="Is given a candidate, and exits 0 if it still fails."
        ),
    ] = None,
    engine: Engines = None,
    target: TargetName = None,
    dim: Dims = None,
    shape: Shapes = None,
    bind: Bindings = None,
    **_: Any,
) -> None:
    """Shrink a failing model to a few ops that fail alike."""
    from waferc import debug
    from waferc.compiler.snapshot import check_writable

    if output.resolve() == model.resolve():
        raise waferc.Error(f"{output} is the model itself. Name another place with -o.")
    check_writable(output)

    def keep(case: "Reduction") -> None:
        # An interrupted run leaves the smallest so far.
        case.save(output)
        _say(f"{case.ops:,} op(s) fail")

    small = debug.reduce(
        model,
        _arrays(inputs),
        fails=None if test is None else lambda case: _passes_test(test, case),
        engines=_engines(engine),
        show=keep,
        **given_options(context),
    )
    if small.finding:
        _say(small.finding)
    _say(f"Wrote {output}: {small.ops:,} op(s), with their inputs and settings.")


def register(app: typer.Typer) -> None:
    app.command()(bisect)
    app.command()(reduce)
