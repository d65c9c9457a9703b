"""Keeps a tensor in its producer's layout until some consumer needs another.

A channel-first network arrives with a transpose on each side of every convolution. Each one
after a convolution sinks until it meets the one before the next, and the two cancel.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Value, isa
from passes.simplify.axes import (
    Renaming,
    carry_stretch,
    long_axes,
    peel,
    rename,
    renamed_axes,
    reshape_groups,
)
from passes.simplify.rewriter import Rewriter, has_one_user
from passes.simplify.views import merge_views

_ANY_LAYOUT = (isa.Elementwise, isa.Pad, isa.Slice, isa.Reverse, isa.Concat, isa.Pool, isa.Reduce)


@dataclass(frozen=True)
class ChooseLayouts(ModulePass):
    """Sinks transposes and reshapes through the ops that work in any layout."""

    name = "nn-choose-layouts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op, merge_views).sweep(functools.partial(_sink, _before_a_change_of_layout(op)))


def _before_a_change_of_layout(module: ModuleOp) -> set[Operation]:
    """The ops whose result reaches, in any layout, an op that can absorb a transpose."""
    found: set[Operation] = set()
    for op in reversed(module.ops):
        if not isinstance(op, nn.ComputeOp):
            continue
        absorbs = isinstance(op.record, isa.Transpose | isa.Reshape | isa.Contract | isa.Reduce)
        if absorbs or (op in found and isinstance(op.record, _ANY_LAYOUT)):
            found.add(op)
            found.update(x.owner for x in op.operands if isinstance(x.owner, Operation))
    return found


def _sink(
    promising: set[Operation], b: Rewriter, operation: isa.Operation, operands: Sequence[Value]
) -> Value | None:
    if merged := merge_views(b, operation, operands):
        return merged
    if isinstance(operation, isa.Reshape):
        return _sink_past_reshape(b, operation.shape, operands[0])
    if not isinstance(operation, _ANY_LAYOUT):
        return None
    shape = operation.infer(*(x.spec for x in operands)).shape
    for lead in operands:
        # Sinking a shared view copies it, which pays only if the copies may cancel later.
        if not (b.current in promising or has_one_user(lead)):
            continue
        if isinstance(operation, isa.Elementwise) and lead.shape != shape:
            continue
        if sunk := _sink_renaming(b, operation, operands, lead):
            return sunk
        if sunk := _sink_flattening(b, operation, operands, lead):
            return sunk
    return None


def _sink_renaming(
    b: Rewriter, operation: isa.Operation, operands: Sequence[Value], lead: Value
) -> Value | None:
    view = peel(lead)
    if view.source is lead or not all(_follows_cheaply(x, lead) for x in operands):
        return None
    restated = _restate(operation, view, lead.spec)
    if restated is None:
        return None
    moved = [view.undo(b, x) if x.rank or x is lead else x for x in operands]
    result = _sink_flattening(b, restated, moved, view.source) or b.apply(restated, *moved)
    return rename(b, result, view.axes)


def _sink_past_reshape(b: Rewriter, shape: isa.Shape, x: Value) -> Value | None:
    """Splits or merges axes before a transpose that keeps them together: a channel shuffle."""
    view = peel(x)
    if not view.reorders or renamed_axes(isa.Reshape(shape), x.shape) is not None:
        return None
    stored = [view.axes.index(axis) for axis in long_axes(view.source.shape)]
    groups = sorted(reshape_groups(x.shape, shape), key=lambda group: stored.index(group[0][0]))
    gathered = [axis for old, _ in groups for axis in old]
    if [old for old, _ in groups] != _in_runs(stored, [len(old) for old, _ in groups]):
        return None
    order = [axis for _, new in groups for axis in new]
    if order == sorted(order):
        return None
    reshaped = b.reshape(rename(b, x, tuple(gathered)), [shape[axis] for axis in order])
    axes = tuple(order.index(axis) if axis in order else None for axis in range(len(shape)))
    return rename(b, reshaped, axes)


def _in_runs(axes: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [sorted(axes[start:limit]) for start, limit in bounds]


def _follows_cheaply(x: Value, lead: Value) -> bool:
    """Whether giving `x` the lead's former layout adds no view as large as the one it saves."""
    return x.weight is not None or peel(x).source is not x or x.spec.size < lead.spec.size


def _restate(operation: isa.Operation, view: Renaming, x: isa.TensorSpec) -> isa.Operation | None:
    """The same operation in terms of the source's axes, unless it grows an axis that is new."""
    new = [axis for axis, source in enumerate(view.axes) if source is None]
    inward = view.inward
    match operation:
        case isa.Concat(axis):
            source = view.axes[axis]
            return None if source is None else isa.Concat(source)
        case isa.Pad(low, high, interior, value):
            if any(axis in new for axis in operation.touched(x)):
                return None
            return isa.Pad(inward(low, 0), inward(high, 0), inward(interior, 0), value)
        case isa.Slice(starts, limits, strides):
            return isa.Slice(inward(starts, 0), inward(limits, 1), inward(strides, 1))
        case isa.Pool(window, strides, dilations, combine):
            return isa.Pool(inward(window, 1), inward(strides, 1), inward(dilations, 1), combine)
        case isa.Reduce() | isa.Reverse():
            sources = (view.axes[axis] for axis in operation.axes)
            return replace(operation, axes=tuple(sorted(a for a in sources if a is not None)))
    return operation


def _sink_flattening(
    b: Rewriter, operation: isa.Operation, operands: Sequence[Value], lead: Value
) -> Value | None:
    """Runs an elementwise op before a reshape that merges axes, as after a grouped convolution."""
    reshape, sources = lead.producer
    if not isinstance(reshape, isa.Reshape) or not isinstance(operation, isa.Elementwise):
        return None
    natural = sources[0].shape
    if len(long_axes(natural)) <= len(long_axes(lead.shape)):
        return None
    moved = []
    for x in operands:
        shape = carry_stretch(x.shape, lead.shape, natural) if x.rank else ()
        free = not x.rank or x.weight is not None or isinstance(x.producer[0], isa.Reshape)
        if shape is None or not free:
            return None
        moved.append(b.reshape(x, shape))
    return b.reshape(b.apply(operation, *moved), lead.shape)
