"""Ops that make tensors, or only move their elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dialects.diagnostics import limits
from dialects.nn import Value, isa
from frontends.refusals import Unsupported
from frontends.tensor_ops import lazy_iota, move_axes, replaced, slice_axis, where
from frontends.torch.ops.call import Call, Handler, axes_of, axis_of, compare

# The importer gives each result its type and shape, which is all that these ops do.
_UNMOVED = (
    "alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "expand", "_local_scalar_dense",
    "sym_float", "prims.convert_element_type",
)  # fmt: skip
_RESHAPES = ("view.default", "_unsafe_view", "squeeze", "unsqueeze", "prims.view_of")
_ZEROS = (
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty_strided",
    "_efficientzerotensor",
)  # fmt: skip


def _reshape(op: Call, x: Value, *_: Any) -> Value:
    operation, operands = x.producer
    return op.builder.reshape(operands[0] if isinstance(operation, isa.Reshape) else x, op.shape)


def _transpose(op: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return op.builder.transpose(x, [swap.get(axis, axis) for axis in range(x.rank)])


def _bounds(size: int, start: Any, end: Any, step: int) -> range:
    if isinstance(start, Value) or isinstance(end, Value):
        raise Unsupported("a slice's bounds depend on data", "Index with start + torch.arange(n)")
    return range(size)[start:end:step]


def _slice(
    op: Call, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    axis = axis_of(x, dim)
    kept = _bounds(x.shape[axis], start, end, step)
    part = slice_axis(x, axis, kept.start, max(kept.stop, kept.start))
    return op.builder.slice(part, [0] * x.rank, part.shape, replaced([1] * x.rank, axis, step))


def wrapped(index: Value, size: int) -> Value:
    return where(compare("lt", index, 0), index + size, index)


def _select(op: Call, x: Value, dim: int, index: Any) -> Value:
    axis = axis_of(x, dim)
    if isinstance(index, Value):
        return op.builder.apply(
            isa.Gather(0), move_axes(x, [axis], 0), wrapped(index, x.shape[axis])
        )
    return slice_axis(x, axis, index % x.shape[axis], index % x.shape[axis] + 1)


def _split(op: Call, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_axis(x, axis_of(x, dim), start, end) for start, end in edges]


def _spread(x: Value, size: int, axis: int, kept: range) -> Value:
    """`x` at the positions `kept` of an axis, and zeros at the others."""
    none = [0] * x.rank
    last = kept[-1] if kept else kept.start - 1
    amounts = kept.start, size - 1 - last, kept.step - 1
    low, high, interior = (replaced(none, axis, amount) for amount in amounts)
    return x.builder.pad(x, low, high, interior)


def slice_scatter(
    op: Call, x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    axis, src = axis_of(x, dim), op.cast(src, x.dtype)
    size = x.shape[axis]
    if not (kept := _bounds(size, start, end, step)):
        return x
    if step == 1:
        parts = slice_axis(x, axis, 0, kept.start), src, slice_axis(x, axis, kept.stop, size)
        return op.builder.concat(parts, axis)
    written = np.isin(np.arange(size), kept).reshape(replaced([1] * x.rank, axis, size))
    return where(op.builder.constant(written), _spread(src, size, axis, kept), x)


def _select_scatter(op: Call, x: Value, src: Value, dim: int, index: Any) -> Value:
    axis = axis_of(x, dim)
    size, src = x.shape[axis], op.builder.reshape(src, replaced(x.shape, axis, 1))
    if isinstance(index, Value):
        here = compare("eq", lazy_iota(op.builder, x.shape, axis), wrapped(index, size))
        return where(here, op.cast(src), x)
    return slice_scatter(op, x, src, axis, index % size, index % size + 1)


def _slice_backward(op: Call, gradient: Value, sizes: Any, dim: int, *bounds: Any) -> Value:
    axis = axis_of(gradient, dim)
    return _spread(gradient, sizes[axis], axis, _bounds(sizes[axis], *bounds))


def _concat(op: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = [op.cast(x) for x in tensors if x.spec.size]
    return op.builder.concat(parts, axis_of(parts[0], dim)) if parts else op.cast(0)


def _pad(op: Call, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    low, high = ([0] * (x.rank - len(pad) // 2) + list(pad[side::2])[::-1] for side in (0, 1))
    return op.builder.pad(x, low, high, value=value)


def _repeat(op: Call, x: Value, repeats: Sequence[int]) -> Value:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = op.builder.reshape(x, [n for size in sizes for n in (1, size)])
    return op.builder.broadcast(spaced, [n for pair in zip(repeats, sizes) for n in pair])


def _broadcast_in_dim(op: Call, x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape))
    return op.builder.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])


def _arange(op: Call, start: Any, end: Any, step: Any = 1, **_: Any) -> Value:
    positions = op.wide(op.builder.iota(op.shape, 0))
    positions = positions if step == 1 else positions * op.wide(step)
    return positions if start == 0 else positions + op.wide(start)


def _diagonal(op: Call, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = move_axes(x, [axis_of(x, dim1), axis_of(x, dim2)], x.rank - 2)
    *others, rows, columns = x.shape
    start, flat = max(offset, -offset * columns), op.builder.reshape(x, [*others, rows * columns])
    return _slice(op, flat, -1, start, start + op.shape[-1] * (columns + 1), columns + 1)


def _diagonal_scatter(
    op: Call, x: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    first, second = axis_of(x, dim1), axis_of(x, dim2)
    rows, columns = (lazy_iota(op.builder, x.shape, axis) for axis in (first, second))
    before, src = max(-offset, 0), op.cast(src)
    src = _spread(src, x.shape[first], src.rank - 1, range(before, before + src.shape[-1]))
    src = move_axes(src, [src.rank - 1], first - (second < first))
    src = op.builder.reshape(src, replaced(x.shape, second, 1))
    return where(compare("eq", columns - rows, offset), src, x)


def _unfold(op: Call, x: Value, dimension: int, size: int, step: int) -> Value:
    x = x if x.rank else op.builder.reshape(x, [1])
    axis, ones = axis_of(x, dimension), (1,) * x.rank
    window, strides = (tuple(replaced(ones, axis, n)) for n in (size, step))
    return op.builder.apply(isa.Patches(window, strides, ones), x)


def _memory_positions(shape: Sequence[int], strides: Sequence[int], offset: int) -> np.ndarray:
    if excess := limits.shape_excess(shape, limits.MOST_TABLE_ELEMENTS):
        raise Unsupported(f"as_strided needs a table, and {excess}", "Use view, permute or unfold")
    axes = np.ix_(*(np.arange(size) * stride for size, stride in zip(shape, strides)))
    return np.asarray(sum(axes, offset)).ravel()


def _strided_elements(op: Call, size: Any, stride: Any, offset: int | None) -> np.ndarray:
    """For each element of a strided view, its number among the operand's elements."""
    base = op.operand(0)
    held = _memory_positions(base.shape, base.stride(), base.storage_offset())
    wanted = _memory_positions(size, stride, base.storage_offset() if offset is None else offset)
    if not np.isin(wanted, held).all():
        raise Unsupported("as_strided reads outside its tensor", "Apply it to the whole tensor")
    order = np.argsort(held)
    return order[np.searchsorted(held, wanted, sorter=order)].astype(np.int32)


