"""Tests that a program makes as it runs, where PEs might otherwise give a wrong value in silence.

PEs hold 64-bit integers in 32 bits. Unless its operands' ranges rule out an overflow, an operation
on them is done again in float32: a result that wrapped is off by 2**32, far more than rounding.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from dialects import nn
from dialects.diagnostics import CHECK, ShapeError, limits
from dialects.nn import Builder, Value, isa

Range = tuple[float, float]
_GROWING = ("add", "sub", "mul", "neg", "abs", "pow", "shift_left")
_CHOOSING = ("copy", "max", "min", "select")
# A state is taken for a counter that has room for a few more steps, or each step would be checked.
_COUNTER: Range = (-(2**30), 2**31 - 17)
_OVERFLOW = (
    "a 64-bit integer needs more than the 32 bits that PEs hold",
    "Keep it below 2**31, or compute it before feeding the model",
)


class CheckingBuilder(Builder):
    """Unless the framework `saturates`, it leaves the integer for an infinity undefined."""

    def __init__(self, most_elements: int = limits.MOST_ELEMENTS, saturates: bool = True) -> None:
        super().__init__()
        self._most_elements, self._saturates = most_elements, saturates
        self._views: dict[tuple[str, SSAValue], Value | None] = {}
        self._wide = False
        self._ranges: dict[SSAValue, Range] = {}
        self._failures: dict[str, Value] = {}
        # Sums of a remainder and its divisor, with those operands. A floored modulo selects
        # such a sum only where it fits, so each user checks it where that user takes it.
        self._unchecked: dict[SSAValue, tuple[Value, ...]] = {}

    def fail_if(self, condition: Value, cause: str, remedy: str) -> None:
        """Has a step end in an error if any element of `condition` is true."""
        if condition.constant is not None and not condition.constant.any():
            return
        failed = self.reduce("max", condition, range(condition.rank))
        self._add_failure(f"{CHECK}{self.layer}: {cause}. {remedy}.", failed)

    def _add_failure(self, name: str, failed: Value) -> None:
        earlier = self._failures.get(name)
        self._failures[name] = self.map("or", earlier, failed) if earlier else failed

    def output_checks(self) -> None:
        for name, failed in self._failures.items():
            self.output(name, failed)

    @contextlib.contextmanager
    def in_64_bits(self, wide: bool = True) -> Iterator[None]:
        """Around the import of an op whose integer arithmetic the model does in 64 bits."""
        outer, self._wide = self._wide, wide
        try:
            yield
        finally:
            self._wide = outer

    def fold(self, operation: isa.Operation, *operands: Value) -> Value | None:
        shape = operation.infer(*(x.spec for x in operands)).shape
        if excess := limits.shape_excess(shape, self._most_elements):
            raise ShapeError(excess)
        weight = operands[0].weight if isinstance(operation, isa.View) else None
        if not (weight and weight.spec.size > 1):
            return super().fold(operation, *operands)
        # The steps of an unrolled recurrence then share one copy of a weight.
        if (key := (repr(operation), operands[0].ssa)) not in self._views:
            self._views[key] = super().fold(operation, *operands)
        return self._views[key]

    def apply(self, operation: isa.Operation, *operands: Value) -> Value:
        result = super().apply(operation, *operands)
        for place, x in enumerate(operands):
            if x.ssa in self._unchecked and x.ssa is not result.ssa:
                selected = operation == isa.Map("select")
                self.check_sum(x, (operands[0], place == 1) if selected else None)
        if result.dtype not in isa.INTEGERS or any(result is x for x in operands):
            return result
        (low, high), (least, most) = self._reach(operation, operands, result), _limits(result)
        if least <= low and high <= most:
            self._ranges[result.ssa] = low, high
        elif self._wide and _adds_divisor(operation, operands):
            self._unchecked[result.ssa] = operands
        elif self._wide and result.spec.size:
            with self.in_64_bits(False):
                self.fail_if(self._wrapped(operation, operands, result), *_OVERFLOW)
        return result

    def _add(self, op: nn.NnOp[Any]) -> list[Value]:
        for operand in () if isinstance(op, nn.ComputeOp) else op.operands:
            self.check_sum(self.of(operand))
        return super()._add(op)

    def check_sum(self, x: Value, taken: tuple[Value, bool] | None = None) -> None:
        """`taken` is a select's condition, and the value that it has where `x` is chosen."""
        if terms := self._unchecked.pop(x.ssa, None):
            with self.in_64_bits(False):
                wrong = self._wrapped(isa.Map("add"), terms, x)
                if taken:
                    chosen = taken[0] if taken[1] else self.map("not", taken[0])
                    wrong, self._unchecked[x.ssa] = self.map("and", wrong, chosen), terms
                self.fail_if(wrong, *_OVERFLOW)

    def _range(self, x: Value) -> Range:
        if x.dtype not in isa.FLOATS and x.spec.size and x.constant is not None:
            return int(x.constant.min()), int(x.constant.max())
        if isinstance(x.ssa.owner, nn.StateOp) and x.dtype == "int32":
            return _COUNTER
        return self._ranges.get(x.ssa) or _limits(x)

    def _reach(self, operation: isa.Operation, operands: tuple[Value, ...], result: Value) -> Range:
        """Where the exact result lies."""
        name, combine = operation.name, getattr(operation, "combine", None)
        if isinstance(operation, isa.Iota):
            return 0, result.shape[operation.axis]
        if isinstance(operation, isa.Product) or name in ("pow", "shift_left") or combine == "mul":
            return -math.inf, math.inf
        if combine == "add":
            count = sum(x.spec.size for x in operands)
            low, high = _hull(*map(self._range, _numbers(operation, operands)), (0, 0))
            return low * count, high * count
        if name in _GROWING:
            corners = itertools.product(*map(self._range, operands))
            exact = getattr(
                np, {"sub": "subtract", "mul": "multiply", "neg": "negative"}.get(name, name)
            )
            found = [float(exact(*map(float, corner))) for corner in corners]
            return 0 if name == "abs" else min(found), max(found)
        if name == "rem" and (divisor := self._range(operands[1]))[0] > 0:
            return max(-divisor[1], _limits(result)[0]), divisor[1]
        if name in _CHOOSING or isinstance(operation, isa.Convert | isa.Broadcast | isa.Concat):
            return _hull(*map(self._range, operands[name == "select" :]))
        if isinstance(operation, isa.View):
            padding = getattr(operation, "value", 0)
            return _hull(self._range(operands[0]), (padding, padding))
        return _limits(result)

    def _wrapped(
        self, operation: isa.Operation, operands: tuple[Value, ...], result: Value
    ) -> Value:
        numbers = _numbers(operation, operands)
        floats = [self.convert(x, "float32") if x in numbers else x for x in operands]
        if isinstance(operation, isa.Convert) and operands[0].dtype in isa.FLOATS:
            least, most = _limits(result)
            below, above = self.map("lt", floats[0], least), self.map("ge", floats[0], most + 1)
            wrong = self.map("or", below, above)
            if self._saturates:
                return wrong
            return self.map("and", wrong, self.map("lt", self.map("abs", floats[0]), math.inf))
        if isinstance(operation, isa.Convert):
            exact = floats[0]
        elif operation.name == "shift_left":
            exact = floats[0] * self.map("pow", 2.0, floats[1])
        else:
            exact = self.apply(operation, *floats)
        return self.map("gt", self.map("abs", exact - self.convert(result, "float32")), 2.0**31)


def _adds_divisor(operation: isa.Operation, operands: tuple[Value, ...]) -> bool:
    if operation != isa.Map("add") or operands[0].producer[0] != isa.Map("rem"):
        return False
    divisor, added = operands[0].producer[1][1], operands[1]
    if divisor.constant is None or added.constant is None:
        return divisor.ssa is added.ssa
    return bool(np.all(divisor.constant == added.constant))


def _numbers(operation: isa.Operation, operands: tuple[Value, ...]) -> tuple[Value, ...]:
    """The operands but for a scatter's indices."""
    return operands[::2] if isinstance(operation, isa.Scatter) else operands


def _limits(x: Value) -> Range:
    if x.dtype in isa.INTEGERS:
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (0, 1) if x.dtype == "bool" else (-math.inf, math.inf)


def _hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
