"""The arguments and flags that several commands share."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import waferc
from passes.options import OPTIONS
from waferc.signatures import F, keyword, with_keywords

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
Bindings = Annotated[
    list[str] | None,
    typer.Option(
        metavar="INPUT=VALUE", help="Make an ONNX input a constant: 8, true, [1,2], x.npy."
    ),
]

Advice = Annotated[
    bool | None,
    typer.Option(
        "--advice/--no-advice",
        envvar="WAFERC_ADVICE",
        help="Compile with other options too, and state each gain. Default: a few, if the model "
        "is small.",
    ),
]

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


def _flag(name: str, default: str | None) -> inspect.Parameter:
    """Its value stays text, for the option's own parser."""
    field, spelling = OPTIONS[name], f"--{name.replace('_', '-')}"
    meaning = field.metadata["help"]
    if isinstance(field.default, bool):
        return keyword(name, Annotated[bool, typer.Option(spelling, help=meaning)], field.default)
    option = typer.Option(spelling, metavar=field.metadata["metavar"], help=meaning)
    return keyword(name, Annotated[str, option], default or str(field.default))


def with_compile_flags(*but: str, **defaults: str) -> Callable[[F], F]:
    """Gives a command a flag for each compile option. `given_options` reads them.

    `defaults` are those that the command has in place of a compile's, for its help.
    """
    # `--batch` would seem to set the batch, which only --dim and --shape do.
    names = (name for name in OPTIONS if name not in (*but, "batch"))
    return with_keywords(_flag(name, defaults.get(name)) for name in names)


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


def _pinned_sizes(dim: list[str] | None, shape: list[str] | None) -> dict[str, Any]:
    """The `dims` and `shapes` of `waferc.compile`."""
    dims = _assignments("--dim", dim, r"\d{1,18}", "batch=8")
    sizes = r"\d{1,18}(?:\s*[xX,]\s*\d{1,18})*|"
    return {
        "dims": {name: found[0] for name, found in dims.items()},
        "shapes": _assignments("--shape", shape, sizes, "image=1x3x224x224"),
    }


def _binding(text: str) -> tuple[str, Any]:
    import numpy as np

    name, _, value = (part.strip() for part in text.partition("="))
    try:
        if value.lower().endswith(".npy"):
            return name, np.array(np.load(Path(value).expanduser(), mmap_mode="r"))
        return name, json.loads(
            f"[{value.lower()}]" if "," in value and "[" not in value else value.lower()
        )
    except (OSError, EOFError, ValueError, RecursionError) as error:
        cause = (
            f"cannot be read ({error.strerror})"
            if isinstance(error, OSError)
            else "is not understood"
        )
        raise waferc.Error(
            f"--bind {text!r} {cause}. Write it like --bind sr=16000, with a number, true, "
            "false, a list such as [1,2] or a .npy file."
        ) from None


def given_options(context: typer.Context, *but: str) -> dict[str, Any]:
    """The keywords of `waferc.compile` for the flags that were typed, and for no default."""
    flags, names = context.params, [name for name in ("target", *OPTIONS) if name not in but]
    sources = {name: context.get_parameter_source(name) for name in names}
    typed = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
    given = {name: flags[name] for name in typed}
    if "dim" in flags:
        given |= _pinned_sizes(flags["dim"], flags["shape"])
        given["bind"] = dict(map(_binding, flags["bind"] or ()))
    return given
