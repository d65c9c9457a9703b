"""The router settings of lanes and collectives, on colors 0 and 1 until they are given a pair.

A lane gathers from a band of senders on color 0, changes color at a corner, and fans out over a
band of receivers on color 1. The change is what lets the lanes of one bus cross one another.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from wafer_model.loader.network import EAST, NORTH, RAMP, SOUTH, WEST, Route
from wafer_model.program.collectives import Pattern
from wafer_model.program.layout import Axis
from wafer_model.target import Target


class Area(NamedTuple):
    """PEs from (x0, y0) to (x1, y1), both included. The host's lie just off the fabric."""

    x0: int
    x1: int
    y0: int
    y1: int

    @property
    def flipped(self) -> "Area":
        return Area(self.y0, self.y1, self.x0, self.x1)

    def gap(self, other: "Area") -> int:
        """The Manhattan distance between the nearest PEs of two areas."""
        across = max(self.x0 - other.x1, other.x0 - self.x1, 0)
        return across + max(self.y0 - other.y1, other.y0 - self.y1, 0)


class Ends(NamedTuple):
    """Lane i joins sources[i] to sinks[i]; each side's bands follow one another along its axis."""

    sources: tuple[Area, ...]
    source_axis: Axis
    sinks: tuple[Area, ...]
    sink_axis: Axis


class Path(NamedTuple):
    """One of the ways to draw a bus. The default is the most direct.

    A trunk runs along the near or the far edge of its band. Parallel bands are joined by a jog,
    `clearance` PEs away from the receivers, on the side that faces the senders or `behind`.
    """

    far_source: bool = False
    far_sink: bool = False
    behind: bool = False
    clearance: int = 0


Lane = list[Route]

_FLIPPED_PORTS = {NORTH: WEST, WEST: NORTH, SOUTH: EAST, EAST: SOUTH, RAMP: RAMP}
_FLIPPED_MASKS = [
    sum(new for old, new in _FLIPPED_PORTS.items() if mask & old) for mask in range(32)
]


def _flip(rows: Sequence[Route]) -> list[Route]:
    """Mirrors in the diagonal, so that one drawing serves rows and columns."""
    masks = _FLIPPED_MASKS
    return [
        Route(r.y, r.x, r.height, r.width, r.color, masks[r.rx], masks[r.tx], r.swap) for r in rows
    ]


def _comb(band: Area, trunk: int, pivot: int) -> tuple[list[Route], int]:
    """Gathers a band into its first or last row, `trunk`, and along that row to column `pivot`.

    Returns the settings of all routers but the pivot, and the ports on which the pivot receives.
    """
    rows, inputs = [], 0
    width, teeth = band.x1 - band.x0 + 1, band.y1 - band.y0
    outward, inward, tip = (SOUTH, NORTH, band.y1) if trunk == band.y0 else (NORTH, SOUTH, band.y0)
    if teeth:
        rows.append(Route(band.x0, tip, width, 1, 0, RAMP, inward))
    if teeth > 1:
        rows.append(Route(band.x0, band.y0 + 1, width, teeth - 1, 0, RAMP | outward, inward))
    low, high = min(band.x0, pivot), max(band.x1, pivot)
    for x, stop in pairwise(
        sorted({low, low + 1, band.x0, band.x1 + 1, pivot, pivot + 1, high, high + 1})
    ):
        rx = (RAMP | (outward if teeth else 0)) if band.x0 <= x <= band.x1 else 0
        rx |= (WEST if low < x <= pivot else 0) | (EAST if pivot <= x < high else 0)
        if x == pivot:
            inputs = rx
        else:
            rows.append(Route(x, trunk, stop - x, 1, 0, rx, EAST if x < pivot else WEST))
    return rows, inputs


def _reversed(rows: Sequence[Route]) -> list[Route]:
    """The tree that fans out along a gathering tree's links, on the second color."""
    return [Route(r.x, r.y, r.width, r.height, 1, r.tx, r.rx) for r in rows]


def gathered(band: Area, x: int, y: int) -> tuple[list[Route], int]:
    """As `_comb`, to any PE on the band's rim."""
    if y in (band.y0, band.y1):
        return _comb(band, y, x)
    rows, inputs = _comb(band.flipped, x, y)
    return _flip(rows), _FLIPPED_MASKS[inputs]


def scattered(band: Area, x: int, y: int) -> tuple[list[Route], int]:
    """The fan-out from a PE on the band's rim, and the ports on which that PE sends."""
    rows, outputs = gathered(band, x, y)
    return _reversed(rows), outputs


def _edge(low: int, high: int, other_low: int, other_high: int, far: bool) -> int:
    return high if (other_low + other_high > low + high) != far else low


def _crossing(sources: Sequence[Area], sinks: Sequence[Area], path: Path) -> list[Lane]:
    """From bands of rows to bands of columns: one bend."""
    lanes = []
    for source, sink in zip(sources, sinks):
        y = _edge(source.y0, source.y1, sink.y0, sink.y1, path.far_source)
        x = _edge(sink.x0, sink.x1, source.x0, source.x1, path.far_sink)
        gather, rx = _comb(source, y, x)
        scatter, tx = _comb(sink.flipped, x, y)
        corner = Route(x, y, 1, 1, 0, rx, _FLIPPED_MASKS[tx], 1)
        lanes.append([*gather, corner, *_reversed(_flip(scatter))])
    return lanes


