"""Hands out the colors of each router."""

from collections.abc import Sequence

import numpy as np

from wafer_model.network import Route
from wafer_model.target import Target


class Colors:
    def __init__(self, target: Target) -> None:
        self._count = target.colors
        self._used = np.zeros((target.height, target.width), np.uint32)

    def _area(self, row: Route) -> np.ndarray:
        return self._used[row.y : row.y + row.height, row.x : row.x + row.width]

    def claim(self, rows: Sequence[Route]) -> tuple[int, list[Route]] | None:
        """Moves routes from colors 0 and 1 to a free c and c ^ 1; returns c and the new rows."""
        taken, needed = [0, 0], [False, False]
        for row in rows:
            used = int(np.bitwise_or.reduce(self._area(row), axis=None))
            # A corner takes both colors, for its output ports are on the second.
            for half in (0, 1) if row.swap else (row.color,):
                taken[half] |= used
                needed[half] = True
        for color in range(self._count):
            pair = (color, color ^ 1)
            if all(
                not need or (c < self._count and not busy >> c & 1)
                for c, busy, need in zip(pair, taken, needed)
            ):
                break
        else:
            return None
        for row in rows:
            self._area(row)[...] |= (1 << pair[row.color]) | (row.swap << pair[1])
        return color, [row._replace(color=pair[row.color]) for row in rows]
