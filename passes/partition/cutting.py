"""Rewrites an nn op to cover only part of one loop. Streaming and replicas both cut ops so."""

import dataclasses
from collections.abc import Sequence

from dialects.nn import Builder, Value
from wafer_model import isa
from wafer_model.isa.operation import Access, Rule


def axis_of(access: Access, loop: int) -> int | None:
    return next((axis for axis, index in enumerate(access) if index and index.loop == loop), None)


def can_cut(rule: Rule, loop: int) -> bool:
    """Whether each operand that follows the loop does so element for element."""
    plain = all(i.plain for access in rule.operands for i in access if i and i.loop == loop)
    return plain and loop not in rule.ordered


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
    b: Builder, operation: isa.Operation, operands: Sequence[Value], axis: int | None, span: range
) -> Value:
    """The op on operands that are cut already. `axis` is the result's, or None if it is reduced."""

    def cut(shape: isa.Shape) -> isa.Shape:
        return tuple(len(span) if index == axis else size for index, size in enumerate(shape))

    if isinstance(operation, isa.Reshape | isa.Broadcast | isa.Iota):
        operation = dataclasses.replace(operation, shape=cut(operation.shape))
    elif isinstance(operation, isa.Slice):
        operation = dataclasses.replace(operation, limits=cut(operation.limits))
    elif isinstance(operation, isa.Gather | isa.Scatter):
        table, indices, *updates = operands
        if axis == (None if isinstance(operation, isa.Gather) else operation.batch):
            operands = [table, indices - span.start, *updates]
    part = b.apply(operation, *operands)
    return part + span.start if isinstance(operation, isa.Iota) and operation.axis == axis else part
