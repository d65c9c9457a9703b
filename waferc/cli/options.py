"""The arguments and flags that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

import waferc

Model = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx or .keras file, or a SavedModel.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="An artifact from `waferc compile`.")]
Inputs = Annotated[Path, typer.Option("--input", metavar="IN.npz", help="The inputs, by name.")]
Output = Annotated[
    Path | None, typer.Option("-o", "--output", metavar="DIR", help="Where the artifact goes.")
]
SystemAddress = Annotated[
    str | None,
    typer.Option(metavar="HOST[:PORT]", help="A system from `waferc serve`; or `local`, 0.0.0.0."),
]
TargetName = Annotated[
    str | None, typer.Option(metavar="wse2|wse3|WxH|FILE.json", help="The wafer (default wse2).")
]
Dims = Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="Fix a named dimension.")]
Shapes = Annotated[
    list[str] | None, typer.Option(metavar="INPUT=1x3x224x224", help="Fix an input's shape.")
]
Precision = Annotated[
    str, typer.Option(metavar="fp32|mixed", help="mixed: 16-bit operands and flows.")
]
HalfFormat = Annotated[
    str, typer.Option(metavar="fp16|bfloat16|cbfloat16", help="The format of mixed.")
]
Mode = Annotated[
    str,
    typer.Option(metavar="auto|pipelined|streaming", help="auto streams weights that do not fit."),
]
Replicas = Annotated[str, typer.Option(metavar="N|auto", help="Copies that share the batch.")]
AllowHost = Annotated[
    bool, typer.Option("--allow-host", help="Run on the host what cannot be placed.")
]
Effort = Annotated[int | None, typer.Option(min=0, help="How hard the placer searches.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the placer.")]

DumpFolder = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Write the IR after each stage here.")
]
PrintBefore = Annotated[
    list[str] | None, typer.Option(metavar="STAGE|all", help="Print the IR before it.")
]
PrintAfter = Annotated[
    list[str] | None, typer.Option(metavar="STAGE|all", help="Print the IR after it.")
]
Diff = Annotated[bool, typer.Option("--diff", help="Show what each stage changed.")]
TimePasses = Annotated[bool, typer.Option("--time-passes", help="Print each stage's time.")]
VerifyEach = Annotated[bool, typer.Option("--verify-each", help="Check the IR after each stage.")]
StopAfter = Annotated[
    str | None, typer.Option(metavar="STAGE", help="Write a snapshot for `waferc resume` instead.")
]
_OF_COMPILE = ("target", "precision", "half", "mode", "replicas", "allow_host", "effort", "seed")


def _assignments(
    flag: str, texts: list[str] | None, value: str, example: str
) -> dict[str, list[int]]:
    found = {}
    # A comma before a name, as in `a=1,b=2`, begins another assignment.
    for text in (
        x for whole in texts or [] for x in re.split(r"(?<=\d),(?=\s*[^\d\s][^=]*=)", whole)
    ):
        if not (match := re.fullmatch(rf"(.+?)\s*=\s*({value})", text.strip())):
            raise waferc.Error(
                f"{flag} {text!r} is not understood. Write it like {flag} {example}."
            )
        found[match[1]] = [int(number) for number in re.findall(r"\d+", match[2])]
    return found


def pinned_sizes(dim: list[str] | None, shape: list[str] | None) -> dict[str, Any]:
    """The `dims` and `shapes` of `waferc.compile`."""
    dims = _assignments("--dim", dim, r"\d{1,18}", "batch=8")
    sizes = r"\d{1,18}(?:\s*[xX,]\s*\d{1,18})*|"
    return {
        "dims": {name: found[0] for name, found in dims.items()},
        "shapes": _assignments("--shape", shape, sizes, "image=1x3x224x224"),
    }


def given_options(context: typer.Context) -> dict[str, Any]:
    """The keywords of `waferc.compile` for the flags that were typed, and for no default."""
    sources = {name: context.get_parameter_source(name) for name in _OF_COMPILE}
    typed = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
    flags = context.params
    return {name: flags[name] for name in typed} | pinned_sizes(flags["dim"], flags["shape"])
