"""The buses that could carry a transfer between a kernel and the I/O channels."""

import math
from collections.abc import Iterator

import numpy as np

from passes.analysis.usable import reachable
from passes.routing.demands import Demand, Option, area_of, bands_of, option_for, sending_bands
from passes.routing.geometry import Area
from passes.routing.plans import (
    Plan,
    Sink,
    even_bounds,
    lane_plans,
    line_words,
    longest_lane,
    single_lane,
)
from passes.sizing.landing import banded_dimension, bands
from passes.sizing.operands import kept_dims
from wafer_model import isa
from wafer_model.isa.operation import ceil_div
from wafer_model.program.index_maps import Source
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import Layout, Split, axes_of, even_split
from wafer_model.target import Target

_HOST_LANES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_HOST_SPLITS = 3
# How many separate sets of channels a transfer may choose from, on the nearer and the other edge.
_CHANNEL_CHOICES = (3, 1)


def _channels(kernel: Kernel, lanes: int, target: Target) -> Iterator[tuple[Area, ...]]:
    """Runs of working channels that do not overlap, those closest to a kernel first."""
    rows = target.channel_rows
    middle = (kernel.y + (kernel.height - 1) / 2) / rows.step - (lanes - 1) / 2
    edges = (-1, target.width)
    nearer_first = edges if 2 * kernel.x + kernel.width <= target.width else edges[::-1]
    for x, choices in zip(nearer_first, _CHANNEL_CHOICES):
        working = reachable(target)[: rows.stop : rows.step, 0 if x < 0 else -1][: len(rows)]
        firsts = np.flatnonzero(np.convolve(working, np.ones(lanes, int), "valid") == lanes)
        for _ in range(choices):
            if len(firsts):
                first = int(firsts[np.abs(firsts - middle).argmin()])
                yield tuple(Area(x, x, y, y) for y in rows[first : first + lanes])
                firsts = firsts[np.abs(firsts - first) >= lanes]


