"""Which part of a tensor each PE of a rectangle holds."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from wafer_model.isa import Shape
from wafer_model.isa.operation import Access, ceil_div
from wafer_model.limits import MOST_ELEMENTS

Axis = Literal["x", "y"]
AXES: tuple[Axis, Axis] = ("x", "y")
Box = tuple[slice, ...]
_Extent = Annotated[int, Field(ge=-MOST_ELEMENTS, le=MOST_ELEMENTS)]


def across(axis: Axis) -> Axis:
    return "y" if axis == "x" else "x"


class Grid(NamedTuple):
    """A rectangle's size. Arrays over its PEs have the shape (height, width)."""

    height: int
    width: int

    def length(self, axis: Axis) -> int:
        return self.width if axis == "x" else self.height

    def positions(self, axis: Axis) -> np.ndarray:
        return np.indices(self, sparse=True)[axis == "x"] + np.zeros(self, np.int64)


@dataclass(frozen=True)
class Split:
    """One dimension cut into `parts` along one axis of the rectangle.

    The PE at position p holds part (p // stride) % parts: `step + halo` elements from
    part * step + offset, less those outside the tensor. So the last parts may be short or empty.
    """

    axis: Axis
    parts: _Extent
    step: _Extent
    stride: _Extent = 1
    halo: _Extent = 0
    offset: _Extent = 0

    def part(self, position: int) -> int:
        return position // self.stride % self.parts

    def span(self, part: int, size: int) -> slice:
        start = part * self.step + self.offset
        return slice(min(max(start, 0), size), min(max(start + self.step + self.halo, 0), size))


# One entry for each dimension. None keeps it whole; PEs that no split tells apart hold copies.
Layout = tuple[Split | None, ...]


def even_split(axis: Axis, parts: int, size: int, stride: int = 1) -> Split:
    return Split(axis, parts, max(ceil_div(size, parts), 1), stride)


def layout_for(access: Access, loops: Sequence[Split | None]) -> Layout:
    """The layout that an operand or result needs when its operation's loops split as given."""

    def needed(loop: Split, scale: int, halo: int, offset: int) -> Split:
        return Split(
            loop.axis, loop.parts, loop.step * scale, loop.stride, 1 + halo - scale, offset
        )

    return tuple(
        needed(split, *index[1:]) if index and (split := loops[index.loop]) else None
        for index in access
    )


def axes_of(layout: Sequence[Split | None]) -> set[Axis]:
    return {split.axis for split in layout if split}


def is_partition(shape: Shape, layout: Layout) -> bool:
    """Whether every element lies in exactly one part."""
    return all(
        split.halo == split.offset == 0 and split.parts * split.step >= size
        for size, split in zip(shape, layout)
        if split
    )


def fits_grid(layout: Sequence[Split | None], grid: Grid) -> bool:
    """Whether the splits on each axis nest, so that every combination of parts has a PE."""
    for axis in AXES:
        period = 1
        for split in sorted((s for s in layout if s and s.axis == axis), key=lambda s: s.stride):
            if min(split.parts, split.step, split.stride, split.step + split.halo) < 1:
                return False
            if split.stride % period:
                return False
            period = split.stride * split.parts
        if grid.length(axis) % period:
            return False
    return True


def tile_shape(shape: Shape, layout: Layout) -> Shape:
    """The shape of the largest tile."""
    return tuple(min(s.step + s.halo, size) if s else size for size, s in zip(shape, layout))


def box_at(shape: Shape, layout: Layout, x: int | None, y: int | None) -> Box:
    """What the PE at (x, y) holds. With None for a coordinate, what that row or column holds."""
    spans = []
    for size, split in zip(shape, layout):
        position = split and (x if split.axis == "x" else y)
        whole = split is None or position is None
        spans.append(slice(0, size) if whole else split.span(split.part(position), size))  # pyright: ignore
    return tuple(spans)


def line_boxes(shape: Shape, layout: Layout, grid: Grid, axis: Axis) -> list[Box]:
    """What the PEs at each position on `axis` hold between them."""
    return [
        box_at(shape, layout, *((position, None) if axis == "x" else (None, position)))
        for position in range(grid.length(axis))
    ]


