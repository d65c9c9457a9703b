"""`waferc plan --task decode`: tokens a second, the longest context and the fewest wafers."""

from collections.abc import Mapping
from typing import Any

from waferc.compiler.driver import TargetLike
from waferc.llm.decoding import compile_decoder
from waferc.program import Program


def plan_decoding(
    module: Any, target: TargetLike, batch: int, sequence: int, options: Mapping[str, Any]
) -> Program:
    """The cache holds `sequence` tokens, and has room for the one that the step adds."""
    program = compile_decoder(module, target, batch, sequence + 1, options)
    program._set_report(program.report | {"sequence": sequence})
    return program
