"""Gathers and scatters. At run time an index out of range reads zeros and writes nothing."""

import math
from collections.abc import Sequence

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Node
from frontends.onnx.errors import require
from frontends.onnx.ops.common import along, axis_in, one_of, pick, reshape, take_known, unsqueeze
from frontends.tensor_ops import move_axes, replaced, take, take_along, where

ops = Family("Indexing")


def _from_start(indices: Value, size: int) -> Value:
    """Counts negative indices from the axis's start."""
    if (known := indices.constant) is not None:
        outside = known[(known < -size) | (known >= size)]
        require(
            not outside.size, f"the index {outside[:1].sum()} is outside an axis of size {size}"
        )
    return where(indices.builder.map("lt", indices, 0), indices + size, indices)


def _flat_index(indices: Value, sizes: Sequence[int]) -> Value:
    """One index for each tuple along the last axis, which is out of range where any part is."""
    b = indices.builder
    parts = [_from_start(pick(indices, indices.rank - 1, i), size) for i, size in enumerate(sizes)]
    flat = parts[0] if parts else b.broadcast(b.scalar(0, "int32"), indices.shape[:-1])
    if len(parts) < 2:
        return flat
    inside = b.scalar(1, "bool")
    for index, (part, size) in enumerate(zip(parts, sizes)):
        inside = b.map("and", inside, b.map("lt", b.apply(isa.Bitcast("uint32"), part), size))
        flat = flat * size + part if index else flat
    return where(inside, flat, math.prod(sizes))


@ops.define("Gather")
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_in(x.rank, axis)
    indices = _from_start(indices, x.shape[axis])
    if indices.constant is not None:
        return take_known(x, indices.constant, axis)
    return take(x, indices, axis)


@ops.define("GatherElements")
def gather_elements(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_in(x.rank, axis)
    used = node.b.slice(x, [0] * x.rank, replaced(indices.shape, axis, x.shape[axis]))
    return take_along(used, _from_start(indices, x.shape[axis]), axis)


@ops.define("GatherND")
def gather_nd(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    after = batch_dims + indices.shape[-1]
    require(after <= x.rank, f"its indices have too many parts for {list(x.shape)}")
    sizes = x.shape[batch_dims:after]
    table = reshape(x, *x.shape[:batch_dims], math.prod(sizes), *x.shape[after:])
    return node.b.apply(isa.Gather(batch_dims), table, _flat_index(indices, sizes))


def _scatter(batch: int, table: Value, indices: Value, updates: Value, reduction: str) -> Value:
    b = table.builder
    one_of("reduction", reduction, "none", "add", "mul", "max", "min", "mean")
    if reduction == "mean":
        wide = table.dtype if table.dtype in ("float32", "uint32") else "int32"
        ones = (b.broadcast(b.scalar(1, wide), x.shape) for x in (table, updates))
        counts = _scatter(batch, next(ones), indices, next(ones), "add")
        sums = _scatter(batch, b.convert(table, wide), indices, b.convert(updates, wide), "add")
        if wide == "float32":
            return sums / counts
        return sums / counts - b.convert(b.map("lt", b.map("rem", sums, counts), 0), wide)
    renamed = {"none": "set"} | ({"add": "max", "mul": "min"} if table.dtype == "bool" else {})
    scatter = isa.make_operation(
        "scatter", {"batch": batch, "combine": renamed.get(reduction, reduction)}
    )
    return b.apply(scatter, table, indices, updates)


@ops.define("ScatterElements", "Scatter", in_float32=True)
def scatter_elements(
    node: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    b, axis, last = node.b, axis_in(x.rank, axis), x.rank - 1
    short = replaced([have - used for have, used in zip(x.shape, indices.shape)], axis, 0)
    require(min(short) >= 0, f"indices {list(indices.shape)} do not fit in {list(x.shape)}")
    indices = b.pad(_from_start(indices, x.shape[axis]), [0] * x.rank, short, value=-1)
    operands = x, indices, b.pad(updates, [0] * x.rank, short)
    table, indices, updates = (move_axes(operand, [axis], last) for operand in operands)
    return move_axes(_scatter(last, table, indices, updates, reduction), [last], axis)


@ops.define("ScatterND", in_float32=True)
def scatter_nd(
    node: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    parts = indices.shape[-1]
    require(parts <= x.rank, f"its indices have too many parts for {list(x.shape)}")
    table = reshape(x, math.prod(x.shape[:parts]), *x.shape[parts:])
    flat = _flat_index(indices, x.shape[:parts])
    return reshape(_scatter(0, table, flat, updates, reduction), *x.shape)


@ops.define("TensorScatter")
def tensor_scatter(
    node: Node,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    b, axis = node.b, axis_in(cache.rank, axis)
    batch, steps = update.shape[0], update.shape[axis]
    indices = b.iota([1, steps], 1) + (unsqueeze(starts, 1) if starts else 0)
    if one_of("mode", mode, "linear", "circular") == "circular":
        indices = b.map("rem", indices, cache.shape[axis])
    table, update = move_axes(cache, [axis], 1), move_axes(update, [axis], 1)
    written = _scatter(1, table, b.broadcast(indices, (batch, steps)), update, "none")
    return move_axes(written, [1], axis)


@ops.define("OneHot")
def one_hot(node: Node, indices: Value, depth: int, values: Value, *, axis: int = -1) -> Value:
    b, axis = node.b, axis_in(indices.rank + 1, axis)
    indices = unsqueeze(b.convert(indices, "int32"), axis)
    if node.opset >= 11:
        indices = where(b.map("lt", indices, 0), indices + depth, indices)
    classes = b.iota(replaced([1] * indices.rank, axis, depth), axis)
    return where(b.map("eq", indices, classes), pick(values, 0, 1), pick(values, 0, 0))


@ops.define("Compress")
def compress(node: Node, x: Value, condition: np.ndarray, *, axis: int | None = None) -> Value:
    x, axis = (reshape(x, x.spec.size), 0) if axis is None else (x, axis_in(x.rank, axis))
    return take_known(x, np.flatnonzero(condition[: x.shape[axis]]), axis)


def reverse_prefixes(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverses the first `lengths[i]` steps of each sample i."""
    b = x.builder
    x = move_axes(x, [batch_axis, time_axis], 0)
    steps, lengths = b.iota([1, x.shape[1]], 1), along(lengths, 0, 2)
    sources = where(b.map("lt", steps, lengths), lengths - 1 - steps, steps)
    return move_axes(b.apply(isa.Gather(1), x, sources), [batch_axis, time_axis], 0)


@ops.define("ReverseSequence")
def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    one_of("pair of axes", (batch_axis, time_axis), (0, 1), (1, 0))
    return reverse_prefixes(x, lengths, time_axis, batch_axis)
