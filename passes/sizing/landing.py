"""Where a large streamed weight arrives. A kernel has colors for only one wide bus from the host,
so all use the same: each I/O channel of both edges serves a band of columns."""

import functools

from passes.analysis.graph import Node
from passes.partition.cutting import divisors
from wafer_model import isa
from wafer_model.isa.operation import Count, ceil_div
from wafer_model.program.layout import Grid, Layout, cut_again, is_partition
from wafer_model.target import Target

# A weight with fewer elements for each column of the fabric comes on one lane.
_LEAST_ELEMENTS = 32


def takes_wide_bus(root: Node, target: Target) -> bool:
    large = root.spec.size >= _LEAST_ELEMENTS * target.width
    return root.is_streamed and large and not target.unusable


def band_width(width: Count, target: Target) -> Count:
    return ceil_div(ceil_div(width, 2), len(target.channel_rows))


@functools.cache
def bands(width: int, target: Target) -> tuple[int, ...]:
    """Where each band begins, and the last one ends. Both edges serve equally many."""
    half, step = ceil_div(width, 2), band_width(width, target)
    while ceil_div(half, step) != ceil_div(width - half, step):
        step += 1
    return *range(0, half, step), *range(half, width, step), width


def banded_dimension(shape: isa.Shape, layout: Layout, grid: Grid) -> int | None:
    """The one that is first of all cut over all columns, if a band thus needs one piece of it."""
    for dim, split in enumerate(layout):
        if split and (split.axis, split.parts) == ("x", grid.width) and grid.width > 1:
            return dim if is_partition(shape, layout) else None
    return None


def landing_layout(shape: isa.Shape, grid: Grid) -> Layout:
    """For a weight that cannot arrive as its user needs it. x cuts its longest dimension, and y
    the next two, since one such as a head's features would leave most rows empty."""
    dims = sorted(range(len(shape)), key=lambda dim: -shape[dim])
    first, second, third, *_ = *dims, 0, 0, 0

    def tile(rows: int) -> int:
        return ceil_div(shape[second], rows) * ceil_div(shape[third], grid.height // rows)

    rows = min(divisors(grid.height)[::-1], key=tile) if len(dims) > 2 else grid.height
    layout: list = [None] * len(shape)
    cuts = (
        (first, "x", grid.width, 1),
        (third, "y", grid.height // rows, rows),
        (second, "y", rows, 1),
    )
    for dim, axis, parts, stride in cuts:
        if parts > 1:
            layout[dim] = cut_again(layout[dim], shape[dim], axis, parts, stride)
    return tuple(layout)
