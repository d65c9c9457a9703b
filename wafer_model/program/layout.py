"""Which part of a tensor each PE of a rectangle holds, in each turn of a loop."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from wafer_model.isa import Shape
from wafer_model.isa.operation import Access, ceil_div
from wafer_model.limits import MOST_ELEMENTS
from wafer_model.ranges import joined_ranges

Axis = Literal["x", "y"]
AXES: tuple[Axis, Axis] = ("x", "y")
TIME = "t"
Box = tuple[slice, ...]
# For each dimension a slice, or an array of positions.
Region = tuple[Any, ...]
_Extent = Annotated[int, Field(ge=-MOST_ELEMENTS, le=MOST_ELEMENTS)]


def across(axis: Axis) -> Axis:
    return "y" if axis == "x" else "x"


class Grid(NamedTuple):
    """A rectangle's size. Arrays over its PEs have the shape (height, width)."""

    height: int
    width: int

    def length(self, axis: Axis) -> int:
        return self.width if axis == "x" else self.height


@dataclass(frozen=True)
class Split:
    """One dimension cut into `parts` along an axis of the rectangle, or over a loop's turns ("t").

    Position p holds part (p // stride) % parts: `step + halo` elements from part * step + offset,
    less those outside the tensor. So the last parts may be short or empty. An `inner` split cuts
    each part again, which folds a dimension over both axes or takes it in chunks.
    """

    axis: Literal["x", "y", "t"]
    parts: _Extent
    step: _Extent
    stride: _Extent = 1
    halo: _Extent = 0
    offset: _Extent = 0
    inner: "Split | None" = None

    def part(self, position: Any) -> Any:
        return position // self.stride % self.parts


# One entry for each dimension. None keeps it whole; PEs that no split tells apart hold copies.
Layout = tuple[Split | None, ...]


def levels(split: Split | None) -> list[Split]:
    """A dimension's splits one by one, the outermost first."""
    if split is None:
        return []
    return [replace(split, inner=None), *levels(split.inner)] if split.inner else [split]


def nested(splits: Sequence[Split]) -> Split | None:
    """The inverse of `levels`."""
    return replace(splits[0], inner=nested(splits[1:])) if splits else None


def all_levels(layout: Iterable[Split | None]) -> list[Split]:
    return [level for split in layout for level in levels(split)]


def without(layout: Sequence[Split | None], drop: Callable[[Split], bool]) -> Layout:
    return tuple(nested([x for x in levels(split) if not drop(x)]) for split in layout)


def spatial(layout: Sequence[Split | None]) -> Layout:
    """What each PE holds over all of a loop's turns."""
    return without(layout, lambda level: level.axis == TIME)


def refines(fine: Layout, coarse: Layout) -> bool:
    """Whether each PE's tile in one layout is a part of its tile in the other."""
    return len(fine) == len(coarse) and all(
        levels(a)[: len(levels(b))] == levels(b) for a, b in zip(fine, coarse)
    )


def even_split(axis: Any, parts: int, size: int, stride: int = 1) -> Split:
    return Split(axis, parts, max(ceil_div(size, parts), 1), stride)


def extent(size: int, split: Split | None) -> int:
    """The length of a dimension's longest part."""
    return min([size, *(level.step + level.halo for level in levels(split))])


def cut_again(split: Split | None, size: int, axis: Any, parts: int, stride: int = 1) -> Split:
    """Each part of a dimension, cut evenly once more."""
    found = nested([*levels(split), even_split(axis, parts, extent(size, split), stride)])
    assert found is not None
    return found


def layout_for(access: Access, loops: Sequence[Split | None]) -> Layout:
    """The layout that an operand or result needs when its operation's loops split as given."""

    def needed(loop: Split, scale: int, halo: int, offset: int) -> Split:
        inner = loop.inner and needed(loop.inner, scale, halo, 0)
        step = loop.step * scale
        return Split(loop.axis, loop.parts, step, loop.stride, 1 + halo - scale, offset, inner)

    return tuple(
        needed(split, *index[1:]) if index and (split := loops[index.loop]) else None
        for index in access
    )


def axes_of(layout: Iterable[Split | None]) -> set[Axis]:
    return {level.axis for level in all_levels(layout) if level.axis != TIME}


def is_partition(shape: Shape, layout: Layout) -> bool:
    """Whether every element lies in exactly one part."""
    for size, split in zip(shape, layout):
        for level in levels(split):
            if level.halo or level.offset or level.parts * level.step < size:
                return False
            size = min(size, level.step)
    return True


def fits_grid(layout: Sequence[Split | None], grid: Grid) -> bool:
    """Whether the splits on each axis nest, so that every combination of parts has a PE."""
    found = sorted(all_levels(layout), key=lambda level: level.stride)
    if any(min(s.parts, s.step, s.stride, s.step + s.halo) < 1 for s in found):
        return False
    for axis in AXES:
        period = 1
        for level in (level for level in found if level.axis == axis):
            if level.stride % period:
                return False
            period = level.stride * level.parts
        if grid.length(axis) % period:
            return False
    timed = [level for level in found if level.axis == TIME]
    innermost = [levels(split)[-1] for split in layout if split]
    return len(timed) < 2 and all(level.stride == 1 and level in innermost for level in timed)


