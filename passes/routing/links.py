"""How busy each directed link and I/O channel is, and what it costs to add a transfer to it."""

import math

import numpy as np

from passes.routing.footprint import Footprint, bordered_shape
from wafer_model.loader.network import STEPS
from wafer_model.target import Target

# A link that is busy for more of the period than this hardly lets its transfers miss one another.
_FULL = 0.9
_HISTORY_STEP = 0.25


class Links:
    """Loads are in cycles of a step, which is expected to last `period` cycles."""

    def __init__(self, target: Target, period: float) -> None:
        size = len(STEPS) * math.prod(bordered_shape(target))
        self._period = period
        self._load, self._history = np.zeros((2, size), np.float32)

    def add(self, footprint: Footprint, cycles: float) -> None:
        links, shares = footprint.links
        np.add.at(self._load, links, shares * np.float32(cycles))

    def delay(self, footprint: Footprint, cycles: float) -> float:
        """The cycles that this transfer and its rivals can expect to lose to one another.

        Its worst link sets its own pace. The mean stands for how many others it slows.
        """
        links, shares = footprint.links
        prices = shares * (self._load[links] / np.float32(self._period) + self._history[links])
        return cycles * float(prices.max() + prices.mean())

    def overloaded(self, footprint: Footprint) -> np.ndarray:
        links = footprint.links[0]
        return links[self._load[links] > _FULL * self._period]

    def remember(self, links: np.ndarray) -> None:
        self._history[links] += _HISTORY_STEP