def _as_strided(op: Call, x: Value, size: Any, stride: Any, offset: int | None = None) -> Value:
    elements = _strided_elements(op, size, stride, offset)
    if np.array_equal(elements, np.arange(x.spec.size)):
        return x
    flat = op.builder.reshape(x, [x.spec.size])
    return op.builder.apply(isa.Gather(0), flat, op.builder.constant(elements))


def _as_strided_scatter(
    op: Call, x: Value, src: Value, size: Any, stride: Any, offset: int | None = None
) -> Value:
    elements = _strided_elements(op, size, stride, offset)
    if np.array_equal(elements, np.arange(x.spec.size)):
        return src
    table, updates = (op.builder.reshape(op.cast(part), [part.spec.size]) for part in (x, src))
    return op.builder.apply(isa.Scatter(0, "set"), table, op.builder.constant(elements), updates)


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(_UNMOVED, lambda op, x, *_, **__: x),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_ZEROS, lambda op, *_, **__: op.cast(0)),
    **dict.fromkeys(("full", "full_like", "fill"), lambda op, _, value, **__: op.cast(value)),
    "scalar_tensor": lambda op, value, **_: op.cast(value),
    "arange.start_step": _arange,
    "copy": lambda op, x, src, non_blocking=False: src,
    "permute": lambda op, x, dims: op.builder.transpose(x, [axis_of(x, dim) for dim in dims]),
    **dict.fromkeys(("t", "transpose"), _transpose),
    "flip": lambda op, x, dims: op.builder.apply(isa.Reverse(tuple(dims and axes_of(x, dims))), x),
    "slice": _slice,
    "slice_scatter": slice_scatter,
    "slice_backward": _slice_backward,
    "select": _select,
    "select_scatter": _select_scatter,
    "split_with_sizes": _split,
    "cat": _concat,
    "constant_pad_nd": _pad,
    "repeat": _repeat,
    "diagonal": _diagonal,
    "diagonal_scatter": _diagonal_scatter,
    "unfold": _unfold,
    "as_strided": _as_strided,
    "as_strided_scatter": _as_strided_scatter,
    "prims.broadcast_in_dim": _broadcast_in_dim,
    "prims.iota": lambda op, length, start, step, **_: _arange(op, start, None, step),
}
