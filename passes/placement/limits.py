"""A ladder of time limits for the kernels, from the fastest shapes to the smallest."""

from collections import Counter
from itertools import pairwise

import numpy as np

from passes.placement.fronts import ShapeList
from passes.placement.problem import Problem


class Ladder:
    """Each rung gives every kernel a time limit; `times` holds the rungs' overall times, rising,
    and `areas` the least that the kernels then need together.

    Where the slowest kernel sets the time, all share one limit. Where times add, each rung slows
    the one kernel that frees most area per unit of time, which is a rising price for area.
    The last rung allows every shape.
    """

    def __init__(self, problem: Problem, shape_lists: list[ShapeList]) -> None:
        self._fastest = np.array([shape_list.times.min() for shape_list in shape_lists])
        self._shared = problem.time == "max"
        if self._shared:
            uses = Counter(shape_lists)
            times = np.unique(np.concatenate([shape_list.every_time for shape_list in uses]))
            self.times = times[times >= self._fastest.max()]
            changes = np.zeros(len(self.times), np.int64)
            for shape_list, count in uses.items():
                areas, bought = (values[::-1] for values in shape_list.tradeoff)
                rungs = np.searchsorted(self.times, bought)
                np.add.at(changes, rungs, count * np.diff(areas, prepend=0))
            self.areas = np.cumsum(changes)
            return
        slowdowns = {
            shape_list: _slowdowns(shape_list) for shape_list in dict.fromkeys(shape_lists)
        }
        steps = np.concatenate([slowdowns[shape_list] for shape_list in shape_lists])
        kernels = np.repeat(
            np.arange(len(shape_lists)), [len(slowdowns[shape_list]) for shape_list in shape_lists]
        )
        order = np.argsort(steps[:, 0], kind="stable")
        self._kernels = kernels[order]
        _, self._limits, delays, savings = steps[order].T
        largest = sum(shape_list.tradeoff[0][-1] for shape_list in shape_lists)
        self.times = self._fastest.sum() + np.concatenate(([0.0], np.cumsum(delays)))
        self.areas = largest - np.concatenate(([0.0], np.cumsum(savings)))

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


def _slowdowns(shape_list: ShapeList) -> np.ndarray:
    """(price of area, new time, added time, saved area) for each step to a slower, smaller shape.

    Steps under one edge of the convex hull share its price, so no useful shape is skipped.
    """
    areas, times = (values[::-1].tolist() for values in shape_list.tradeoff)

    def price(start: int, end: int) -> float:
        return (times[end] - times[start]) / (areas[start] - areas[end])

    hull = [0]
    for point in range(1, len(areas)):
        while len(hull) > 1 and price(hull[-2], hull[-1]) >= price(hull[-1], point):
            hull.pop()
        hull.append(point)
    steps = [
        (
            price(start, end),
            times[point],
            times[point] - times[point - 1],
            areas[point - 1] - areas[point],
        )
        for start, end in pairwise(hull)
        for point in range(start + 1, end + 1)
    ]
    slowest = float(shape_list.every_time[-1])
    if slowest > times[-1]:
        # A shape that is neither small nor fast may still be the only one that fits a gap.
        steps.append((np.inf, slowest, slowest - times[-1], 0))
    return np.array(steps).reshape(-1, 4)
