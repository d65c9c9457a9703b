"""Reductions, running totals and ranking."""

from collections.abc import Callable, Sequence

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import require
from frontends.onnx.ops.common import (
    axes_in,
    axis_in,
    cut,
    mean,
    pad_axis,
    positions,
    reshape,
    reverse,
    total,
)
from frontends.tensor_ops import replaced, take_along, where

ops = Family("Reductions")
# A PE sorts or scans a whole axis, so a longer one is worked through in chunks of this size.
_CHUNK = 1024


def _as_float(x: Value) -> Value:
    return x.builder.convert(x, "float32")


def log_sum_exp_from_zero(shifted: Value, axes: Sequence[int]) -> Value:
    """For a tensor whose largest element is 0. That element's 1 would swamp small terms."""
    b = shifted.builder
    tops = b.convert(b.map("eq", shifted, 0), shifted.dtype)
    return b.map("log1p", total(b.map("exp", shifted) - tops, axes) + (total(tops, axes) - 1))


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    b, x = x.builder, _as_float(x)
    largest = b.reduce("max", x, axes, keepdims=True)
    shift = where(b.map("is_finite", largest), largest, 0)
    return log_sum_exp_from_zero(x - shift, axes) + shift


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceSum": total,
    "ReduceMean": mean,
    "ReduceProd": lambda x, axes: x.builder.reduce("mul", x, axes, keepdims=True),
    "ReduceMax": lambda x, axes: x.builder.reduce("max", x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: x.builder.reduce("min", x, axes, keepdims=True),
    "ReduceSumSquare": lambda x, axes: total(x * x, axes),
    "ReduceL1": lambda x, axes: total(x.builder.map("abs", x), axes),
    "ReduceL2": lambda x, axes: x.builder.map("sqrt", total(_as_float(x) * _as_float(x), axes)),
    "ReduceLogSum": lambda x, axes: x.builder.map("log", total(_as_float(x), axes)),
    "ReduceLogSumExp": log_sum_exp,
}


def _without(x: Value, axes: Sequence[int]) -> Value:
    return reshape(x, *(size for axis, size in enumerate(x.shape) if axis not in axes))


@ops.define(*_REDUCTIONS, in_float32=True)
def reduce(
    node: Node,
    x: Value,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    axes = axes_in(x.rank, axes or range(0 if noop_with_empty_axes else x.rank))
    reduced = _REDUCTIONS[node.proto.op_type](x, axes)
    return reduced if keepdims else _without(reduced, axes)


def position_of_extreme(x: Value, axis: int, extreme: isa.Combine, last: bool = False) -> Value:
    """Keeps the axis. As in NumPy, NaN beats every number."""
    b = x.builder
    hit = b.map("eq", x, b.reduce(extreme, x, [axis], keepdims=True))
    if x.dtype in isa.FLOATS:
        hit = b.map("or", hit, b.map("ne", x, x))
    candidates = where(hit, positions(x, axis), -1 if last else x.shape[axis])
    return b.reduce("max" if last else "min", candidates, [axis], keepdims=True)


@ops.define("ArgMax", "ArgMin")
def arg_extreme(
    node: Node, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis, extreme = axis_in(x.rank, axis), "max" if node.proto.op_type == "ArgMax" else "min"
    found = position_of_extreme(x, axis, extreme, bool(select_last_index))
    return found if keepdims else _without(found, [axis])


def _in_chunks(x: Value, axis: int, filler: float) -> Value:
    count = -(-x.shape[axis] // _CHUNK)
    padded = pad_axis(x, axis, 0, count * _CHUNK - x.shape[axis], filler)
    return reshape(padded, *replaced(x.shape, axis, count, _CHUNK))


def _unchunked(x: Value, axis: int) -> Value:
    return reshape(x, *x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def _running(x: Value, axis: int, combine: isa.Combine) -> Value:
    b, neutral = x.builder, isa.identity(combine, x.dtype)
    if x.shape[axis] <= 2 * _CHUNK:
        return b.apply(isa.Cumulative(axis, combine), x)
    within = _running(_in_chunks(x, axis, neutral), axis + 1, combine)
    totals = _running(cut(within, axis + 1, _CHUNK - 1, _CHUNK), axis, combine)
    whole = b.map(combine, within, pad_axis(totals, axis, 1, -1, neutral))
    return cut(_unchunked(whole, axis), axis, 0, x.shape[axis])


@ops.define("CumSum", "CumProd", in_float32=True)
def cumulative(node: Node, x: Value, axis: int, **flags: int) -> Value:
    axis, combine = axis_in(x.rank, axis), "add" if node.proto.op_type == "CumSum" else "mul"
    flipped = [axis] if flags.get("reverse") else []
    x = reverse(x, *flipped)
    if flags.get("exclusive"):
        x = pad_axis(x, axis, 1, -1, isa.identity(combine, x.dtype))
    return reverse(_running(x, axis, combine), *flipped)


@ops.define("LogCumSumExp", in_float32=True)
def log_cumulative_sum_exp(node: Node, x: Value, *, axis: int = 0) -> Value:
    b, axis = node.b, axis_in(x.rank, axis)
    # Each round doubles the length of the prefix that an element has taken in.
    for doubling in range(max(x.shape[axis] - 1, 0).bit_length()):
        earlier = pad_axis(x, axis, 1 << doubling, -(1 << doubling), -np.inf)
        gap = where(b.map("eq", x, earlier), 0, b.map("abs", x - earlier))
        x = b.map("max", x, earlier) + b.map("log1p", b.map("exp", -gap))
    return x


def _smallest(keys: Value, axis: int, k: int) -> Value:
    """The positions of the k smallest keys, in order; ties go to the earlier one."""
    if keys.shape[axis] <= 2 * _CHUNK or 2 * k > _CHUNK:
        return cut(keys.builder.apply(isa.Argsort(axis), keys), axis, 0, k)
    sorts_last = np.nan if keys.dtype in isa.FLOATS else isa.identity("min", keys.dtype)
    chunks = _in_chunks(keys, axis, sorts_last)
    local = _smallest(chunks, axis + 1, k)
    finalists = _unchunked(take_along(chunks, local, axis + 1), axis)
    origins = _unchunked(local + positions(local, axis) * _CHUNK, axis)
    return take_along(origins, _smallest(finalists, axis, k), axis)


@ops.define("TopK", note="NaN ranks last")
def top_k(
    node: Node, x: Value, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    axis = axis_in(x.rank, axis)
    require(0 <= k <= x.shape[axis], f"it cannot take {k} of {x.shape[axis]} elements")
    keys = node.b.map("neg" if x.dtype in isa.FLOATS else "not", x) if largest else x
    indices = _smallest(keys, axis, k)
    return take_along(x, indices, axis), indices
