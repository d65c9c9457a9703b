"""Follows an axis through an nn op, and rewrites the op to cover only a part of that axis."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from dialects import nn
from dialects.nn import Builder, Value
from wafer_model import isa
from wafer_model.isa.operation import Access, Rule


class Cut(NamedTuple):
    """An axis read as [outer, units, rest], of which a part holds some units.

    `outer` is over 1 where a reshape has merged the units with an axis before them.
    """

    axis: int
    outer: int = 1


class OpCuts(NamedTuple):
    """How one op's tensors are cut. With no `result`, each part gives a term to `combine`."""

    operands: tuple[Cut | None, ...]
    result: Cut | None
    combine: isa.Combine = "add"


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def axis_of(access: Access, loop: int) -> int | None:
    return next((axis for axis, index in enumerate(access) if index and index.loop == loop), None)


def can_cut(rule: Rule, loop: int) -> bool:
    """Whether each operand that follows the loop does so element for element."""
    plain = all(i.plain for access in rule.operands for i in access if i and i.loop == loop)
    return plain and loop not in rule.ordered


def rule_of(op: nn.ComputeOp) -> Rule:
    return op.record.rule(list(map(nn.spec_of, op.operands)), nn.spec_of(op.result))


def _reshaped(before: isa.Shape, cut: Cut, after: isa.Shape, units: int) -> Cut | None:
    """The cut whose parts hold the same elements, as when [batch, time] becomes one axis."""
    leading = math.prod(before[: cut.axis]) * cut.outer
    for axis, size in enumerate(after):
        outer, rest = divmod(leading, math.prod(after[:axis]))
        if not rest and size % (outer * units) == 0:
            return Cut(axis, outer)
    return None


def _split_loop(op: nn.ComputeOp, rule: Rule, loop: int, outer: int) -> OpCuts | None:
    def cut(access: Access) -> Cut | None:
        return None if (axis := axis_of(access, loop)) is None else Cut(axis, outer)

    operation, combine = op.record, rule.combine
    operands = tuple(map(cut, rule.operands))
    if isinstance(operation, isa.Scatter) and loop in rule.ordered and operation.combine != "set":
        return OpCuts(operands, None, operation.combine)
    looks_up = isinstance(operation, isa.Gather | isa.Scatter)
    if looks_up and outer > 1 and operands[0] == Cut(operation.batch, outer):
        return None
    return OpCuts(operands, cut(rule.result), combine) if can_cut(rule, loop) else None


def split_by_operand(op: nn.ComputeOp, number: int, cut: Cut, units: int) -> OpCuts | None:
    """None if the op needs that axis of that operand whole."""
    if isinstance(op.record, isa.Reshape):
        found = _reshaped(nn.spec_of(op.operands[0]).shape, cut, op.record.shape, units)
        return found and OpCuts((cut,), found)
    rule = rule_of(op)
    index = rule.operands[number][cut.axis]
    return index and _split_loop(op, rule, index.loop, cut.outer)


def split_by_result(op: nn.ComputeOp, cut: Cut, units: int) -> OpCuts | None:
    """None if the op makes that axis of its result only as a whole."""
    if isinstance(op.record, isa.Reshape):
        found = _reshaped(op.record.shape, cut, nn.spec_of(op.operands[0]).shape, units)
        return found and OpCuts((found,), cut)
    rule = rule_of(op)
    index = rule.result[cut.axis]
    return index and _split_loop(op, rule, index.loop, cut.outer)


def sliced(b: Builder, x: Value, axis: int, span: range) -> Value:
    operation, operands = x.producer
    if isinstance(operation, isa.Broadcast) and (
        not operands[0].rank or operands[0].shape[axis] == 1
    ):
        return apply_part(b, operation, operands, axis, span)
    starts, limits = [0] * x.rank, list(x.shape)
    starts[axis], limits[axis] = span.start, span.stop
    return b.slice(x, starts, limits)


def apply_part(
    b: Builder,
    operation: isa.Operation,
    operands: Sequence[Value],
    axis: int | None,
    span: range,
    start: Value | None = None,
) -> Value:
    """The op on operands that are cut already. `axis` is the result's, or None if it is reduced.

    In a loop, `start` is the int32 scalar at which this turn's span begins.
    """

    def cut(shape: isa.Shape) -> isa.Shape:
        return tuple(len(span) if index == axis else size for index, size in enumerate(shape))

    if isinstance(operation, isa.Reshape | isa.Broadcast | isa.Iota):
        operation = dataclasses.replace(operation, shape=cut(operation.shape))
    elif isinstance(operation, isa.Slice):
        operation = dataclasses.replace(operation, limits=cut(operation.limits))
    elif isinstance(operation, isa.Gather | isa.Scatter):
        table, indices, *updates = operands
        if axis == (None if isinstance(operation, isa.Gather) else operation.batch):
            operands = [table, indices - (start or span.start), *updates]
    part = b.apply(operation, *operands)
    if isinstance(operation, isa.Iota) and operation.axis == axis:
        return part + (b.convert(start, part.dtype) if start else span.start)
    return part
