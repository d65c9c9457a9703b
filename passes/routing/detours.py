"""Leads lanes around unusable PEs, by a search on the two colors of their bus.

A lane may change color at any router where both are free, and so pass over its neighbours.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from passes.routing.footprint import window
from passes.routing.geometry import Area, Ends, Lane, gathered, scattered
from wafer_model.loader.network import OPPOSITE, STEPS, Route
from wafer_model.target import Target

# Overrating the distance left keeps the search narrow, for a path at most a quarter too long.
_HOP, _HOP_LEFT, _SWAP = 4, 5, 1
# A bus of several lanes has narrower ones to fall back on, so its search may give up.
_MOST_VISITS = 150_000

# A router, by its x and y, and the color on which a wavelet reaches it.
_Node = tuple[int, int, int]
_UNSEEN = (2**62, None)
_PORTS = {step: port for port, step in STEPS.items()}


def _rim(band: Area) -> Iterator[tuple[int, int]]:
    for y in range(band.y0, band.y1 + 1):
        whole = y in (band.y0, band.y1)
        for x in range(band.x0, band.x1 + 1) if whole else sorted({band.x0, band.x1}):
            yield x, y


class Detours:
    """`closed` marks the unusable PEs and the border. `visits` counts the work done."""

    def __init__(self, ends: Ends, closed: np.ndarray, target: Target) -> None:
        self.ends, self.target, self.closed, self.visits = ends, target, closed, 0
        self._taken = np.array([closed, closed])

    def around(self, direct: Sequence[Lane] | None) -> list[Lane] | None:
        """Keeps those of the direct lanes that are clear, and searches for the others."""
        bands = list(zip(self.ends.sources, self.ends.sinks))
        lanes = [lane if self._is_clear(lane) else [] for lane in direct or [[]] * len(bands)]
        for lane, (source, sink) in zip(lanes, bands):
            self._taken[0][window(source)] = self._taken[1][window(sink)] = True
            self._take(lane)
        for number, (source, sink) in enumerate(bands):
            if not lanes[number]:
                if (path := self._search(source, sink)) is None:
                    return None
                lanes[number] = _lane_along(path, source, sink)
                self._take(lanes[number])
        return lanes

    def _is_clear(self, lane: Lane) -> bool:
        return not any(
            self.closed[r.y + 1 : r.y + 1 + r.height, r.x + 1 : r.x + 1 + r.width].any()
            for r in lane
            if 0 <= r.x < self.target.width
        )

    def _take(self, lane: Lane) -> None:
        for x, y, width, height, color, _, _, swap, _ in lane:
            halves = slice(None) if swap else color
            self._taken[halves, y + 1 : y + 1 + height, x + 1 : x + 1 + width] = True

    def _search(self, source: Area, sink: Area) -> list[_Node] | None:
        """From the senders' rim on color 0 to the receivers' on color 1."""
        taken, (x0, x1, y0, y1) = self._taken.data, sink
        width, height = self.target.width, self.target.height

        def left(x: int, y: int) -> int:
            return _HOP_LEFT * (max(x0 - x, x - x1, 0) + max(y0 - y, y - y1, 0))

        best: dict[_Node, tuple[int, _Node | None]] = {(*at, 0): (0, None) for at in _rim(source)}
        queue = sorted((left(node[0], node[1]), 0, node) for node in best)
        done: set[_Node] = set()
        while queue and (self.visits < _MOST_VISITS or len(self.ends.sources) == 1):
            _, cost, node = heapq.heappop(queue)
            if node in done:
                continue
            done.add(node)
            self.visits += 1
            x, y, color = node
            if color and not left(x, y):
                path = [node]
                while before := best[path[-1]][1]:
                    path.append(before)
                return path[::-1]
            for onward in (color,) if taken[1 - color, y + 1, x + 1] else (0, 1):
                price = cost + _HOP + _SWAP * (onward != color)
                for right, down in _PORTS:
                    ahead = (x + right, y + down, onward)
                    if not (-1 <= ahead[0] <= width and 0 <= ahead[1] < height) or ahead in done:
                        continue
                    distance = left(ahead[0], ahead[1])
                    free = not taken[onward, ahead[1] + 1, ahead[0] + 1]
                    if (free or (onward and not distance)) and price < best.get(ahead, _UNSEEN)[0]:
                        best[ahead] = (price, node)
                        heapq.heappush(queue, (price + distance, price, ahead))
        return None


def _lane_along(path: list[_Node], source: Area, sink: Area) -> Lane:
    gather, rx = gathered(source, *path[0][:2])
    scatter, last_tx = scattered(sink, *path[-1][:2])
    rows: list[Route] = []
    for (x, y, color), (next_x, next_y, next_color) in pairwise(path):
        tx = _PORTS[next_x - x, next_y - y]
        row = Route(x, y, 1, 1, color, rx, tx, color ^ next_color)
        if rows and rows[-1][4:] == row[4:]:
            run = rows.pop()
            row = row._replace(
                x=min(x, run.x),
                y=min(y, run.y),
                width=run.width + abs(next_x - x),
                height=run.height + abs(next_y - y),
            )
        rows.append(row)
        rx = OPPOSITE[tx]
    return [*gather, *rows, Route(*path[-1][:2], 1, 1, 1, rx, last_tx), *scatter]
