"""The bytes that a stage's buffers take of a PE as its program runs, on each rectangle."""

import functools
import heapq
import itertools
import math
from collections import defaultdict

import numpy as np

from wafer_model.isa.operation import Count

START, END = -1.0, math.inf


class MemoryProfile:
    """Time is a node's position in the step. `live` is what is in use at the latest one reached."""

    def __init__(self) -> None:
        self.live: Count = 0
        self._now = START
        self._changes: dict[float, Count] = defaultdict(int)
        self._ends: list[tuple[float, int, Count]] = []
        self._numbers = itertools.count()

    def hold(self, size: Count, first: float, last: float) -> None:
        """A buffer that begins at a half takes the place of one that ends just before."""
        end = max(first, last) + 0.25
        self._changes[first] = self._changes[first] + size
        self._changes[end] = self._changes[end] - size
        if end > self._now:
            self.live = self.live + size
            heapq.heappush(self._ends, (end, next(self._numbers), size))

    def reach(self, position: float) -> None:
        self._now = position
        while self._ends and self._ends[0][0] < position:
            self.live = self.live - heapq.heappop(self._ends)[2]

    def profile(self) -> dict[float, Count]:
        """What is held from each moment at which that changes."""
        moments = sorted(self._changes)
        return dict(zip(moments, itertools.accumulate(map(self._changes.__getitem__, moments))))

    def peak(self) -> Count:
        return functools.reduce(np.maximum, self.profile().values(), 0)
