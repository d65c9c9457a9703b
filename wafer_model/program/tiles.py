"""A resident tensor as the artifact stores it: its distinct tiles, stacked."""

import math

import numpy as np

from wafer_model.isa import Shape
from wafer_model.program.layout import (
    TIME,
    Layout,
    Split,
    all_levels,
    bounds,
    extent,
    is_partition,
    levels,
    tile_shape,
)


def tile_index(layout: Layout, x: int, y: int) -> int:
    """Where the PE at (x, y) finds its tile in the result of `to_tiles`."""
    index = 0
    for level in all_levels(layout):
        index = index * level.parts + level.part(x if level.axis == "x" else y)
    return index


def tiles_shape(shape: Shape, layout: Layout) -> Shape:
    return (math.prod(level.parts for level in all_levels(layout)), *tile_shape(shape, layout))


def _counts(layout: Layout) -> list[int]:
    return [math.prod(level.parts for level in levels(split)) for split in layout]


def _in_order(size: int, split: Split | None) -> bool:
    """Whether the parts, end to end, are the dimension followed by its filling."""
    return split is None or (split.inner is None and is_partition((size,), (split,)))


def _elements(size: int, split: Split | None) -> np.ndarray:
    """The element at each place of the parts, end to end. Filling is numbered `size`."""
    found = levels(split)
    parts = np.indices([level.parts for level in found]).reshape(len(found), -1)
    x, y, turn = (
        sum(part * s.stride for part, s in zip(parts, found) if s.axis == axis) + 0 * parts[0]
        for axis in ("x", "y", TIME)
    )
    low, high = bounds(size, split, x, y, turn)
    places = low[:, None] + np.arange(extent(size, split))
    return np.where(places < high[:, None], places, size).ravel()


def _filled(array: np.ndarray, axis: int, count: int) -> np.ndarray:
    if count == 0:
        return array
    shape = (*array.shape[:axis], count, *array.shape[axis + 1 :])
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis)


def to_tiles(array: np.ndarray, layout: Layout) -> np.ndarray:
    """A short tile is filled up with zeros."""
    shape, counts, tile = array.shape, _counts(layout), tile_shape(array.shape, layout)
    for axis, (size, split) in enumerate(zip(shape, layout)):
        if _in_order(size, split):
            array = _filled(array, axis, counts[axis] * tile[axis] - size)
        else:
            array = _filled(array, axis, 1).take(_elements(size, split), axis)
    blocks = array.reshape([size for pair in zip(counts, tile) for size in pair])
    order = [*range(0, blocks.ndim, 2), *range(1, blocks.ndim, 2)]
    return np.ascontiguousarray(blocks.transpose(order).reshape(tiles_shape(shape, layout)))


def from_tiles(tiles: np.ndarray, shape: Shape, layout: Layout) -> np.ndarray:
    """The inverse of `to_tiles`; an element that no tile holds is zero."""
    counts, tile = _counts(layout), tile_shape(shape, layout)
    order = [axis + half for axis in range(len(shape)) for half in (0, len(shape))]
    array = tiles.reshape((*counts, *tile)).transpose(order)
    array = array.reshape([count * length for count, length in zip(counts, tile)])
    for axis, (size, split) in enumerate(zip(shape, layout)):
        if not _in_order(size, split):
            places = np.full(size + 1, array.shape[axis])
            places[_elements(size, split)] = np.arange(array.shape[axis])
            array = _filled(array, axis, 1).take(places[:size], axis)
    return array[(*map(slice, shape), ...)]
