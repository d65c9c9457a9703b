"""Pick out the shapes that are worth trying under a set of time limits, and index them."""

import numba
import numpy as np

from passes.placement.search.arrays import (
    HEIGHT,
    IN_CODE,
    NO_SHAPE,
    OUT_CODE,
    TOO_LONG,
    WIDTH,
    Array,
    ShapeTable,
)


def prune_shapes(
    shapes: Array, times: Array, starts: Array, limits: Array, leeway: float, sizes: int
) -> tuple[ShapeTable, np.ndarray]:
    """The table, and its shapes' rows in `shapes`. Its indices reach to sides of `sizes` - 2."""
    kept = np.empty(len(times), np.int64)
    kept = kept[: _select(shapes, times, starts, limits, leeway, kept)]
    table = ShapeTable(
        shapes.take(kept, axis=0),
        times[kept],
        limits,
        np.searchsorted(kept, starts),
        thinnest=np.full((len(limits), 2, sizes), NO_SHAPE, np.int32),
        thickness=np.full((len(limits), 2, sizes), TOO_LONG, np.int32),
        by_height=np.empty(len(kept), np.int32),
        height_starts=np.zeros((len(limits), sizes), np.int32),
    )
    _index(*table)
    return table, kept


@numba.njit(cache=True)
def _select(
    shapes: Array, times: Array, starts: Array, limits: Array, leeway: float, kept: Array
) -> int:
    """Keep shapes within `leeway` of the limit, and fast ones that hold no other with their codes.

    Odd and even heights are kept apart, since only heights of equal parity can share a centre.
    """
    count = 0
    for kind in range(len(limits)):
        limit, in_code, out_code = limits[kind], -1, -1
        narrowest_odd = narrowest_even = TOO_LONG
        for shape in range(starts[kind], starts[kind + 1]):
            keep = limit / leeway < times[shape] <= limit * leeway
            if times[shape] <= limit:
                if shapes[shape, IN_CODE] != in_code or shapes[shape, OUT_CODE] != out_code:
                    in_code, out_code = shapes[shape, IN_CODE], shapes[shape, OUT_CODE]
                    narrowest_odd = narrowest_even = TOO_LONG
                width, odd = shapes[shape, WIDTH], shapes[shape, HEIGHT] & 1
                if odd and width < narrowest_odd:
                    narrowest_odd, keep = width, True
                elif not odd and width < narrowest_even:
                    narrowest_even, keep = width, True
            if keep:
                kept[count] = shape
                count += 1
    return count


@numba.njit(cache=True)
def _index(
    shapes: Array,
    times: Array,
    limits: Array,
    starts: Array,
    thinnest: Array,
    thickness: Array,
    by_height: Array,
    height_starts: Array,
) -> None:
    for kind in range(len(limits)):
        for shape in range(starts[kind], starts[kind + 1]):
            height_starts[kind, shapes[shape, HEIGHT]] += 1
            for axis in range(2 if times[shape] <= limits[kind] else 0):
                size = shapes[shape, axis]
                if shapes[shape, 1 - axis] < thickness[kind, axis, size]:
                    thickness[kind, axis, size] = shapes[shape, 1 - axis]
                    thinnest[kind, axis, size] = shape
        height_starts[kind, 0] = starts[kind]
        for size in range(1, thinnest.shape[2]):
            height_starts[kind, size] += height_starts[kind, size - 1]
            for axis in range(2):
                smaller = thinnest[kind, axis, size - 1]
                if smaller == NO_SHAPE:
                    continue
                gain = thickness[kind, axis, size - 1] - thickness[kind, axis, size]
                # A tie goes to an even height, which lines up with most neighbours.
                evens = axis == HEIGHT and size % 2 == 0 and shapes[smaller, HEIGHT] % 2 == 1
                if gain < 0 or (gain == 0 and not evens):
                    thickness[kind, axis, size] = thickness[kind, axis, size - 1]
                    thinnest[kind, axis, size] = smaller
        for shape in range(starts[kind], starts[kind + 1]):
            height_starts[kind, shapes[shape, HEIGHT]] -= 1
            by_height[height_starts[kind, shapes[shape, HEIGHT]]] = shape