def tile_shape(shape: Shape, layout: Layout) -> Shape:
    """The shape of the largest tile."""
    return tuple(map(extent, shape, layout))


def bounds(size: int, split: Split | None, x: Any, y: Any, turn: Any = None) -> tuple[Any, Any]:
    """Where a dimension's part begins and ends, at one place or at arrays of them.

    With None for a coordinate, the span that holds the parts of all its values.
    """
    low, high, places = 0, None, {"x": x, "y": y, TIME: turn}
    least, most = (np.minimum, np.maximum) if np.ndarray in map(type, (x, y)) else (min, max)
    while split and (place := places[split.axis]) is not None:
        low = low + split.part(place) * split.step + split.offset
        end = low + split.step + split.halo
        high, split = end if high is None else least(high, end), split.inner
    if high is None:
        return 0, size
    high = least(most(high, 0), size)
    return least(most(low, 0), high), high


def box_at(shape: Shape, layout: Layout, x: int, y: int, turn: int | None = None) -> Box:
    """What the PE at (x, y) holds."""
    return tuple(slice(*bounds(size, split, x, y, turn)) for size, split in zip(shape, layout))


def _line_elements(size: int, split: Split | None, grid: Grid, axis: Axis) -> list[Any]:
    """Where the other axis cuts a dimension first, a line holds a piece of each of its parts."""
    order, count = [level.axis for level in levels(split)], grid.length(axis)
    place: dict[str, Any] = {axis: np.arange(count)[:, None], across(axis): None}
    if across(axis) not in order or axis not in order[order.index(across(axis)) :]:
        ends = (
            np.broadcast_to(end, (count, 1)).ravel().tolist()
            for end in bounds(size, split, **place)
        )
        return list(map(slice, *ends))
    place[across(axis)] = np.arange(grid.length(across(axis)))
    return [_covered(low, high) for low, high in zip(*bounds(size, split, **place))]


def _covered(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The positions in any of these spans, in order. Halos make spans overlap."""
    order = np.argsort(low, kind="stable")
    low, high = low[order], high[order]
    low = np.maximum(low, np.append(0, np.maximum.accumulate(high)[:-1]))
    return joined_ranges(low, np.maximum(high - low, 0))


@functools.lru_cache(maxsize=64)
def line_regions(shape: Shape, layout: Layout, grid: Grid, axis: Axis) -> list[Region]:
    """What the PEs at each position on `axis` hold between them."""
    spans = [_line_elements(size, split, grid, axis) for size, split in zip(shape, layout)]
    return list(zip(*spans)) if spans else [()] * grid.length(axis)


def as_index(region: Region) -> tuple[Any, ...]:
    if all(isinstance(span, slice) for span in region):
        return (*region, ...)
    return np.ix_(*(np.arange(s.start, s.stop) if isinstance(s, slice) else s for s in region))


def box_shape(box: Box) -> Shape:
    return tuple(span.stop - span.start for span in box)


def common_sizes(
    shape: Shape, layouts: Sequence[Layout], x: np.ndarray, y: np.ndarray, turn: int | None = None
) -> np.ndarray:
    """The number of elements that the PEs at (x, y) hold in all of these layouts."""
    sizes = np.ones((), np.int64)
    for size, *splits in zip(shape, *layouts):
        low, high = 0, size
        for start, stop in (bounds(size, split, x, y, turn) for split in splits):
            low, high = np.maximum(low, start), np.minimum(high, stop)
        sizes = sizes * np.maximum(high - low, 0)
    return np.broadcast_to(sizes, np.broadcast_shapes(x.shape, y.shape))


def tile_sizes(shape: Shape, layout: Layout, grid: Grid, turn: int | None = None) -> np.ndarray:
    """The number of elements on each PE."""
    y, x = np.indices(grid, sparse=True)
    return common_sizes(shape, [layout], x, y, turn)


@functools.lru_cache(maxsize=8)
def owned_sizes(shape: Shape, layout: Layout, grid: Grid) -> np.ndarray:
    """As `tile_sizes`, but only the first PE with each tile counts it: that is the one to send."""
    owns = np.True_
    for axis, positions in zip("yx", np.indices(grid, sparse=True)):
        found = [level for level in all_levels(layout) if level.axis == axis]
        owns = owns & (positions == sum(s.part(positions) * s.stride for s in found))
    sizes = tile_sizes(shape, layout, grid) * owns
    sizes.flags.writeable = False
    return sizes


def owner_positions(shape: Shape, layout: Layout, axis: Axis) -> np.ndarray:
    """Each element's owner's position on `axis`, in an array that broadcasts to `shape`."""
    position = np.zeros((1,) * len(shape), np.int16)
    for index, split in zip(np.indices(shape, sparse=True), layout):
        for level in levels(split):
            part, index = np.divmod(index, level.step)
            if level.axis == axis:
                position = position + (part * level.stride).astype(np.int16)
    return position
