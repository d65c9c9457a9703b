"""A ladder of time limits for the kernels, from the fastest shapes to the smallest."""

from itertools import pairwise

import numpy as np

from passes.placement.fronts import Menu
from passes.placement.problem import Problem


class Ladder:
    """Each rung gives every kernel a time limit; `times` holds the rungs' overall times, rising.

    Where the slowest kernel sets the time, all share one limit. Where times add, each rung slows
    the one kernel that frees most area per unit of time, which is a rising price for area.
    The last rung allows every shape.
    """

    def __init__(self, problem: Problem, menus: list[Menu]) -> None:
        self._fastest = np.array([menu.times.min() for menu in menus])
        self._shared = problem.time == "max"
        if self._shared:
            times = np.unique(np.concatenate([menu.times for menu in menus]))
            self.times = times[times >= self._fastest.max()]
            return
        steps = [
            (price, kernel, time, delay)
            for kernel, menu in enumerate(menus)
            for price, time, delay in _slowdowns(menu)
        ]
        steps.sort()
        _, kernels, self._limits, delays = np.array(steps).reshape(-1, 4).T
        self._kernels = kernels.astype(np.int64)
        self.times = self._fastest.sum() + np.concatenate(([0.0], np.cumsum(delays)))

    def limits(self, rung: int) -> np.ndarray:
        if self._shared:
            return np.full(len(self._fastest), self.times[rung])
        limits = self._fastest.copy()
        np.maximum.at(limits, self._kernels[:rung], self._limits[:rung])
        return limits

    def rung(self, time: float) -> int:
        """The loosest rung that is no slower than `time`, or the first."""
        return max(int(np.searchsorted(self.times, time, side="right")) - 1, 0)

    @property
    def last(self) -> int:
        return len(self.times) - 1


def _slowdowns(menu: Menu) -> list[tuple[float, float, float]]:
    """(price of area, new time, added time) for each step to a slower, smaller shape.

    Steps under one edge of the convex hull share its price, so no useful shape is skipped.
    """
    areas, times = (values[::-1].tolist() for values in menu.tradeoff())

    def price(start: int, end: int) -> float:
        return (times[end] - times[start]) / (areas[start] - areas[end])

    hull = [0]
    for point in range(1, len(areas)):
        while len(hull) > 1 and price(hull[-2], hull[-1]) >= price(hull[-1], point):
            hull.pop()
        hull.append(point)
    steps = [
        (price(start, end), times[point], times[point] - times[point - 1])
        for start, end in pairwise(hull)
        for point in range(start + 1, end + 1)
    ]
    slowest = float(menu.times.max())
    if slowest > times[-1]:
        # A shape that is neither small nor fast may still be the only one that fits a gap.
        steps.append((np.inf, slowest, slowest - times[-1]))
    return steps
