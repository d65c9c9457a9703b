"""`waferc-opt FILE.mlir -p PASSES`: runs passes on IR text and prints the result."""

import argparse
import sys

from xdsl.passes import ModulePass, PassPipeline
from xdsl.printer import Printer
from xdsl.utils.exceptions import ArgSpecParseError

from dialects.text import parse_module, read_module, verify
from passes.pipeline import OPTIONAL, PIPELINE, run_passes
from wafer_model.errors import Error

_PASSES = {step.name: type(step) for step in (*PIPELINE, *OPTIONAL)}


def _chosen(text: str) -> tuple[ModulePass, ...]:
    if text == "all":
        return PIPELINE
    try:
        factories = {name: (lambda kind=kind: kind) for name, kind in _PASSES.items()}
        return PassPipeline.parse_spec(factories, text).passes
    except (ValueError, ArgSpecParseError) as error:
        raise Error(f"-p {text!r}: {error}\nThe passes are: all, {', '.join(_PASSES)}.") from None


def main() -> None:
    parser = argparse.ArgumentParser(prog="waferc-opt", description="Run passes on waferc's IR.")
    parser.add_argument("file", nargs="?", default="-", help="IR text; - is standard input")
    parser.add_argument(
        "-p",
        "--passes",
        default="",
        help=f"all, or a list like match,place{{seed=1}} of: {', '.join(_PASSES)}",
    )
    parser.add_argument(
        "--print-op-generic", "--print_op_generic", action="store_true", help="MLIR's generic form"
    )
    options = parser.parse_args()
    try:
        passes = _chosen(options.passes)
        module = (
            parse_module(sys.stdin.read(), "<stdin>")
            if options.file == "-"
            else read_module(options.file)
        )
        for step in passes:
            run_passes([step], module)
            verify(module)
    except Error as error:
        sys.exit(f"waferc-opt: {error}")
    Printer(print_generic_format=options.print_op_generic).print_op(module)
    print()
