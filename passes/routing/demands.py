"""A transfer to route, and the form of a bus that could carry it."""

import functools
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from passes.routing.geometry import Area, Ends
from passes.routing.plans import (
    Bounds,
    Plan,
)
from wafer_model.program.instructions import Recv
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import Axis, Layout, axes_of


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


def partner_counts(demands: Iterable[Demand]) -> Counter[str]:
    """For each kernel: how many it sends to, plus how many it hears."""
    return Counter(name for pair in {demand.pair for demand in demands} for name in pair)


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


def option_for(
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
def bands_of(area: Area, axis: Axis, bounds: Bounds) -> tuple[Area, ...]:
    if axis == "x":
        return tuple(band.flipped for band in bands_of(area.flipped, "y", bounds))
    return tuple(
        area._replace(y0=area.y0 + a, y1=min(area.y0 + b - 1, area.y1)) for a, b in pairwise(bounds)
    )


def sending_bands(demand: Demand, plan: Plan, everyone: bool) -> tuple[Area, ...]:
    area, axes = area_of(demand.source), axes_of(demand.sent.layout)
    if not everyone:
        area = Area(
            area.x0,
            area.x1 if "x" in axes else area.x0,
            area.y0,
            area.y1 if "y" in axes else area.y0,
        )
    return bands_of(area, plan.source_axis, plan.source_bounds)
