"""Small compositions of nn ops that several importers need."""

from collections.abc import Sequence

from dialects.nn import Builder, Value, isa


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
