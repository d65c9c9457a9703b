"""The buses that could carry a transfer, between two kernels or to and from the host."""

import functools
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from passes.analysis.usable import reachable
from passes.routing.geometry import Area, Ends
from passes.routing.plans import (
    Bounds,
    Plan,
    Sink,
    even_bounds,
    lane_plans,
    line_plan,
    line_words,
    longest_lane,
    single_lane,
    with_spread,
)
from passes.sizing.landing import banded_dimension, bands
from passes.sizing.operands import kept_dims
from wafer_model import costs, isa
from wafer_model.isa.operation import ceil_div
from wafer_model.program.index_maps import Source
from wafer_model.program.instructions import Recv
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import AXES, Axis, Layout, Split, across, axes_of, even_split
from wafer_model.program.wire import per_word
from wafer_model.target import Target

_HOST_LANES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_HOST_SPLITS = 3
# How many separate sets of channels a transfer may choose from, on the nearer and the other edge.
_CHANNEL_CHOICES = (3, 1)


class Demand(NamedTuple):
    """A transfer to route."""

    source: Kernel
    sent: Buffer
    sink: Kernel
    recv: Recv
    # Whether its step streams weights.
    streams: bool = False
    times: int = 1
    # Whether its kernel is alone, and has so many flows that they must share a few buses.
    in_turn: bool = False

    @property
    def received(self) -> Buffer:
        return self.sink.by_name[self.recv.buffer]

    @property
    def pair(self) -> tuple[str, str]:
        return self.source.name, self.sink.name

    @property
    def with_host(self) -> bool:
        return self.source.on_host or self.sink.on_host


class Option(NamedTuple):
    """A plan on the fabric, which takes `cycles` with the hops of its longest lane.

    `layout` is how the host deals an input out to its channels. One that is `on_lines` needs no
    bus: it takes the routes on which its kernel's rows or columns all-gather. A `wide` one is on
    a bus that many can share: all weights, all gradients, or all of a kernel's own flows.
    """

    plan: Plan
    ends: Ends
    cycles: int
    everyone: bool
    layout: Layout
    on_lines: bool = False
    wide: bool = False