def box_shape(box: Box) -> Shape:
    return tuple(span.stop - span.start for span in box)


def tile_sizes(shape: Shape, layout: Layout, grid: Grid) -> np.ndarray:
    """The number of elements on each PE."""
    sizes = np.ones(grid, np.int64)
    for size, split in zip(shape, layout):
        if split is None:
            sizes *= size
        else:
            start = grid.positions(split.axis) // split.stride % split.parts * split.step
            start += split.offset
            sizes *= np.clip(start + split.step + split.halo, 0, size) - np.clip(start, 0, size)
    return sizes


def owned_sizes(shape: Shape, layout: Layout, grid: Grid) -> np.ndarray:
    """As `tile_sizes`, but only the first PE with each tile counts it: that is the one to send."""
    owns = np.ones(grid, bool)
    for axis in AXES:
        positions = grid.positions(axis)
        splits = [split for split in layout if split and split.axis == axis]
        owns &= positions == sum(positions // s.stride % s.parts * s.stride for s in splits)
    return tile_sizes(shape, layout, grid) * owns


def owner_positions(shape: Shape, layout: Layout, axis: Axis) -> np.ndarray:
    """Each element's owner's position on `axis`, in an array that broadcasts to `shape`."""
    position = np.zeros((1,) * len(shape), np.int16)
    for index, split in zip(np.indices(shape, sparse=True), layout):
        if split and split.axis == axis:
            position = position + (index // split.step * split.stride).astype(np.int16)
    return position


def _parts(shape: Shape, layout: Layout) -> Iterator[Box]:
    spans = [
        [split.span(part, size) for part in range(split.parts)] if split else [slice(0, size)]
        for size, split in zip(shape, layout)
    ]
    return itertools.product(*spans)


def tile_index(layout: Layout, x: int, y: int) -> int:
    """Where the PE at (x, y) finds its tile in the result of `to_tiles`."""
    index = 0
    for split in filter(None, layout):
        index = index * split.parts + split.part(x if split.axis == "x" else y)
    return index


def tiles_shape(shape: Shape, layout: Layout) -> Shape:
    return (math.prod(split.parts for split in layout if split), *tile_shape(shape, layout))


def _blocked(shape: Shape, layout: Layout) -> tuple[list[int], Shape]:
    return [split.parts if split else 1 for split in layout], tile_shape(shape, layout)


def to_tiles(array: np.ndarray, layout: Layout) -> np.ndarray:
    """The distinct tiles, stacked; a short one is filled up with zeros."""
    shape = array.shape
    if not is_partition(shape, layout):
        tiles = np.zeros(tiles_shape(shape, layout), array.dtype)
        for tile, box in zip(tiles, _parts(shape, layout)):
            tile[tuple(map(slice, box_shape(box)))] = array[box]
        return tiles
    parts, tile = _blocked(shape, layout)
    padded = array
    if (full := tuple(n * extent for n, extent in zip(parts, tile))) != shape:
        padded = np.zeros(full, array.dtype)
        padded[tuple(map(slice, shape))] = array
    blocks = padded.reshape([size for pair in zip(parts, tile) for size in pair])
    order = [*range(0, blocks.ndim, 2), *range(1, blocks.ndim, 2)]
    return np.ascontiguousarray(blocks.transpose(order).reshape(tiles_shape(shape, layout)))


def from_tiles(tiles: np.ndarray, shape: Shape, layout: Layout) -> np.ndarray:
    """The inverse of `to_tiles`; an element that no tile holds is zero."""
    if not is_partition(shape, layout):
        array = np.zeros(shape, tiles.dtype)
        for tile, box in zip(tiles, _parts(shape, layout)):
            array[box] = tile[tuple(map(slice, box_shape(box)))]
        return array
    parts, tile = _blocked(shape, layout)
    order = [axis + half for axis in range(len(shape)) for half in (0, len(shape))]
    padded = tiles.reshape((*parts, *tile)).transpose(order)
    padded = padded.reshape([n * extent for n, extent in zip(parts, tile)])
    return padded[(*map(slice, shape), ...)]
