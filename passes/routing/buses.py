"""The buses that could carry a transfer."""

from passes.routing.demands import Demand, Option, area_of, bands_of, option_for, sending_bands
from passes.routing.geometry import Ends
from passes.routing.host_buses import from_host, to_host, wide_in, wide_out
from passes.routing.plans import (
    Plan,
    Sink,
    lane_plans,
    line_plan,
    single_lane,
    with_second_leg,
)
from wafer_model import costs
from wafer_model.program.index_maps import Source
from wafer_model.program.layout import AXES, Axis, across
from wafer_model.program.wire import per_word
from wafer_model.target import Target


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
    lines = bands_of(area_of(demand.sink), axis, plan.sink_bounds)
    ends = Ends(lines, axis, lines, axis)
    return Option(plan, ends, plan.cycles + sink.grid.length(across(axis)), True, (), True)


def _crosswise(demand: Demand, source: Source, sink: Sink, axis: Axis, pace: int) -> Option:
    """From each column to a row, or from each row to a column, with a second leg."""
    lanes, other = min(sink.grid), across(axis)
    sources, sinks = (
        tuple(sink.grid.length(x) * lane // lanes for lane in range(lanes + 1))
        for x in (axis, other)
    )
    plan = with_second_leg(source, sink, Plan(0, axis, sources, other, sinks), pace)
    bands = bands_of(area_of(demand.sink), other, sinks)
    return option_for(plan, sending_bands(demand, plan, True), bands, True)._replace(wide=True)


def options_for(demand: Demand, target: Target, plain: bool) -> list[Option]:
    """A `plain` option is one lane with every sender on it: it can carry any tensor."""
    source, sink = _tensors(demand, target)
    if demand.streams and demand.with_host and not (plain or target.unusable):
        wide = (
            wide_in(demand, sink, target)
            if demand.source.on_host
            else wide_out(demand, source, sink, target)
        )
        found = [option._replace(wide=True) for option in wide]
        if found or demand.recv.code or demand.recv.sparse:
            return [*found, *options_for(demand, target, True)]
    if demand.source.on_host:
        return list(from_host(demand, sink, target, plain))
    if demand.sink.on_host:
        return list(to_host(demand, source, sink, target, plain))
    area, pace = area_of(demand.sink), costs.corner_pace(target)
    own = demand.source is demand.sink and min(sink.grid) > 1 and not plain
    along_lines = 1 if costs.wants_margins(target) else pace
    found = [_on_lines(demand, source, sink, axis, along_lines) for axis in AXES * own]
    found += [_crosswise(demand, source, sink, axis, pace) for axis in AXES * own * demand.in_turn]
    return found + [
        option_for(
            plan,
            sending_bands(demand, plan, plain),
            bands_of(area, plan.sink_axis, plan.sink_bounds),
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
            if sending_bands(demand, lender.plan, everyone) == lender.ends.sources:
                plan = with_second_leg(
                    *_tensors(demand, target), Plan(0, *lender.plan[1:5]), costs.corner_pace(target)
                )
                return option_for(plan, lender.ends.sources, lender.ends.sinks, everyone)
    return None
