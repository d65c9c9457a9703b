"""Merges and cancels chains of views."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.nn import Value, isa
from passes.simplify.axes import Renaming, compose, peel, rename
from passes.simplify.rewriter import Rewriter


@dataclass(frozen=True)
class MergeViews(ModulePass):
    """Leaves one view where there were several, and none where they undo each other."""

    name = "nn-merge-views"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op, merge_views).sweep(merge_views)


def merge_views(b: Rewriter, outer: isa.Operation, operands: Sequence[Value]) -> Value | None:
    if outer.name == "copy":
        return operands[0]
    if isinstance(outer, isa.Reduce):
        return _reduce_unmerged(b, outer, operands[0])
    if not isinstance(outer, isa.View):
        return None
    if isinstance(outer, isa.Transpose):
        return _merge_transpose(b, outer, operands[0])
    inner, sources = operands[0].producer
    match outer, inner:
        case isa.Reshape(), isa.Reshape():
            return b.apply(outer, *sources)
        case isa.Reverse(), isa.Reverse():
            return b.apply(isa.Reverse(tuple(sorted({*outer.axes} ^ {*inner.axes}))), *sources)
        case isa.Slice(), isa.Slice():
            chained = zip(_ranges(inner), outer.starts, outer.limits, outer.strides)
            return _take(b, sources[0], [kept[slice(*bounds)] for kept, *bounds in chained])
        case isa.Slice(), isa.Concat():
            return _slice_one_part(b, outer, inner.axis, sources)
        case isa.Slice(), isa.Pad():
            return _slice_inside_padding(b, outer, inner, sources[0])
        case isa.Pad(), isa.Pad() if repr(outer.value) == repr(inner.value):
            if not any(outer.interior):
                low = [one + other for one, other in zip(outer.low, inner.low)]
                high = [one + other for one, other in zip(outer.high, inner.high)]
                return b.pad(sources[0], low, high, inner.interior, inner.value)
    return None


def _reduce_unmerged(b: Rewriter, reduce: isa.Reduce, x: Value) -> Value | None:
    """Dimensions that are merged only to be reduced need not be, which saves a flow."""
    view, sources = x.producer
    if not isinstance(view, isa.Reshape):
        return None
    blocks = [
        block for block in view.blocks(sources[0].spec) if not set(block[1]).isdisjoint(reduce.axes)
    ]
    if any(len(new) > 1 for _, new in blocks) or all(len(old) == 1 for old, _ in blocks):
        return None
    axes = [axis for old, _ in blocks for axis in old]
    return b.reshape(b.reduce(reduce.combine, sources[0], axes, True), reduce.infer(x.spec).shape)


def _merge_transpose(b: Rewriter, outer: isa.Transpose, x: Value) -> Value | None:
    source, axes = peel(x)
    if source is x and Renaming(x, outer.perm).reorders:
        return None
    return rename(b, source, compose(axes, outer.perm))


def _ranges(operation: isa.Slice) -> list[range]:
    return list(map(range, operation.starts, operation.limits, operation.strides))


def _take(b: Rewriter, x: Value, ranges: Sequence[range]) -> Value:
    starts, limits = [kept[0] for kept in ranges], [kept[-1] + 1 for kept in ranges]
    return b.slice(x, starts, limits, [kept.step for kept in ranges])


def _within(kept: range, start: int, size: int) -> range | None:
    """Positions counted from `start`, if all lie in the `size` elements from there."""
    if kept[0] < start or kept[-1] >= start + size:
        return None
    return range(kept[0] - start, kept[-1] - start + 1, kept.step)


def _slice_one_part(
    b: Rewriter, outer: isa.Slice, axis: int, parts: Sequence[Value]
) -> Value | None:
    ranges, start = _ranges(outer), 0
    for part in parts:
        if kept := _within(ranges[axis], start, part.shape[axis]):
            return _take(b, part, [*ranges[:axis], kept, *ranges[axis + 1 :]])
        start += part.shape[axis]
    return None


def _slice_inside_padding(b: Rewriter, outer: isa.Slice, pad: isa.Pad, x: Value) -> Value | None:
    ranges = [kept for kept in map(_within, _ranges(outer), pad.low, x.shape) if kept]
    return _take(b, x, ranges) if len(ranges) == x.rank and not any(pad.interior) else None
