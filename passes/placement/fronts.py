"""The shapes worth trying once each kernel has a time limit."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from passes.placement.problem import Shapes


class Front(NamedTuple):
    """Shapes of which none fits inside another, from the lowest and widest to the tallest."""

    shapes: np.ndarray
    widths: np.ndarray
    heights: np.ndarray

    @property
    def areas(self) -> np.ndarray:
        return self.widths * self.heights

    def only(self, keep: np.ndarray) -> "Front":
        return Front(self.shapes[keep], self.widths[keep], self.heights[keep])


class ShapeList:
    """A kernel's shapes that fit in one of the free rectangles, sorted for taking fronts."""

    def __init__(self, kernel: Shapes, free: np.ndarray) -> None:
        widths, heights = np.asarray(kernel.widths, np.int64), np.asarray(kernel.heights, np.int64)
        times = np.asarray(kernel.times, np.float64)
        fits = np.zeros(len(times), bool)
        for width, height in np.unique(free[:, 2:], axis=0):
            fits |= (widths <= width) & (heights <= height)
        fitting = np.flatnonzero(fits)
        by_time = fitting[np.argsort(times[fitting], kind="stable")]
        self.every_time = np.unique(times[by_time])
        size = heights[by_time] << 32 | widths[by_time]
        # Of shapes with one size, only the fastest matters here.
        self.shapes = by_time[np.unique(size, return_index=True)[1]]
        self.widths, self.heights = widths[self.shapes], heights[self.shapes]
        self.times = times[self.shapes]

    def front(self, time_limit: float) -> Front:
        fast = np.flatnonzero(self.times <= time_limit)
        keep = fast[_new_lows(self.widths[fast])]
        return Front(self.shapes[keep], self.widths[keep], self.heights[keep])

    @cached_property
    def tradeoff(self) -> tuple[np.ndarray, np.ndarray]:
        """Areas, rising, and the falling times that they buy."""
        areas = self.widths * self.heights
        order = np.lexsort((self.times, areas))
        keep = order[_new_lows(self.times[order])]
        return areas[keep], self.times[keep]


def _new_lows(values: np.ndarray) -> np.ndarray:
    """Which values are below all before them."""
    lowest = np.minimum.accumulate(values)
    return np.concatenate(([True], lowest[1:] < lowest[:-1]))
