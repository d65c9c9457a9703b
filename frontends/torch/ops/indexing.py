"""Ops that read or write at positions which a tensor gives."""

import math
from collections.abc import Sequence
from typing import Any

from dialects.nn import Value, isa
from frontends.refusals import dynamic_shape
from frontends.tensor_ops import inverse, lazy_iota, move_axes, slice_axis, take, where
from frontends.torch.ops.call import Call, Handler, axis_of, compare
from frontends.torch.ops.layout import wrapped

_COMBINERS: dict[str, isa.Combine] = {
    "sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max",
    "amin": "min",
}  # fmt: skip


def _rows(table: Value, indices: Value) -> Value:
    return table.builder.apply(isa.Gather(0), table, table.builder.convert(indices, "int32"))


def _scattered(combine: Any, table: Value, indices: Value, updates: Value, batch: int = 0) -> Value:
    if table.dtype == "bool":
        combine = {"add": "max", "mul": "min"}.get(combine, combine)
    return table.builder.apply(isa.Scatter(batch, combine), table, indices, updates)


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else x.builder.reshape(x, [1])


def _index_select(op: Call, x: Value, dim: int, index: Value) -> Value:
    return take(_at_least_1d(x), op.cast(_at_least_1d(index), "int32"), axis_of(x, dim))


class _Indexing:
    """Advanced indexing as a lookup of rows: the indexed axes come first, joined into one."""

    def __init__(self, op: Call, x: Value, indices: Sequence[Value | None]) -> None:
        builder, given = op.builder, {a: i for a, i in enumerate(indices) if i is not None}
        if any(index.dtype in ("bool", "uint8") for index in given.values()):
            raise dynamic_shape()
        self.axes = list(given)
        self.moved = move_axes(x, self.axes, 0)
        sizes, rest = self.moved.shape[: len(given)], self.moved.shape[len(given) :]
        self.table = builder.reshape(self.moved, [math.prod(sizes), *rest])
        rows, *others = (wrapped(op.cast(i, "int32"), x.shape[a]) for a, i in given.items())
        for index, size in zip(others, sizes[1:]):
            # Past the end of its own axis, an index must not reach into the next row.
            inside = builder.map("and", compare("ge", index, 0), compare("lt", index, size))
            rows = where(inside, rows * size + index, -1)
        self.rows = rows
        # The index's dimensions take the place of neighbouring axes, and otherwise come first.
        self.start = self.axes[0] if self.axes[-1] - self.axes[0] < len(given) else 0


