"""Reductions over whole axes, and batch normalization."""

import math
from collections.abc import Sequence

import numpy as np

from dialects.nn import Value, isa
from frontends.stablehlo.reader import Op, Region
from frontends.stablehlo.tensors import Context, Handler, Result, Tensor
from frontends.tensor_ops import slice_axis

_COMBINES: dict[str, isa.Combine] = {
    "add": "add",
    "multiply": "mul",
    "maximum": "max",
    "minimum": "min",
}
_BOOL_COMBINES: dict[str, isa.Combine] = {
    "or": "max", "add": "max", "maximum": "max", "and": "min", "multiply": "min", "minimum": "min",
}  # fmt: skip


def combine_of(body: Region) -> isa.Combine | None:
    """The combiner of the instruction set that a region is, if any."""
    if len(body.ops) != 1 or len(body.arguments) != 2:
        return None
    (op,) = body.ops
    if sorted(op.operands) != body.arguments or op.results != body.returned:
        return None
    return (_BOOL_COMBINES if op.types[0].dtype == "bool" else _COMBINES).get(op.name)


def starts_neutral(combine: isa.Combine, start: Tensor) -> bool:
    return start.number == isa.identity(combine, start.dtype)


def with_start(combine: isa.Combine, x: Value, start: Tensor) -> Value:
    return x if starts_neutral(combine, start) else x.builder.map(combine, x, start.compact)


def _reduce(context: Context, op: Op, *operands: Tensor) -> Sequence[Result]:
    builder, (body,), axes = context.builder, op.regions, op["dimensions"]
    inputs, starts = operands[: len(op.results)], operands[len(op.results) :]
    if 0 in inputs[0].shape:
        return [start.resized(op.shape) for start in starts]
    if combine := combine_of(body):
        return [with_start(combine, builder.reduce(combine, inputs[0].dense, axes), starts[0])]
    if len(inputs) == 2 and (combine := _arg_combine(context, body, *inputs)):
        best, position = first_extreme(combine, inputs[0].dense, inputs[1].compact, axes)
        return [builder.reshape(best, op.shape), builder.reshape(position, op.shape)]
    values = [x.dense for x in inputs]
    for axis in axes:
        while values[0].shape[axis] > 1:
            values = _halve(context, body, values, axis)
    reduced = [Tensor.of(builder.reshape(x, op.shape)) for x in values]
    return context.run(body, [*(start.resized(op.shape) for start in starts), *reduced])


def _halve(context: Context, body: Region, values: list[Value], axis: int) -> list[Value]:
    """One level of a reduction tree, for a reducer that is no single instruction."""
    size = values[0].shape[axis]
    half = size // 2
    parts = [Tensor.of(slice_axis(x, axis, at, at + half)) for at in (0, half) for x in values]
    return [
        context.builder.concat([merged.dense, slice_axis(x, axis, 2 * half, size)], axis)
        for merged, x in zip(context.run(body, parts), values)
    ]


def _arg_combine(context: Context, body: Region, x: Tensor, index: Tensor) -> isa.Combine | None:
    """Tells an argmax or argmin by what it computes, since each framework writes its own."""
    if index.dtype not in isa.INTEGERS:
        return None
    levels = np.array([-3, 0, 1, 2] if x.dtype != "bool" else [0, 1]).astype(isa.DTYPES[x.dtype])
    a, b, i = (grid.ravel() for grid in np.meshgrid(levels, levels, [3, 5]))
    i = i.astype(index.dtype)
    j = (8 - i).astype(index.dtype)
    best, position = context.probe(body, [a, i, b, j])
    if best is None or position is None:
        return None
    wins: dict[isa.Combine, np.ndarray] = {"max": a > b, "min": a < b}
    for combine, first in wins.items():
        chosen = first | ((a == b) & (i < j))
        if np.all(best == np.where(chosen, a, b)) and np.all(position == np.where(chosen, i, j)):
            return combine
    return None


def first_extreme(
    combine: isa.Combine, x: Value, index: Value, axes: Sequence[int]
) -> tuple[Value, Value]:
    """The largest or smallest element and its lowest index, with `axes` kept. NaN wins."""
    builder = x.builder
    best = builder.reduce(combine, x, axes, keepdims=True)
    found = builder.map("eq", x, best)
    if x.dtype in isa.FLOATS:
        found = builder.map("or", found, builder.map("ne", x, x))
    candidates = builder.map("select", found, index, isa.identity("min", index.dtype))
    return best, builder.reduce("min", candidates, axes, keepdims=True)


class _Features:
    """Per-feature vectors lined up with the tensor that a batch norm op normalizes."""

    def __init__(self, op: Op, x: Tensor) -> None:
        self.builder, self.epsilon = x.builder, op["epsilon"]
        self.others = [axis for axis in range(x.rank) if axis != op["feature_index"]]
        self.shape = [1 if axis in self.others else size for axis, size in enumerate(x.shape)]
        self.count = math.prod(x.shape[axis] for axis in self.others)

    def spread(self, vector: Tensor) -> Value:
        return self.builder.reshape(vector.dense, self.shape)

    def vector(self, spread: Value) -> Value:
        return self.builder.reshape(spread, [spread.spec.size])

    def sum(self, x: Value) -> Value:
        return self.builder.reduce("add", x, self.others, keepdims=True)

    def inverse_deviation(self, variance: Value) -> Value:
        return self.builder.map("rsqrt", variance + self.epsilon)


def _batch_norm_inference(context: Context, op: Op, x: Tensor, *vectors: Tensor) -> Value:
    features = _Features(op, x)
    scale, offset, mean, variance = map(features.spread, vectors)
    return (x.dense - mean) * (scale * features.inverse_deviation(variance)) + offset


def _batch_norm_training(context: Context, op: Op, x: Tensor, *vectors: Tensor) -> list[Value]:
    features, values = _Features(op, x), x.dense
    scale, offset = map(features.spread, vectors)
    mean = features.sum(values) / features.count
    centered = values - mean
    variance = features.sum(centered * centered) / features.count
    y = centered * (scale * features.inverse_deviation(variance)) + offset
    return [y, features.vector(mean), features.vector(variance)]


def _batch_norm_grad(context: Context, op: Op, x: Tensor, *rest: Tensor) -> list[Value]:
    features, gradient = _Features(op, x), rest[3].dense
    scale, mean, variance = map(features.spread, rest[:3])
    inverse_deviation = features.inverse_deviation(variance)
    normalized = (x.dense - mean) * inverse_deviation
    by_offset, by_scale = features.sum(gradient), features.sum(gradient * normalized)
    through_statistics = (by_offset + normalized * by_scale) / features.count
    by_input = (gradient - through_statistics) * (scale * inverse_deviation)
    return [by_input, features.vector(by_scale), features.vector(by_offset)]


HANDLERS: dict[str, Handler] = {
    "reduce": _reduce,
    "batch_norm_inference": _batch_norm_inference,
    "batch_norm_training": _batch_norm_training,
    "batch_norm_grad": _batch_norm_grad,
}
