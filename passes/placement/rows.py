"""Pack kernels in dependency order into rows that snake from the north-west corner."""

import math

import numpy as np

from passes.placement.fronts import Front
from passes.placement.problem import Placed, Placement, Rect

# A block may be this much taller than wide and still count as square.
_SQUARE = 1.25


def pack_rows(fronts: list[Front], width: int, height: int) -> Placement | None:
    """The squarest block of rows that fits, if any does."""
    rows = RowPlanner(fronts, width)
    if _height(rows.plan(width)) > height:
        return None
    strip = math.isqrt(sum(int(front.areas.min()) for front in fronts))
    while True:
        strip = min(strip, width)
        plan = rows.plan(strip)
        if plan and (strip == width or _height(plan) <= min(height, _SQUARE * strip)):
            return _lay(fronts, plan, strip)
        strip += strip // 8 + 1


def _height(plan: list[tuple[int, int, int]] | None) -> float:
    return sum(height for _, _, height in plan) if plan else math.inf


class RowPlanner:
    def __init__(self, fronts: list[Front], width: int) -> None:
        self.heights = np.unique(np.concatenate([front.heights for front in fronts]))
        # ends[level, k]: the width of the first k kernels side by side in a row of that height.
        self.ends = np.zeros((len(self.heights), len(fronts) + 1), np.int64)
        for kernel, front in enumerate(fronts):
            fitting = np.searchsorted(front.heights, self.heights, side="right")
            self.ends[:, kernel + 1] = np.append(width + 1, front.widths)[fitting]
        np.cumsum(self.ends, axis=1, out=self.ends)

    def plan(self, strip: int) -> list[tuple[int, int, int]] | None:
        """The rows (first kernel, end, height) of least total height, by dynamic programming."""
        reach = self._reach(strip)
        stops = len(reach)
        remaining = np.full(stops, np.inf)
        remaining[-1] = 0
        level = np.zeros(stops, np.int64)
        for first in range(stops - 2, -1, -1):
            totals = self.heights + remaining[reach[first]]
            level[first] = totals.argmin()
            remaining[first] = totals[level[first]]
        if remaining[0] == np.inf:
            return None
        plan, first = [], 0
        while first < stops - 1:
            end = int(reach[first, level[first]])
            plan.append((first, end, int(self.heights[level[first]])))
            first = end
        return plan

    def starts_of_few(self, rows: int, strip: int, height: int) -> list[int] | None:
        """Where at most `rows` rows start, if that many can hold the kernels within `height`."""
        reach = self._reach(strip)
        remaining = np.append(np.full(len(reach) - 1, np.inf), 0)
        ends = []
        for _ in range(rows):
            totals = self.heights + remaining[reach]
            ends.append(reach[np.arange(len(reach)), totals.argmin(axis=1)])
            remaining = np.append(totals.min(axis=1)[:-1], 0)
        if remaining[0] > height:
            return None
        starts = [0]
        for end in ends[:0:-1]:
            starts.append(int(end[starts[-1]]))
        return sorted(set(starts) - {len(reach) - 1})

    def _reach(self, strip: int) -> np.ndarray:
        """[first, level]: the end of the longest row of that height that starts at `first`."""
        levels, stops = self.ends.shape
        # Offsets make one sorted array of all levels, so that one search serves them all.
        flat = self.ends + np.arange(levels)[:, None] * (self.ends.max() + strip + 1)
        return (np.searchsorted(flat.ravel(), flat + strip, side="right") - 1).T % stops


def _lay(fronts: list[Front], plan: list[tuple[int, int, int]], strip: int) -> Placement:
    placement: Placement = []
    y = 0
    for number, (first, end, height) in enumerate(plan):
        row = _row_shapes(fronts[first:end], strip, height)
        length = sum(width for _, width, _ in row)
        height = max(tall for _, _, tall in row)
        eastward = number % 2 == 0
        last = placement[-1].rect if placement else Rect(0, 0, 0, 0)
        x = min(last.x, strip - length) if eastward else max(last.x + last.width, length)
        for shape, width, tall in row:
            left = x if eastward else x - width
            top = y + (height - tall) // 2 if number else y
            placement.append(Placed(shape, Rect(left, top, width, tall)))
            x += width if eastward else -width
        y += height
    return placement


def _row_shapes(fronts: list[Front], strip: int, height: int) -> list[tuple[int, int, int]]:
    """(shape, width, height) per kernel: the narrowest, or a smaller one where there is room."""
    fronts = [front.only(front.heights <= height) for front in fronts]
    spare = strip - sum(int(front.widths[-1]) for front in fronts)
    row = []
    for front in fronts:
        roomy = front.only(front.widths <= front.widths[-1] + spare)
        best = np.lexsort((roomy.widths + roomy.heights, roomy.areas))[0]
        spare -= int(roomy.widths[best] - front.widths[-1])
        row.append((int(roomy.shapes[best]), int(roomy.widths[best]), int(roomy.heights[best])))
    return row
