"""The ways to cut a transfer into lanes, with the time and memory that each takes."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wafer_model import costs, isa
from wafer_model.isa.operation import ceil_div
from wafer_model.program.index_maps import Source, count_labels, through_views
from wafer_model.program.layout import (
    AXES,
    Axis,
    Grid,
    Layout,
    across,
    axes_of,
    line_regions,
    owner_positions,
)
from wafer_model.target import Target

Bounds = tuple[int, ...]
# Below this many words, more lanes cannot repay their routes.
_FEWEST_WORDS_FOR_LANES = 32


class Sink(NamedTuple):
    shape: isa.Shape
    layout: Layout
    grid: Grid
    views: tuple[isa.Operation, ...]
    target: Target
    # The elements in a word.
    packing: int


class Plan(NamedTuple):
    """Lane i runs from the senders' lines source_bounds[i:i + 2] along `source_axis`, to the
    receivers' lines likewise. With `shares` words kept on a PE, a second leg follows, which takes
    `second_leg_cycles` of the `cycles`."""

    cycles: int
    source_axis: Axis
    source_bounds: Bounds
    sink_axis: Axis
    sink_bounds: Bounds
    shares: int = 0
    second_leg_cycles: int = 0

    @property
    def lanes(self) -> int:
        return len(self.source_bounds) - 1


@functools.lru_cache(maxsize=1024)
def line_words(source: Source, axis: Axis, packing: int) -> np.ndarray:
    """The words, end markers included, from the senders at each position on `axis`."""
    words = ceil_div(source.words(), packing)
    return (words + (words > 0)).sum(int(axis == "y"))


def even_bounds(words: np.ndarray, lanes: int) -> Bounds:
    """Bands with equally many lines that hold words."""
    holding = np.flatnonzero(words)
    return (0, *(int(holding[len(holding) * i // lanes]) for i in range(1, lanes)), len(words))


def longest_lane(words: np.ndarray, bounds: Bounds) -> int:
    return int(np.add.reduceat(words, bounds[:-1]).max())


def single_lane(source: Source, sink: Sink, pace: int = 1) -> list[Plan]:
    """With one bend, from rows and from columns, and then with two."""
    cycles = int(line_words(source, "y", sink.packing).sum()) * pace
    axes: tuple[tuple[Axis, Axis], ...] = (("y", "x"), ("x", "y"), ("y", "y"), ("x", "x"))
    return [
        Plan(cycles, a, (0, source.grid.length(a)), b, (0, sink.grid.length(b))) for a, b in axes
    ]


def _aligned_bounds(counts: np.ndarray) -> tuple[Bounds, Bounds]:
    """The finest bands such that each band of receivers needs one band of senders."""
    needs, lines = counts > 0, counts.shape[1]
    first = np.where(needs.any(1), needs.argmax(1), lines)
    last = np.where(needs.any(1), lines - 1 - needs[:, ::-1].argmax(1), -1)
    reached, upcoming = np.maximum.accumulate(last), np.minimum.accumulate(first[::-1])[::-1]
    sources, sinks = [0], [0]
    for line in range(1, len(counts)):
        if sources[-1] <= reached[line - 1] < upcoming[line] < lines:
            sources.append(int(reached[line - 1]) + 1)
            sinks.append(line)
    return (*sources, lines), (*sinks, len(counts))


@functools.lru_cache(maxsize=128)
def _needs(source: Source, axis: Axis, sink: Sink) -> dict[Axis, np.ndarray]:
    """[lines][i, j]: the words that line i of the receivers needs from line j of the senders."""
    labels = through_views(
        owner_positions(source.shape, source.layout, axis), source.shape, sink.views
    )
    return {
        lines: count_labels(
            labels,
            line_regions(sink.shape, sink.layout, sink.grid, lines),
            source.grid.length(axis),
        ).astype(np.int32)
        for lines in AXES
    }


@functools.lru_cache(maxsize=4096)
def with_second_leg(source: Source, sink: Sink, bands: Plan, pace: int = 1) -> Plan:
    """A plan on the same bands as another. The second leg lets any bands carry any tensor."""
    counts = _needs(source, bands.source_axis, sink)[across(bands.sink_axis)]
    if bands.lanes < counts.shape[1]:
        counts = np.add.reduceat(counts, bands.source_bounds[:-1], 1)
    share = int(ceil_div(counts.max(0), np.diff(bands.sink_bounds)).max())
    leg = int(
        costs.line_gather_cycles(
            sink.target, bands.sink_bounds[-1], ceil_div(int(counts.sum(1).max()), sink.packing)
        )
    )
    cycles = longest_lane(
        line_words(source, bands.source_axis, sink.packing) * pace, bands.source_bounds
    )
    return bands._replace(cycles=cycles + leg, shares=max(share, 1), second_leg_cycles=leg)


@functools.lru_cache(maxsize=1024)
def line_plan(source: Source, sink: Sink, axis: Axis, pace: int) -> Plan:
    """Each line of a kernel is a lane to itself."""
    words, counts = line_words(source, axis, sink.packing) * pace, _needs(source, axis, sink)[axis]
    bounds = tuple(range(len(words) + 1))
    plan = Plan(int(words.max()), axis, bounds, axis, bounds)
    return plan if counts.sum() == counts.trace() else with_second_leg(source, sink, plan, pace)


def _lane_plans(source: Source, axis: Axis, sink: Sink, pace: int) -> Iterator[Plan]:
    words = line_words(source, axis, sink.packing) * pace
    for lines, counts in _needs(source, axis, sink).items():
        sources, sinks = _aligned_bounds(counts)
        if len(sources) > 2:
            yield Plan(longest_lane(words, sources), axis, sources, lines, sinks)
        length = sink.grid.length(across(lines))
        if (lanes := min(length, int(np.count_nonzero(words)))) > 1:
            sinks = tuple(length * lane // lanes for lane in range(lanes + 1))
            bands = Plan(0, axis, even_bounds(words, lanes), across(lines), sinks)
            yield with_second_leg(source, sink, bands, pace)


@functools.lru_cache(maxsize=1024)
def lane_plans(source: Source, sink: Sink, pace: int = 1) -> tuple[Plan, ...]:
    """Every plan with more than one lane. A word leaves a sender every `pace` cycles."""
    if np.prod(source.shape) * pace < _FEWEST_WORDS_FOR_LANES:
        return ()
    axes = sorted(axes_of(source.layout))
    return tuple(plan for axis in axes for plan in _lane_plans(source, axis, sink, pace))
