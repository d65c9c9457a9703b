"""Gather, scatter and dynamic slices, as lookups in the rows of a table."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dialects.nn import Value, isa
from frontends.refusals import Unsupported
from frontends.stablehlo.reader import Op, Region
from frontends.stablehlo.reductions import combine_of
from frontends.stablehlo.tensors import Context, Handler, Result, Tensor
from frontends.tensor_ops import inverse, lazy_iota, slice_axis


@dataclass(frozen=True)
class _Lookup:
    """A gather or scatter, seen as table[*B, V, *D] and rows[*B, *I, *W].

    V joins the operand's indexed axes, and W steps through the windows on them.
    """

    shape: isa.Shape
    # For each axis of the operand, the size of the window on it.
    window: Sequence[int]
    batch_axes: Sequence[int]
    # For each indexed axis, where the windows start: [*B, *I], perhaps stretched.
    starts: Mapping[int, Value]
    positions: isa.Shape

    @property
    def sliding(self) -> list[int]:
        return [axis for axis in sorted(self.starts) if self.window[axis] > 1]

    @property
    def whole(self) -> list[int]:
        used = [*self.batch_axes, *self.starts]
        return [axis for axis in range(len(self.shape)) if axis not in used]

    @property
    def order(self) -> list[int]:
        return [*self.batch_axes, *sorted(self.starts), *self.whole]

    def table(self, x: Value) -> Value:
        batch, rest = ([x.shape[axis] for axis in axes] for axes in (self.batch_axes, self.whole))
        rows = math.prod(x.shape[axis] for axis in self.starts)
        return x.builder.reshape(x.builder.transpose(x, self.order), [*batch, rows, *rest])

    def operand(self, table: Value) -> Value:
        split = table.builder.reshape(table, [self.shape[axis] for axis in self.order])
        return table.builder.transpose(split, inverse(self.order))

    def rows(self, outside: Literal["clamp", "drop"]) -> Value:
        """A window that leaves the operand is moved back inside, or names row -1."""
        shape = (*self.positions, *(self.window[axis] for axis in self.sliding))
        terms, inside, stride = [], [], 1
        for axis in sorted(self.starts, reverse=True):
            start = self.starts[axis]
            builder, last = start.builder, self.shape[axis] - self.window[axis]
            if start.rank:
                start = builder.reshape(start, (*start.shape, *[1] * len(self.sliding)))
            if outside == "clamp":
                start = builder.map("min", builder.map("max", start, 0), last)
            elif len(self.starts) > 1 or self.sliding:
                inside += [builder.map("ge", start, 0), builder.map("le", start, last)]
            if axis in self.sliding:
                start += lazy_iota(builder, shape, len(self.positions) + self.sliding.index(axis))
            terms.append(start * stride if stride > 1 else start)
            stride *= self.shape[axis]
        rows = functools.reduce(Value.__add__, terms)
        builder = rows.builder
        if inside:
            fits = functools.reduce(functools.partial(builder.map, "and"), inside)
            rows = builder.map("select", fits, rows, -1)
        return builder.broadcast(rows, shape)


def _as_int32(x: Value) -> Value:
    if x.dtype == "uint32":
        x = x.builder.map("min", x, 2**31 - 1)
    return x.builder.convert(x, "int32")


def _index_vectors(
    indices: Tensor, vector_axis: int, batch_axes: Sequence[int]
) -> tuple[list[Value], list[int], isa.Shape]:
    """Each component as [*B, *I]; where those axes were among the positions; and their sizes."""
    builder, values = indices.builder, _as_int32(indices.dense)
    if vector_axis == values.rank:
        values = builder.reshape(values, (*values.shape, 1))
    shape = values.shape[:vector_axis] + values.shape[vector_axis + 1 :]
    order = [axis - (axis > vector_axis) for axis in batch_axes]
    order += [axis for axis in range(len(shape)) if axis not in order]
    parts = [slice_axis(values, vector_axis, at, at + 1) for at in range(values.shape[vector_axis])]
    components = [builder.transpose(builder.reshape(part, shape), order) for part in parts]
    return components, order, tuple(shape[axis] for axis in order)


def _row_axes(
    lookup: _Lookup, order: Sequence[int], window_axes: Mapping[int, int], rank: int
) -> list[int]:
    """Axes of a gather's result or a scatter's updates, in the order [*B, *I, *W, *D].

    `window_axes` takes an operand's axis to its window's. Windows of one element come last.
    """
    positions = [axis for axis in range(rank) if axis not in window_axes.values()]
    axes = [positions[at] for at in order]
    axes += [window_axes[axis] for axis in lookup.sliding + lookup.whole if axis in window_axes]
    return axes + [axis for axis in range(rank) if axis not in axes]


def _gather(context: Context, op: Op, x: Tensor, indices: Tensor) -> Value:
    builder, axes, window = context.builder, op["dimension_numbers"], op["slice_sizes"]
    components, order, positions = _index_vectors(
        indices, axes.index_vector_dim, axes.start_indices_batching_dims
    )
    starts = {
        axis: start
        for axis, start in zip(axes.start_index_map, components)
        if window[axis] < x.shape[axis]
    }
    looked_up = [*starts, *axes.operand_batching_dims]
    limits = [size if axis in looked_up else window[axis] for axis, size in enumerate(x.shape)]
    operand = builder.slice(x.dense, [0] * x.rank, limits)
    lookup = _Lookup(operand.shape, window, axes.operand_batching_dims, starts, positions)
    rows = lookup.rows("clamp") if starts else _first_rows(x, positions)
    found = builder.apply(isa.Gather(len(lookup.batch_axes)), lookup.table(operand), rows)
    dropped = [*axes.collapsed_slice_dims, *axes.operand_batching_dims]
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    layout = _row_axes(lookup, order, dict(zip(kept, axes.offset_dims)), len(op.shape))
    found = builder.reshape(found, [op.shape[axis] for axis in layout])
    return builder.transpose(found, inverse(layout))


def _first_rows(x: Tensor, positions: isa.Shape) -> Value:
    return x.builder.broadcast(x.builder.scalar(0, "int32"), positions)


def _scatter_combine(body: Region) -> isa.Combine | Literal["set", "subtract"]:
    if not body.ops and body.returned == body.arguments[1:]:
        return "set"
    if [(op.name, op.operands) for op in body.ops] == [("subtract", body.arguments)]:
        return "subtract"
    if combine := combine_of(body):
        return combine
    cause = "scatter applies a function of its own to the elements"
    raise Unsupported(cause, "Scatter with set, add, subtract, multiply, min or max")


def _scatter(context: Context, op: Op, *operands: Tensor) -> Value:
    if len(operands) != 3:
        raise Unsupported("scatter writes several tensors at once", "Scatter each one alone")
    x, indices, updates = operands
    builder, axes = context.builder, op["scatter_dimension_numbers"]
    if 0 in updates.shape:
        return x.dense
    components, order, positions = _index_vectors(
        indices, axes.index_vector_dim, axes.scatter_indices_batching_dims
    )
    dropped = [*axes.inserted_window_dims, *axes.input_batching_dims]
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    window_axes = dict(zip(kept, axes.update_window_dims))
    window = [updates.shape[window_axes[axis]] if axis in kept else 1 for axis in range(x.rank)]
    partial = [
        axis
        for axis in range(x.rank)
        if window[axis] < x.shape[axis] and axis not in axes.input_batching_dims
    ]
    starts = {axis: builder.scalar(0, "int32") for axis in partial}
    starts |= dict(zip(axes.scattered_dims_to_operand_dims, components))
    # A window that covers its axis can start only at 0, so that axis needs no index.
    covered = [starts.pop(axis) for axis in list(starts) if window[axis] == x.shape[axis] > 1]
    lookup = _Lookup(x.shape, window, axes.input_batching_dims, starts, positions)
    values = builder.transpose(updates.dense, _row_axes(lookup, order, window_axes, updates.rank))
    combine = _scatter_combine(op.regions[0])
    if combine == "subtract":
        combine, values = "add", -values
    rows = lookup.rows("drop") if starts else _first_rows(x, positions)
    for start in covered:
        start = builder.reshape(start, (*start.shape, *[1] * len(lookup.sliding)))
        rows = builder.map("select", builder.map("eq", start, 0), rows, -1)
    return _write(lookup, x.dense, rows, values, combine)


def _write(
    lookup: _Lookup, x: Value, rows: Value, values: Value, combine: isa.Combine | Literal["set"]
) -> Value:
    builder = x.builder
    values = builder.reshape(values, [*rows.shape, *(x.shape[axis] for axis in lookup.whole)])
    scatter = isa.Scatter(len(lookup.batch_axes), combine)
    return lookup.operand(builder.apply(scatter, lookup.table(x), rows, values))


def _known_start(start: Tensor, room: int) -> int | None:
    if room == 0:
        return 0
    return None if start.number is None else min(max(start.number, 0), room)


def _dynamic_slice(context: Context, op: Op, x: Tensor, *starts: Tensor) -> Result:
    if x.uniform:
        return x.resized(op.shape)
    builder, value = context.builder, x.dense
    for axis, (start, size) in enumerate(zip(starts, op.shape)):
        known = _known_start(start, x.shape[axis] - size)
        if known is not None:
            value = slice_axis(value, axis, known, known + size)
            continue
        window = [size if a == axis else n for a, n in enumerate(value.shape)]
        lookup = _Lookup(value.shape, window, (), {axis: _as_int32(start.compact)}, ())
        found = builder.apply(isa.Gather(0), lookup.table(value), lookup.rows("clamp"))
        found = builder.reshape(found, [window[a] for a in lookup.order])
        value = builder.transpose(found, inverse(lookup.order))
    return value


def _dynamic_update_slice(
    context: Context, op: Op, x: Tensor, update: Tensor, *starts: Tensor
) -> Result:
    if 0 in update.shape:
        return x
    builder = context.builder
    rooms = [size - part for size, part in zip(x.shape, update.shape)]
    known = [start for start in map(_known_start, starts, rooms) if start is not None]
    if len(known) == x.rank:
        return _replace(x.dense, update.dense, known, 0)
    moving = {axis: _as_int32(starts[axis].compact) for axis, room in enumerate(rooms) if room}
    lookup = _Lookup(x.shape, update.shape, (), moving, ())
    values = builder.transpose(update.dense, lookup.order)
    return _write(lookup, x.dense, lookup.rows("clamp"), values, "set")


def _replace(x: Value, update: Value, starts: Sequence[int], axis: int) -> Value:
    """`x` with `update` at `starts`. Their sizes already agree before `axis`."""
    if x.shape == update.shape:
        return update
    start, limit = starts[axis], starts[axis] + update.shape[axis]
    middle = _replace(slice_axis(x, axis, start, limit), update, starts, axis + 1)
    parts = [slice_axis(x, axis, 0, start), middle, slice_axis(x, axis, limit, x.shape[axis])]
    return x.builder.concat(parts, axis)


HANDLERS: dict[str, Handler] = {
    "gather": _gather,
    "scatter": _scatter,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