def _option(
    plan: Plan,
    sources: tuple[Area, ...],
    sinks: tuple[Area, ...],
    everyone: bool = False,
    layout: Layout = (),
) -> Option:
    twice_hops = max(
        abs(a.x0 + a.x1 - b.x0 - b.x1) + abs(a.y0 + a.y1 - b.y0 - b.y1)
        for a, b in zip(sources, sinks)
    )
    ends = Ends(sources, plan.source_axis, sinks, plan.sink_axis)
    return Option(plan, ends, plan.cycles + twice_hops // 2, everyone, layout)


def area_of(kernel: Kernel) -> Area:
    return Area(kernel.x, kernel.x + kernel.width - 1, kernel.y, kernel.y + kernel.height - 1)


@functools.lru_cache(maxsize=256)
def _bands(area: Area, axis: Axis, bounds: Bounds) -> tuple[Area, ...]:
    if axis == "x":
        return tuple(band.flipped for band in _bands(area.flipped, "y", bounds))
    return tuple(
        area._replace(y0=area.y0 + a, y1=min(area.y0 + b - 1, area.y1)) for a, b in pairwise(bounds)
    )


def _senders(demand: Demand, plan: Plan, everyone: bool) -> tuple[Area, ...]:
    area, axes = area_of(demand.source), axes_of(demand.sent.layout)
    if not everyone:
        area = Area(
            area.x0,
            area.x1 if "x" in axes else area.x0,
            area.y0,
            area.y1 if "y" in axes else area.y0,
        )
    return _bands(area, plan.source_axis, plan.source_bounds)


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
            sinks = _bands(area_of(demand.sink), "x", plan.sink_bounds)
            yield _option(plan, _both_edges(lanes, target), sinks, layout=layout)


def _wide_in(demand: Demand, sink: Sink, target: Target) -> Iterator[Option]:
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
    sinks = _bands(area_of(demand.sink), "x", bounds)
    yield _option(plan, _both_edges(plan.lanes, target), sinks, layout=layout)


def _wide_out(demand: Demand, source: Source, sink: Sink, target: Target) -> Iterator[Option]:
    """On the bus that all large gradients share."""
    if source.width > 1:
        bounds = bands(source.width, target)
        words = line_words(source, "x", sink.packing) * target.io_cycles_per_word
        plan = Plan(longest_lane(words, bounds), "x", bounds, "y", tuple(range(len(bounds))))
        yield _option(plan, _senders(demand, plan, True), _both_edges(plan.lanes, target), True)


def _lane_counts(most: int) -> list[int]:
    return [lanes for lanes in _HOST_LANES if lanes < most] + [most]


def _from_host(demand: Demand, sink: Sink, target: Target, plain: bool) -> Iterator[Option]:
    shape, pace, area = demand.sent.shape, target.io_cycles_per_word, area_of(demand.sink)
    whole = Source(shape, (None,) * len(shape), 1, 1)
    plan = single_lane(whole, sink, pace)[0]
    for channel in _channels(demand.sink, 1, target):
        yield _option(plan, channel, (area,))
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
            split = Split("y", lanes := -(-shape[dim] // split.step), split.step)
            if not sink.views and (tiles := sink.layout[dim]) and not (tiles.halo or tiles.offset):
                # Lanes of whole tiles need no second leg, which a sparse stream cannot have.
                step = -(-split.step // tiles.step) * tiles.step
                split = Split("y", lanes := -(-shape[dim] // step), step)
            layout = tuple(split if d == dim else None for d in range(len(shape)))
            for plan in lane_plans(Source(shape, layout, 1, lanes), sink, pace):
                if plan.lanes == lanes and not (plan.shares and demand.recv.sparse):
                    sinks = _bands(area, plan.sink_axis, plan.sink_bounds)
                    for channels in _channels(demand.sink, lanes, target):
                        yield _option(plan, channels, sinks, layout=layout)


def _to_host(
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
            yield _option(plan, _senders(demand, plan, plain), _both_edges(lanes, target))
    for plan in plans:
        for channels in _channels(demand.source, plan.lanes, target):
            yield _option(plan, _senders(demand, plan, plain), channels, plain)


def _tensors(demand: Demand, target: Target) -> tuple[Source, Sink]:
    sent, received = demand.sent, demand.received
    source = Source(sent.shape, sent.layout, demand.source.width, demand.source.height)
    return source, Sink(
        received.shape,
        received.layout,
        demand.sink.grid,
        demand.recv.views,
        target,
        per_word(sent.dtype),
    )


def _on_lines(demand: Demand, source: Source, sink: Sink, axis: Axis, pace: int) -> Option:
    plan = line_plan(source, sink, axis, pace)
    lines = _bands(area_of(demand.sink), axis, plan.sink_bounds)
    ends = Ends(lines, axis, lines, axis)
    return Option(plan, ends, plan.cycles + sink.grid.length(across(axis)), True, (), True)


def _crosswise(demand: Demand, source: Source, sink: Sink, axis: Axis, pace: int) -> Option:
    """From each column to a row, or from each row to a column, with a second leg."""
    lanes, other = min(sink.grid), across(axis)
    sources, sinks = (
        tuple(sink.grid.length(x) * lane // lanes for lane in range(lanes + 1))
        for x in (axis, other)
    )
    plan = with_spread(source, sink, Plan(0, axis, sources, other, sinks), pace)
    bands = _bands(area_of(demand.sink), other, sinks)
    return _option(plan, _senders(demand, plan, True), bands, True)._replace(wide=True)


def options_for(demand: Demand, target: Target, plain: bool) -> list[Option]:
    """A `plain` option is one lane with every sender on it: it can carry any tensor."""
    source, sink = _tensors(demand, target)
    if demand.streams and demand.with_host and not (plain or target.unusable):
        wide = (
            _wide_in(demand, sink, target)
            if demand.source.on_host
            else _wide_out(demand, source, sink, target)
        )
        found = [option._replace(wide=True) for option in wide]
        if found or demand.recv.code or demand.recv.sparse:
            return [*found, *options_for(demand, target, True)]
    if demand.source.on_host:
        return list(_from_host(demand, sink, target, plain))
    if demand.sink.on_host:
        return list(_to_host(demand, source, sink, target, plain))
    area, pace = area_of(demand.sink), costs.corner_pace(target)
    own = demand.source is demand.sink and min(sink.grid) > 1 and not plain
    along_lines = 1 if costs.wants_margins(target) else pace
    found = [_on_lines(demand, source, sink, axis, along_lines) for axis in AXES * own]
    found += [_crosswise(demand, source, sink, axis, pace) for axis in AXES * own * demand.in_turn]
    return found + [
        _option(
            plan,
            _senders(demand, plan, plain),
            _bands(area, plan.sink_axis, plan.sink_bounds),
            plain,
        )
        for plan in (
            *single_lane(source, sink, pace),
            *(() if plain else lane_plans(source, sink, pace)),
        )
    ]


def borrowed(demand: Demand, lender: Option, target: Target) -> Option | None:
    """The transfer on a bus of several lanes that was laid for another between the same kernels."""
    if lender.plan.lanes > 1 and not demand.with_host:
        for everyone in (False, True):
            if _senders(demand, lender.plan, everyone) == lender.ends.sources:
                plan = with_spread(
                    *_tensors(demand, target), Plan(0, *lender.plan[1:5]), costs.corner_pace(target)
                )
                return _option(plan, lender.ends.sources, lender.ends.sinks, everyone)
    return None
