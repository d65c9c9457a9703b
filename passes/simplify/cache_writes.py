"""A write into a view of a state becomes a write into the state itself, which is made in place.

Importers move the indexed axes to the front, scatter, and move them back. For a cache, that would
copy every word twice in each step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Value, isa
from passes.simplify.axes import long_axes, rename
from passes.simplify.rewriter import Rewriter

# For each axis of a view, the long axes of its source that it joins.
_Joined = list[list[int]]
# Stands among a source's axes for the one that lists the rows written.
_ROWS = -1


@dataclass(frozen=True)
class WriteCachesInPlace(ModulePass):
    name = "nn-write-caches-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op).sweep(_write_in_place)


def writes_a_view_of_state(module: ModuleOp) -> bool:
    b = Rewriter(module)
    writes = (op for op in module.ops if isinstance(op, nn.ComputeOp) and _sets(op.record))
    tables = (Value(b, op.operands[0], nn.spec_of(op.result)) for op in writes)
    return any(map(_state_under, tables))


def _sets(operation: isa.Operation | None) -> bool:
    return isinstance(operation, isa.Scatter) and operation.combine == "set"


def _is_state(x: Value) -> bool:
    """Before or after some writes."""
    while _sets(x.producer[0]):
        x = x.producer[1][0]
    return isinstance(x.ssa.owner, nn.StateOp)


def _viewed(x: Value) -> tuple[Value, _Joined] | None:
    """The source of some transposes and reshapes, unless they cut one of its axes."""
    operation, operands = x.producer
    if not isinstance(operation, isa.Transpose | isa.Reshape):
        return x, [[axis] * (size != 1) for axis, size in enumerate(x.shape)]
    if not (found := _viewed(operands[0])):
        return None
    source, joined = found
    if isinstance(operation, isa.Transpose):
        return source, [joined[axis] for axis in operation.perm]
    waiting, regrouped = _flat(joined), [list[int]() for _ in x.shape]
    for axes, size in zip(regrouped, x.shape):
        while waiting and math.prod(source.shape[axis] for axis in axes) < size:
            axes.append(waiting.pop(0))
        if math.prod(source.shape[axis] for axis in axes) != size:
            return None
    return source, regrouped


def _state_under(view: Value) -> tuple[Value, _Joined] | None:
    found = _viewed(view)
    return found if found and found[0].ssa is not view.ssa and _is_state(found[0]) else None


def _flat(joined: _Joined) -> list[int]:
    return [axis for axes in joined for axis in axes]


def _write_in_place(
    b: Rewriter, operation: isa.Operation, operands: Sequence[Value]
) -> Value | None:
    if not (isinstance(operation, isa.Scatter) and _sets(operation)):
        return None
    table, indices, updates = operands
    if not (found := _state_under(table)):
        return None
    (state, joined), at = found, operation.batch
    batch, indexed, whole = _flat(joined[:at]), joined[at], _flat(joined[at + 1 :])
    if not indexed or max(batch, default=0) > (last := max(indexed)):
        return None
    sizes = dict(enumerate(state.shape)) | {_ROWS: math.prod(indices.shape[at:])}

    def arranged(x: Value, axes: list[int], wanted: Sequence[int]) -> Value:
        x = b.reshape(x, [sizes[axis] for axis in axes])
        return rename(b, x, tuple(axes.index(axis) if axis in axes else None for axis in wanted))

    # The new write runs along the last indexed axis, and every axis before that is a batch axis.
    leading = [*range(last), _ROWS]
    every = [*leading, *range(last + 1, state.rank)]
    rows = _along_last(b, arranged(indices, [*batch, _ROWS], leading), indexed, state.shape)
    values = arranged(updates, [*batch, _ROWS, *whole], every)
    written = b.apply(
        isa.Scatter(last, "set"),
        state,
        b.broadcast(rows, [sizes[axis] for axis in leading]),
        b.broadcast(values, [sizes[axis] for axis in every]),
    )
    return b.reshape(arranged(written, long_axes(state.shape), _flat(joined)), table.shape)


def _along_last(b: Rewriter, rows: Value, indexed: list[int], shape: isa.Shape) -> Value:
    """From numbers of rows over all `indexed` axes. A row that lies elsewhere becomes -1."""
    if len(indexed) == 1:
        return rows
    last, count = max(indexed), math.prod(shape[axis] for axis in indexed)
    inside, stride, place = b.map("and", b.map("ge", rows, 0), b.map("lt", rows, count)), 1, rows
    for axis in reversed(indexed):
        own = b.map("rem", b.map("div", rows, stride) if stride > 1 else rows, shape[axis])
        stride *= shape[axis]
        if axis == last:
            place = own
        else:
            every = np.arange(shape[axis], dtype=np.int32).reshape(-1, *[1] * (last - axis))
            inside = b.map("and", inside, b.map("eq", own, b.constant(every)))
    return b.map("select", inside, place, -1)
