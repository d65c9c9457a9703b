"""`waferc-opt FILE.mlir -p PASSES`: runs passes on IR text and prints the result."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.utils.exceptions import ArgSpecParseError

from dialects.text import module_text, parse_module, read_module, verify
from passes.manager.stages import IMPORT, Runner
from passes.pipeline import PIPELINE, every_pass, with_plugins
from wafer_model.errors import Error
from waferc.cli import options
from waferc.cli.flags import new_app
from waferc.cli.instruments import instruments_for
from waferc.compiler.snapshot import IR, is_snapshot, read_snapshot

# For a pass that builds on others: those, in order, each with an op that it leaves.
_NEEDS = {
    "lower": {"match": "kernel.group", "place": "fabric.rect"},
    "balance": {"route": "fabric.flow"},
}


def _check_order(passes: Sequence[ModulePass], module: ModuleOp) -> None:
    names, present = [step.name for step in passes], {op.name for op in module.ops}
    for at, name in enumerate(names):
        needed = [other for other, mark in _NEEDS.get(name, {}).items() if mark not in present]
        earlier = iter(names[:at])
        if not all(other in earlier for other in needed):
            raise Error(f"{name}: the IR is not ready. Put {','.join(needed)} before it in -p.")


def _chosen(text: str) -> Sequence[ModulePass]:
    if text == "all":
        return with_plugins(PIPELINE)
    kinds = {step.name: type(step) for step in every_pass()}
    factories = {name: (lambda kind=kind: kind) for name, kind in kinds.items()}
    try:
        return PassPipeline.parse_spec(factories, text).passes
    except (ValueError, ArgSpecParseError) as error:
        raise Error(f"-p {text!r}: {error}\nThe passes are: all, {', '.join(factories)}.") from None


def _read(file: str) -> ModuleOp:
    if file == "-":
        return parse_module(sys.stdin.read(), "<stdin>")
    return read_snapshot(Path(file)).modules[IR] if is_snapshot(Path(file)) else read_module(file)


def _opt(
    context: typer.Context,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="IR text, or a snapshot; - is standard input.")
    ] = "-",
    passes: Annotated[
        str,
        typer.Option(
            "-p", "--passes", metavar="LIST", help="all, or a list like match,place{seed=1}."
        ),
    ] = "",
    print_op_generic: Annotated[
        bool, typer.Option("--print-op-generic", help="Print MLIR's generic form.")
    ] = False,
    dump_ir: options.DumpFolder = None,
    print_before: options.PrintBefore = None,
    print_after: options.PrintAfter = None,
    diff: options.Diff = False,
    time_passes: options.TimePasses = False,
    verify_each: options.VerifyEach = False,
) -> None:
    """Run passes on waferc's IR."""
    chosen = _chosen(passes)
    with instruments_for(context.params) as instruments:
        runner = Runner(instruments)
        module = runner.stage(IMPORT, None, lambda: _read(file))
        _check_order(chosen, module)
        for step in chosen:
            runner.run(step, module)
            try:
                verify(module)
            except Error as error:
                raise Error(f"{step.name} left illegal IR: {error}") from None
    print(module_text(module, print_op_generic), end="")


def main() -> None:
    try:
        names = dict.fromkeys(step.name for step in every_pass())
        app = new_app()
        app.command(epilog="\b\nThe passes:\n  " + "\n  ".join(names))(_opt)
        app(prog_name="waferc-opt")
    except Error as error:
        sys.exit(f"waferc-opt: {error}")
