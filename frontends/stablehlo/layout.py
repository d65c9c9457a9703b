"""Ops that move elements to places known at compile time."""

import numpy as np

from dialects.nn import Value, isa
from frontends.refusals import dynamic_shape
from frontends.stablehlo.reader import Op
from frontends.stablehlo.tensors import Context, Handler, Result, Tensor
from frontends.tensor_ops import slice_axis


def _broadcast_in_dim(context: Context, op: Op, x: Tensor) -> Tensor:
    if x.uniform:
        return x.resized(op.shape)
    builder, axes, held = context.builder, op["broadcast_dimensions"], x.compact
    sizes = dict(zip(axes, held.shape))
    ordered = builder.transpose(held, sorted(range(x.rank), key=axes.__getitem__))
    shape = [sizes.get(axis, 1) for axis in range(len(op.shape))]
    return Tensor.of(builder.reshape(ordered, shape), op.shape)


def _broadcast(context: Context, op: Op, x: Tensor) -> Tensor:
    if x.uniform:
        return x.resized(op.shape)
    shape = (1,) * (len(op.shape) - x.rank) + x.held.shape
    return Tensor.of(context.builder.reshape(x.compact, shape), op.shape)


def _reshape(context: Context, op: Op, x: Tensor) -> Result:
    if x.uniform:
        return x.resized(op.shape)
    if [size for size in x.shape if size != 1] != [size for size in op.shape if size != 1]:
        return context.builder.reshape(x.dense, op.shape)
    held = iter([kept for kept, size in zip(x.held.shape, x.shape) if size != 1])
    shape = [1 if size == 1 else next(held) for size in op.shape]
    return Tensor.of(context.builder.reshape(x.compact, shape), op.shape)


def _transpose(context: Context, op: Op, x: Tensor) -> Tensor:
    if x.uniform:
        return x.resized(op.shape)
    return Tensor.of(context.builder.transpose(x.compact, op["permutation"]), op.shape)


def _slice(context: Context, op: Op, x: Tensor) -> Tensor:
    if x.uniform:
        return x.resized(op.shape)
    held = x.compact
    bounds = zip(op["start_indices"], op["limit_indices"], op["strides"])
    ranges = [
        found if kept == size else (0, 1, 1)
        for found, kept, size in zip(bounds, held.shape, x.shape)
    ]
    cut = [axis for axis, size in enumerate(held.shape) if ranges[axis] != (0, size, 1)]
    if len(cut) == 1 and ranges[cut[0]][2] == 1:
        return Tensor.of(slice_axis(held, cut[0], *ranges[cut[0]][:2]), op.shape)
    return Tensor.of(context.builder.slice(held, *zip(*ranges)), op.shape)


def pad(x: Value, fill: Tensor, low: list[int], high: list[int], interior: list[int]) -> Value:
    builder = x.builder
    if fill.number is not None:
        return builder.pad(x, low, high, interior, fill.number)
    everywhere = builder.broadcast(builder.constant(np.True_), x.shape)
    inside = builder.pad(everywhere, low, high, interior)
    return builder.map("select", inside, builder.pad(x, low, high, interior), fill.compact)


def _pad(context: Context, op: Op, x: Tensor, fill: Tensor) -> Value:
    low, high = op["edge_padding_low"], op["edge_padding_high"]
    return pad(x.dense, fill, low, high, op["interior_padding"])


def _reverse(context: Context, op: Op, x: Tensor) -> Tensor:
    if x.uniform:
        return x
    flipped = context.builder.apply(isa.Reverse(tuple(op["dimensions"])), x.compact)
    return Tensor.of(flipped, x.shape)


def _concatenate(context: Context, op: Op, *operands: Tensor) -> Value:
    return context.builder.concat([x.dense for x in operands], op["dimension"])


def _dimension_size(context: Context, op: Op, x: Tensor) -> Value:
    return context.builder.scalar(x.shape[op["dimension"]], "int32")


def _set_dimension_size(context: Context, op: Op, x: Tensor, size: Tensor) -> Tensor:
    if size.number != x.shape[op["dimension"]]:
        raise dynamic_shape()
    return x


HANDLERS: dict[str, Handler] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "reverse": _reverse,
    "concatenate": _concatenate,
    "set_dimension_size": _set_dimension_size,
    "get_dimension_size": _dimension_size,
}
