"""The shapes worth trying once each kernel has a time limit."""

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


class Menu:
    """A kernel's shapes that fit in one of the free rectangles, sorted for taking fronts."""

    def __init__(self, kernel: Shapes, free: np.ndarray) -> None:
        widths, heights = np.asarray(kernel.widths, np.int64), np.asarray(kernel.heights, np.int64)
        times = np.asarray(kernel.times, np.float64)
        fits = np.zeros(len(times), bool)
        for width, height in np.unique(free[:, 2:], axis=0):
            fits |= (widths <= width) & (heights <= height)
        order = np.lexsort((times, widths, heights))
        self.shapes = order[fits[order]]
        self.widths, self.heights = widths[self.shapes], heights[self.shapes]
        self.times = times[self.shapes]
        self.areas = self.widths * self.heights

    def front(self, time_limit: float) -> Front:
        fast = np.flatnonzero(self.times <= time_limit)
        narrowest = np.minimum.accumulate(self.widths[fast])
        keep = fast[np.concatenate(([True], narrowest[1:] < narrowest[:-1]))]
        return Front(self.shapes[keep], self.widths[keep], self.heights[keep])

    def tradeoff(self) -> tuple[np.ndarray, np.ndarray]:
        """Areas, rising, and the falling times that they buy."""
        order = np.lexsort((self.times, self.areas))
        fastest = np.minimum.accumulate(self.times[order])
        keep = order[np.concatenate(([True], fastest[1:] < fastest[:-1]))]
        return self.areas[keep], self.times[keep]