def _both_edges(lanes: int, target: Target) -> tuple[Area, ...]:
    """The west edge serves a kernel's western columns and the east edge the rest, so none cross."""
    return tuple(
        Area(x, x, y, y) for x in (-1, target.width) for y in target.channel_rows[: lanes // 2]
    )


def _from_both_edges(demand: Demand, sink: Sink, target: Target, dim: int) -> Iterator[Option]:
    shape, tiles = demand.sent.shape, None if sink.views else sink.layout[dim]
    step = ceil_div(shape[dim], min(2 * len(target.channel_rows), sink.grid.width // 2 * 2 or 2))
    if tiles and not (tiles.halo or tiles.offset):
        step = ceil_div(step, tiles.step) * tiles.step
    # Each edge takes equally many lanes, and no lane may be empty.
    whole = tiles.step if tiles and step % tiles.step == 0 else 1
    step = next((n for n in range(step, shape[dim], whole) if ceil_div(shape[dim], n) % 2 == 0), 0)
    if not step or (lanes := ceil_div(shape[dim], step)) <= len(target.channel_rows):
        return

    def only(split: Split) -> Layout:
        return tuple(split if d == dim else None for d in range(len(shape)))

    layout = only(Split("x", 2, lanes // 2 * step, inner=Split("y", lanes // 2, step)))
    in_line = Source(shape, only(Split("y", lanes, step)), 1, lanes)
    for plan in lane_plans(in_line, sink, target.io_cycles_per_word):
        if (plan.lanes, plan.sink_axis) == (lanes, "x") and not (
            plan.shares and demand.recv.sparse
        ):
            sinks = bands_of(area_of(demand.sink), "x", plan.sink_bounds)
            yield option_for(plan, _both_edges(lanes, target), sinks, layout=layout)


def wide_in(demand: Demand, sink: Sink, target: Target) -> Iterator[Option]:
    """On the bus that all large weights share."""
    shape, dim = demand.sent.shape, banded_dimension(sink.shape, sink.layout, sink.grid)
    names = kept_dims(demand.sent.spec, [x for x in sink.views if isinstance(x, isa.View)])
    whole = math.prod(sink.shape) == math.prod(shape)
    if dim is None or dim not in names or not whole or not (tiles := sink.layout[dim]):
        return
    dim = names.index(dim)
    bounds = bands(sink.grid.width, target)
    each = len(bounds) // 2
    inner = Split("y", each, bounds[1] * tiles.step)
    split = Split("x", 2, bounds[each] * tiles.step, inner=inner)
    words = ceil_div(
        demand.sent.spec.size // shape[dim] * min(inner.step, shape[dim]), sink.packing
    )
    plan = Plan(
        (words + 1) * target.io_cycles_per_word, "y", tuple(range(len(bounds))), "x", bounds
    )
    layout = tuple(split if d == dim else None for d in range(len(shape)))
    sinks = bands_of(area_of(demand.sink), "x", bounds)
    yield option_for(plan, _both_edges(plan.lanes, target), sinks, layout=layout)


def wide_out(demand: Demand, source: Source, sink: Sink, target: Target) -> Iterator[Option]:
    """On the bus that all large gradients share."""
    if source.width > 1:
        bounds = bands(source.width, target)
        words = line_words(source, "x", sink.packing) * target.io_cycles_per_word
        plan = Plan(longest_lane(words, bounds), "x", bounds, "y", tuple(range(len(bounds))))
        yield option_for(
            plan, sending_bands(demand, plan, True), _both_edges(plan.lanes, target), True
        )


def _lane_counts(most: int) -> list[int]:
    return [lanes for lanes in _HOST_LANES if lanes < most] + [most]


def from_host(demand: Demand, sink: Sink, target: Target, plain: bool) -> Iterator[Option]:
    shape, pace, area = demand.sent.shape, target.io_cycles_per_word, area_of(demand.sink)
    whole = Source(shape, (None,) * len(shape), 1, 1)
    plan = single_lane(whole, sink, pace)[0]
    for channel in _channels(demand.sink, 1, target):
        yield option_for(plan, channel, (area,))
    # Past this many lanes, the way to the furthest channel takes longer than the words do.
    useful = int((4 * demand.sent.spec.size * pace / target.io_pitch) ** 0.5)
    most = min(len(target.channel_rows), max(sink.grid), useful)
    for dim in (
        [] if plain else sorted(range(len(shape)), key=lambda d: -shape[d])[:_MOST_HOST_SPLITS]
    ):
        if useful > len(target.channel_rows) and not target.unusable:
            yield from _from_both_edges(demand, sink, target, dim)
        limit = min(most, shape[dim])
        for lanes in sorted(
            {*_lane_counts(limit)[-3:], *(min(side, limit) for side in sink.grid)} - {0, 1}
        ):
            split = even_split("y", lanes, shape[dim])
            split = Split("y", lanes := ceil_div(shape[dim], split.step), split.step)
            if not sink.views and (tiles := sink.layout[dim]) and not (tiles.halo or tiles.offset):
                # Lanes of whole tiles need no second leg, which a sparse stream cannot have.
                step = ceil_div(split.step, tiles.step) * tiles.step
                split = Split("y", lanes := ceil_div(shape[dim], step), step)
            layout = tuple(split if d == dim else None for d in range(len(shape)))
            for plan in lane_plans(Source(shape, layout, 1, lanes), sink, pace):
                if plan.lanes == lanes and not (plan.shares and demand.recv.sparse):
                    sinks = bands_of(area, plan.sink_axis, plan.sink_bounds)
                    for channels in _channels(demand.sink, lanes, target):
                        yield option_for(plan, channels, sinks, layout=layout)


def to_host(
    demand: Demand, source: Source, sink: Sink, target: Target, plain: bool
) -> Iterator[Option]:
    pace = target.io_cycles_per_word
    plans = [single_lane(source, sink, pace)[1]]
    for axis in [] if plain else sorted(axes_of(source.layout)):
        words = line_words(source, axis, sink.packing) * pace
        most = min(len(target.channel_rows), int(np.count_nonzero(words)))
        for lanes in _lane_counts(most) if most > 1 else ():
            bounds = even_bounds(words, lanes)
            plans.append(
                Plan(longest_lane(words, bounds), axis, bounds, "y", tuple(range(lanes + 1)))
            )
    if not (plain or target.unusable) and "x" in axes_of(source.layout):
        words = line_words(source, "x", sink.packing) * pace
        lanes = min(len(target.channel_rows), int(np.count_nonzero(words)) // 2) * 2
        if lanes > len(target.channel_rows):
            bounds = even_bounds(words, lanes)
            plan = Plan(longest_lane(words, bounds), "x", bounds, "y", tuple(range(lanes + 1)))
            yield option_for(plan, sending_bands(demand, plan, plain), _both_edges(lanes, target))
    for plan in plans:
        for channels in _channels(demand.source, plan.lanes, target):
            yield option_for(plan, sending_bands(demand, plan, plain), channels, plain)