def _parallel(
    sources: Sequence[Area], sinks: Sequence[Area], path: Path, limit: int
) -> list[Lane] | None:
    """From bands of rows to bands of rows: lanes step over in columns beside the receivers."""
    starts = [_edge(a.y0, a.y1, b.y0, b.y1, path.far_source) for a, b in zip(sources, sinks)]
    ends = [_edge(b.y0, b.y1, y, y, path.far_sink) for b, y in zip(sinks, starts)]
    # A lane that passes its neighbour's last row must step over one column further out.
    ranks = [0] * len(starts)
    for lane in range(1, len(ranks)):
        if starts[lane] <= ends[lane - 1]:
            ranks[lane] = ranks[lane - 1] + 1
    for lane in reversed(range(len(ranks) - 1)):
        if starts[lane] >= ends[lane + 1]:
            ranks[lane] = ranks[lane + 1] + 1
    sink, source = sinks[0], sources[0]
    if (source.x0 + source.x1 > sink.x0 + sink.x1) != path.behind:
        columns = [sink.x1 + 1 + path.clearance + rank for rank in ranks]
    else:
        columns = [sink.x0 - 1 - path.clearance - rank for rank in ranks]
    if min(columns) < 0 or max(columns) >= limit:
        return None
    lanes = []
    for source, sink, start, end, x in zip(sources, sinks, starts, ends, columns):
        gather, rx = _comb(source, start, x)
        scatter, tx = _comb(sink, end, x)
        if start != end:
            back, onward = (NORTH, SOUTH) if end > start else (SOUTH, NORTH)
            scatter.append(Route(x, end, 1, 1, 0, tx, back))
            if abs(end - start) > 1:
                scatter.append(
                    Route(x, min(start, end) + 1, 1, abs(end - start) - 1, 0, onward, back)
                )
            tx = onward
        lanes.append([*gather, Route(x, start, 1, 1, 0, rx, tx, 1), *_reversed(scatter)])
    return lanes


def _as_rows(ends: Ends) -> tuple[Sequence[Area], Sequence[Area]]:
    if ends.source_axis == "y":
        return ends.sources, ends.sinks
    return [area.flipped for area in ends.sources], [area.flipped for area in ends.sinks]


def paths(ends: Ends) -> list[Path]:
    """The different drawings of a bus, the most direct first."""
    sources, sinks = _as_rows(ends)
    source, sink, parallel = sources[0], sinks[0], ends.source_axis == ends.sink_axis
    thick_source = source.y1 > source.y0
    thick_sink = sink.y1 > sink.y0 if parallel else sink.x1 > sink.x0
    found = [Path(a, b) for a in {False, thick_source} for b in {False, thick_sink}]
    if parallel:
        between = max(source.x0 - sink.x1, sink.x0 - source.x1, 0)
        wide = max(source.x1, sink.x1) - min(source.x0, sink.x0) + 1
        clearances = (between // 2, max(between - len(sources), 0), wide // 2, wide)
        found += [Path(clearance=clearance) for clearance in clearances]
        found += [Path(behind=True), Path(behind=True, clearance=wide // 2)]
    return list(dict.fromkeys(found))


def draw_lanes(ends: Ends, path: Path, target: Target) -> list[Lane] | None:
    """None if a jog would leave the fabric. A host's end is drawn too, as a router just off it."""
    flip = ends.source_axis == "x"
    if ends.source_axis == ends.sink_axis:
        lanes = _parallel(*_as_rows(ends), path, target.height if flip else target.width)
    else:
        lanes = _crossing(*_as_rows(ends), path)
    return [_flip(lane) for lane in lanes] if lanes and flip else lanes


def _stretch(kind: str, x: int, y: int, length: int, height: int) -> list[Route]:
    last = x + length - 1
    inward = [Route(last, y, 1, height, 0, RAMP, WEST)]
    if length > 2:
        inward.append(
            Route(x + 1, y, length - 2, height, 0, EAST | RAMP * (kind != "return"), WEST)
        )
    if kind == "merge":
        return [*inward, Route(x, y, 1, height, 0, RAMP | EAST, RAMP | EAST, 1), *_reversed(inward)]
    return [Route(x, y, 1, height, 1, RAMP, EAST | RAMP * (kind != "return")), *_reversed(inward)]


def _along_rows(pattern: Pattern, area: Area) -> list[Route]:
    (kind, span), y, height = pattern, area.y0, area.y1 - area.y0 + 1
    if kind != "chain":
        starts = range(area.x0, area.x1, span)
        return [row for x in starts for row in _stretch(kind, x, y, span, height)]
    rows = []
    for number, x in enumerate(range(area.x0 + span, area.x1 + 1, span), 1):
        rows += [Route(x, y, 1, height, number % 2, RAMP, WEST)]
        rows += [Route(x - span + 1, y, span - 1, height, number % 2, EAST, WEST)] * (span > 1)
        rows += [Route(x - span, y, 1, height, number % 2, EAST, RAMP)]
    return rows


def _merge_in_margin(area: Area) -> list[Route]:
    """Each row's words turn round one PE to its west."""
    height = area.y1 - area.y0 + 1
    inward = [
        Route(area.x1, area.y0, 1, height, 0, RAMP, WEST),
        Route(area.x0, area.y0, area.x1 - area.x0, height, 0, EAST | RAMP, WEST),
    ]
    return [*inward, Route(area.x0 - 1, area.y0, 1, height, 0, EAST, EAST, 1), *_reversed(inward)]


def pattern_routes(pattern: Pattern, area: Area, axis: Axis, margin: bool = False) -> list[Route]:
    """On every line of an area. A multicast and a return use only color 1. With `margin`, the PEs
    just before the lines are free."""
    if axis == "y":
        return _flip(pattern_routes(pattern, area.flipped, "x", margin))
    whole = area.x1 > area.x0 and pattern == Pattern("merge", area.x1 - area.x0 + 1)
    return _merge_in_margin(area) if margin and whole else _along_rows(pattern, area)
