"""`waferc-opt FILE.mlir -p PASSES`: runs passes on IR text and prints the result."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.utils.exceptions import ArgSpecParseError

from dialects.text import module_text, parse_module, read_module, verify
from passes.manager.stages import IMPORT, Runner
from passes.pipeline import PIPELINE, every_pass, with_plugins
from wafer_model.errors import Error
from waferc.cli.instruments import instruments_for
from waferc.compiler.snapshot import IR, is_snapshot, read_snapshot

# For a pass that builds on others: those, in order, each with an op that it leaves.
_NEEDS = {
    "lower": {"match": "kernel.group", "place": "kernel.tiling"},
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="waferc-opt", description="Run passes on waferc's IR.")

    def flag(name: str, text: str, **how: Any) -> None:
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}"))
        parser.add_argument(*spellings, help=text, **(how or {"action": "store_true"}))

    parser.add_argument(
        "file", nargs="?", default="-", help="IR text, or a snapshot; - is standard input"
    )
    names = ", ".join(dict.fromkeys(step.name for step in every_pass()))
    parser.add_argument(
        "-p", "--passes", default="", help=f"all, or a list like match,place{{seed=1}} of: {names}"
    )
    flag("print-op-generic", "MLIR's generic form")
    flag("dump-ir", "write the IR after each pass here", metavar="FOLDER")
    flag("print-before", "print the IR before it", metavar="PASS|all", action="append")
    flag("print-after", "print the IR after it", metavar="PASS|all", action="append")
    flag("diff", "show what each pass changed")
    flag("time-passes", "print each pass's time")
    flag("verify-each", "also check what the next pass relies on, such as routes")
    return parser


def main() -> None:
    try:
        options = _parser().parse_args()
        passes = _chosen(options.passes)
        with instruments_for(vars(options)) as instruments:
            runner = Runner(instruments)
            module = runner.stage(IMPORT, None, lambda: _read(options.file))
            _check_order(passes, module)
            for step in passes:
                runner.run(step, module)
                try:
                    verify(module)
                except Error as error:
                    raise Error(f"{step.name} left illegal IR: {error}") from None
    except Error as error:
        sys.exit(f"waferc-opt: {error}")
    print(module_text(module, options.print_op_generic), end="")
