"""How large a module is with its calls inlined and short loops unrolled, found without doing so."""

import functools
from collections.abc import Iterator

from dialects.diagnostics import Error, limits
from frontends.loops import FEW_TURNS
from frontends.stablehlo.reader import Functions, Op, Region


def too_many_ops() -> Error:
    return Error(
        f"the model, with its loops unrolled, is past the limit of {limits.MOST_STABLEHLO_OPS:,} "
        "ops. Shorten its loops, or write them as ops on whole tensors."
    )


def callee_of(op: Op) -> str | None:
    attribute = {"call": "callee", "composite": "decomposition"}.get(op.name)
    return attribute and op[attribute]


def _all_ops(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for inner in op.regions:
            yield from _all_ops(inner)


def _turns(loop: Op, numbers: dict[int, int]) -> int:
    """Of a loop that counts up between constants, as scan's does. Any other counts as one turn."""
    condition, body = loop.regions
    test = next((op for op in condition.ops if op.results == condition.returned), None)
    if not (test and test.name == "compare" and test["comparison_direction"] == "LT"):
        return 1
    counter, bound = test.operands
    if counter not in condition.arguments:
        return 1
    at = condition.arguments.index(counter)
    advance = next((op for op in body.ops if op.results == [body.returned[at]]), None)
    if not (advance and advance.name == "add" and advance.operands[0] == body.arguments[at]):
        return 1
    start, stop, step = map(numbers.get, (loop.operands[at], bound, advance.operands[1]))
    if start is None or stop is None or not step:
        return 1
    turns = max(-((start - stop) // step), 0)
    # A longer loop stays a loop, as a rule.
    return turns if turns <= FEW_TURNS else 1


def check_unrolled_size(functions: Functions) -> None:
    numbers = {
        op.results[0]: int(op["value"])
        for function in functions.values()
        for op in _all_ops(function)
        if op.name == "constant" and op.shape == () and op.types[0].dtype in ("int32", "int64")
    }

    @functools.cache
    def function_size(name: str, depth: int) -> int:
        return region_size(functions[name], depth)

    def region_size(region: Region, depth: int) -> int:
        if depth > limits.MOST_NESTING:
            raise Error(
                f"the model's calls, loops and branches nest past the limit of "
                f"{limits.MOST_NESTING}. Leave jit off the inner functions."
            )
        return sum(op_size(op, depth + 1) for op in region.ops)

    def op_size(op: Op, depth: int) -> int:
        if callee := callee_of(op):
            return 1 + function_size(callee, depth)
        inner = sum(region_size(region, depth) for region in op.regions)
        return 1 + inner * (_turns(op, numbers) if op.name == "while" else 1)

    if function_size("main", 0) > limits.MOST_STABLEHLO_OPS:
        raise too_many_ops()