def _index(op: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    lookup = _Indexing(op, x, indices)
    return move_axes(_rows(lookup.table, lookup.rows), range(lookup.rows.rank), lookup.start)


def _index_put(
    op: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    builder, values = op.builder, op.cast(values)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == "bool":
        ((axis, mask),) = given
        after = x.rank - axis - mask.rank
        if math.prod(values.shape[: max(values.rank - after, 0)]) != 1:
            raise dynamic_shape()
        values = builder.reshape(values, values.shape[max(values.rank - after, 0) :])
        mask = builder.reshape(mask, mask.shape + (1,) * after)
        if accumulate:
            values = builder.map("or" if x.dtype == "bool" else "add", x, values)
        return where(mask, values, x)
    lookup = _Indexing(op, x, indices)
    rows, start, rest = lookup.rows, lookup.start, lookup.table.shape[1:]
    shape = *rest[:start], *rows.shape, *rest[start:]
    values = builder.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    updates = move_axes(builder.broadcast(values, shape), range(start, start + rows.rank), 0)
    table = _scattered("add" if accumulate else "set", lookup.table, rows, updates)
    order = [*lookup.axes, *(axis for axis in range(x.rank) if axis not in lookup.axes)]
    return builder.transpose(builder.reshape(table, lookup.moved.shape), inverse(order))


def _corner(x: Value, shape: Sequence[int]) -> Value:
    return x.builder.slice(x, [0] * x.rank, shape)


def gather(op: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if not index.spec.size:
        return op.cast(0)
    axis = axis_of(x, dim)
    x, index = (move_axes(_at_least_1d(part), [axis], part.rank) for part in (x, index))
    table = _corner(x, [*index.shape[:-1], x.shape[-1]])
    found = op.builder.apply(isa.Gather(x.rank - 1), table, op.cast(index, "int32"))
    return move_axes(found, [x.rank - 1], axis)


def _scatter_along(combine: Any, x: Value, axis: int, index: Value, src: Value) -> Value:
    builder = x.builder
    updates = _corner(src, index.shape) if src.rank else builder.broadcast(src, index.shape)
    # An index that is shorter on the other axes is padded with positions that are dropped.
    missing = [0 if a == axis else n - index.shape[a] for a, n in enumerate(x.shape)]
    index = builder.pad(builder.convert(index, "int32"), [0] * x.rank, missing, value=-1)
    updates = builder.pad(updates, [0] * x.rank, missing)
    if index.shape[axis] == 1 and x.dtype != "bool":
        # One write to a row, as in a loss's gradient, is elementwise, so that the row can split.
        here = compare("eq", lazy_iota(builder, x.shape, axis), index)
        return where(here, updates if combine == "set" else builder.map(combine, x, updates), x)
    table, index, updates = (move_axes(part, [axis], x.rank) for part in (x, index, updates))
    return move_axes(_scattered(combine, table, index, updates, x.rank - 1), [x.rank - 1], axis)


def _scatter(
    op: Call,
    x: Value,
    dim: int,
    index: Value,
    src: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if not index.spec.size:
        return x
    axis, x, index, src = axis_of(x, dim), _at_least_1d(x), _at_least_1d(index), op.cast(src)
    if reduce is None:
        return _scatter_along("set", x, axis, index, src)
    combine = _COMBINERS[reduce]
    if not include_self:
        x = _scatter_along("set", x, axis, index, op.cast(isa.identity(combine, x.dtype)))
    total = _scatter_along(combine, x, axis, index, src)
    if reduce != "mean":
        return total
    start = op.builder.broadcast(op.wide(int(include_self)), x.shape)
    count = op.builder.map("max", _scatter_along("add", start, axis, index, op.wide(1)), 1)
    if x.dtype in isa.FLOATS:
        return op.wide(total) / count
    return where(compare("lt", total, 0), total - count + 1, total) / count


def _masked_scatter(op: Call, x: Value, mask: Value, source: Value) -> Value:
    builder = op.builder
    flat = builder.reshape(builder.broadcast(mask, op.shape), [math.prod(op.shape)])
    turns = builder.apply(isa.Cumulative(0, "add"), op.cast(flat, "int32")) - 1
    values = _rows(builder.reshape(source, [source.spec.size]), builder.reshape(turns, op.shape))
    return where(mask, values, x)


def _order(x: Value, axis: int, descending: bool) -> Value:
    if not descending:
        return x.builder.apply(isa.Argsort(axis), x)
    # Equal elements keep their order, and NaN comes first.
    flip = isa.Reverse((axis,))
    return x.shape[axis] - 1 - x.builder.apply(flip, _order(x.builder.apply(flip, x), axis, False))


def _sort(
    op: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    axis, x = axis_of(x, dim), _at_least_1d(x)
    order = slice_axis(_order(x, axis, descending), axis, 0, (op.shape or [1])[axis])
    return gather(op, x, axis, order), order


def _search_sorted(
    op: Call,
    edges: Value,
    x: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    builder = op.builder
    exact = isinstance(x, int) or (isinstance(x, Value) and x.dtype not in isa.FLOATS)
    dtype = "int32" if exact and edges.dtype not in isa.FLOATS else "float32"
    x, edges = op.cast(x, dtype), op.cast(edges, dtype)
    if edges.rank > 1:
        edges = builder.reshape(edges, [*edges.shape[:-1], 1, edges.shape[-1]])
    before = "lt" if right or side == "right" else "le"
    passed = builder.map("not", compare(before, builder.reshape(x, [*x.shape, 1]), edges))
    return builder.reduce("add", op.cast(passed, "int32"), [passed.rank - 1])


HANDLERS: dict[str, Handler] = {
    "embedding": lambda op, weight, indices, *_: _rows(weight, indices),
    "index_select": _index_select,
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    "gather": gather,
    **dict.fromkeys(("scatter", "scatter_reduce"), _scatter),
    "scatter_add": lambda op, *arguments: _scatter(op, *arguments, reduce="sum"),
    "masked_scatter": _masked_scatter,
    "sort": _sort,
    "topk": lambda op, x, k, dim=-1, largest=True, sorted=True: _sort(op, x, dim, largest),
    "searchsorted": _search_sorted,
    "bucketize": lambda op, x, edges, **options: _search_sorted(op, edges, x, **options),
}
