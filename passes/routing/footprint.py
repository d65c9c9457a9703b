"""The routers and links that a bus or collective takes, as indices into arrays over the fabric.

Those arrays have a border of one PE, in which the host's channels lie.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passes.routing.geometry import Area, Ends, Lane
from wafer_model.loader.network import EAST, NORTH, SOUTH, STEPS, WEST, Route
from wafer_model.ranges import joined_ranges
from wafer_model.target import Target

# A block of routers is read this many times faster than as many scattered ones.
_BLOCK_SPEED = 16


def bordered_shape(target: Target) -> tuple[int, int]:
    return target.height + 2, target.width + 2


def window(area: Area) -> tuple[slice, slice]:
    return slice(area.y0 + 1, area.y1 + 2), slice(area.x0 + 1, area.x1 + 2)


def hull(bands: Sequence[Area]) -> Area:
    return Area(bands[0].x0, bands[-1].x1, bands[0].y0, bands[-1].y1)


def cells_of(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of every router of these routes, in order."""
    x, y, width, height = rows[:, :4].T
    lines, lengths = joined_ranges(y + 1, height), np.repeat(width, height)
    columns = joined_ranges(np.repeat(x + 1, height), lengths)
    return np.repeat(lines, lengths), columns


def _inside(rows: np.ndarray, *limits: np.ndarray | int) -> np.ndarray:
    (x, y, width, height), (x0, x1, y0, y1) = rows[:, :4].T, limits
    return (x0 <= x) & (x + width - 1 <= x1) & (y0 <= y) & (y + height - 1 <= y1)


class Part(NamedTuple):
    """Routers on the first or second color of a pair. `passing` ones neither send nor receive."""

    half: int
    where: tuple[slice, slice] | tuple[np.ndarray, np.ndarray]
    passing: bool


class Footprint:
    """A collective has no `ends`. `work` is what it takes to read an array at all the `parts`."""

    def __init__(self, lanes: Sequence[Lane], ends: Ends | None, target: Target) -> None:
        self.target, self.ends = target, ends
        self.rows = np.array([row for lane in lanes for row in lane], np.int32)
        self._lane = np.repeat(np.arange(len(lanes)), [len(lane) for lane in lanes])
        self._areas = self.rows[:, 2] * self.rows[:, 3]
        self.size = int(self._areas.sum())
        self.parts: list[Part] = []
        self.work = self.size // _BLOCK_SPEED
        for half in (0, 1):
            # A corner takes both colors, for its output ports are on the second.
            rows = self.rows[(self.rows[:, 4] == half) | (self.rows[:, 7] > 0)]
            if ends:
                self._add_bus(half, rows, hull(ends.sinks if half else ends.sources))
            elif len(rows):
                # A collective fills a rectangle on each of its colors.
                (x0, y0), (x1, y1) = rows[:, :2].min(0), (rows[:, :2] + rows[:, 2:4] - 1).max(0)
                self.parts.append(Part(half, window(Area(x0, x1, y0, y1)), False))

    def _add_bus(self, half: int, rows: np.ndarray, end: Area) -> None:
        if self._on_fabric(end):
            self.parts.append(Part(half, window(end), False))
            rows = rows[~_inside(rows, *end)]
        if len(rows):
            self.parts.append(Part(half, cells := cells_of(rows), True))
            self.work += len(cells[0])

    def touches(self, marked: np.ndarray) -> bool:
        return any(marked[part.where].any() for part in self.parts)

    @functools.cached_property
    def merges(self) -> bool:
        """Whether routers switch on its first color."""
        return bool((np.bitwise_count(self.rows[:, 5]) > 1).any())

    @functools.cached_property
    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The routers at which its lanes change color."""
        return cells_of(self.rows[self.rows[:, 7] > 0])

    @functools.cached_property
    def excess(self) -> float:
        """The links by which a lane, on average, is longer than the Manhattan bound."""
        if self.ends is None:
            return 0
        least = sum(
            a.gap(b) - 1 + sum((c.x1 - c.x0 + 1) * (c.y1 - c.y0 + 1) for c in (a, b))
            for a, b in zip(self.ends.sources, self.ends.sinks)
        )
        return (self.size - least) / len(self.ends.sources)

    @functools.cached_property
    def links(self) -> tuple[np.ndarray, np.ndarray]:
        """Its directed links, and the share of a transfer's time for which each is busy."""
        y, x = cells_of(self.rows)
        cells, tx = y * (self.target.width + 2) + x, np.repeat(self.rows[:, 6], self._areas)
        shares = np.repeat(self._shares().astype(np.float32), self._areas)
        sending = [np.flatnonzero(tx & port) for port in STEPS]
        plane = int(np.prod(bordered_shape(self.target)))
        links = np.concatenate([cells[at] + side * plane for side, at in enumerate(sending)])
        shares = shares[np.concatenate(sending)]
        if self.ends and not all(map(self._on_fabric, (self.ends.sources[0], self.ends.sinks[0]))):
            side, x = links // plane, links % (self.target.width + 2) - 1
            ahead = x + np.array([right for right, _ in STEPS.values()])[side]
            channel = (np.minimum(x, ahead) < 0) | (np.maximum(x, ahead) >= self.target.width)
            shares[~channel] /= self.target.io_cycles_per_word
        return links.astype(np.int32), shares

    def _on_fabric(self, band: Area) -> bool:
        return 0 <= band.x0 < self.target.width

    def _shares(self) -> np.ndarray:
        """A tooth of a gathering comb carries only the words of its own line."""
        if self.ends is None:
            return np.ones(len(self.rows))
        color, _, tx, swap = self.rows[:, 4:8].T
        x0, x1, y0, y1 = np.array(self.ends.sources)[self._lane].T
        inside = _inside(self.rows, x0, x1, y0, y1)
        by_rows = self.ends.source_axis == "y"
        tooth = (
            inside & (color + swap == 0) & (tx & (NORTH | SOUTH if by_rows else EAST | WEST) > 0)
        )
        return np.where(tooth, 1 / (x1 - x0 + 1 if by_rows else y1 - y0 + 1), 1)

    def routes(self, color: int) -> list[Route]:
        """Its rows of the router tables, on `color` and color ^ 1."""
        rows = self.rows[(self.rows[:, 0] >= 0) & (self.rows[:, 0] < self.target.width)]
        rows[:, 4] ^= color
        rows[:, 8] = rows[:, 7] * (not self.target.color_swap)
        return [Route(*row) for row in rows.tolist()]
