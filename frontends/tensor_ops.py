"""What several importers need: small compositions of nn ops, and the types that PEs narrow."""

from collections.abc import Sequence
from typing import TypeVar

from dialects.nn import Builder, Operand, Value, isa

T = TypeVar("T")
NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


def lazy_iota(builder: Builder, shape: Sequence[int], axis: int, dtype: str = "int32") -> Value:
    """Positions along `axis`, with size 1 on the other axes."""
    return builder.iota([size if a == axis else 1 for a, size in enumerate(shape)], axis, dtype)


def slice_axis(x: Value, axis: int, start: int, limit: int) -> Value:
    """Looks through a concatenation, which keeps the slices of an unrolled loop short."""
    operation, parts = x.producer
    if isinstance(operation, isa.Concat) and operation.axis == axis and start < limit:
        pieces, offset = [], 0
        for part in parts:
            low, high = max(start - offset, 0), min(limit - offset, part.shape[axis])
            if low < high:
                pieces.append(slice_axis(part, axis, low, high))
            offset += part.shape[axis]
        return x.builder.concat(pieces, axis)
    starts = [start if a == axis else 0 for a in range(x.rank)]
    return x.builder.slice(x, starts, [limit if a == axis else n for a, n in enumerate(x.shape)])


def inverse(permutation: Sequence[int]) -> list[int]:
    return [list(permutation).index(axis) for axis in range(len(permutation))]


def replaced(items: Sequence[T], index: int, *new: T) -> list[T]:
    return [*items[:index], *new, *items[index + 1 :]]


def move_axes(x: Value, sources: Sequence[int], start: int) -> Value:
    """Puts the axes `sources` side by side, from position `start` on."""
    rest = [axis for axis in range(x.rank) if axis not in sources]
    return x.builder.transpose(x, [*rest[:start], *sources, *rest[start:]])


def take(x: Value, indices: Value, axis: int) -> Value:
    """np.take for indices of 0 or more."""
    rows = x.builder.apply(isa.Gather(0), move_axes(x, [axis], 0), indices)
    return move_axes(rows, range(indices.rank), axis)


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """np.take_along_axis for indices of 0 or more."""
    last = x.rank - 1
    moved = (move_axes(operand, [axis], last) for operand in (x, indices))
    return move_axes(x.builder.apply(isa.Gather(last), *moved), [last], axis)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return condition.builder.map("select", condition, if_true, if_false)
