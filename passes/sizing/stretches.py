"""The lengths of line on which a stage's collectives have routes. Each length takes colors."""

import numpy as np

from passes.sizing.rectangles import Rectangles
from passes.sizing.stage import Stage
from wafer_model import costs
from wafer_model.isa.operation import Count

_OPEN, _BARRED = 0, -1


class Stretches:
    """Besides whole lines, each axis has one length. The first op that wants one chooses it."""

    def __init__(self, stage: Stage, rectangles: Rectangles, saves_colors: bool) -> None:
        self._sides = sides = rectangles.sides
        self._lengths = np.full(sides.shape, _BARRED) if saves_colors else rectangles.lengths.copy()
        # Colors suffice for trees or for stretches on both axes. Short ops gain more from trees.
        reductions = sum(bool(node.rule.reduced) for node in stage.nodes)
        waits = reductions * costs.hop_cycles(stage.target) * sides.max(0)
        short = waits > stage.work / rectangles.areas
        self.trees = short & (not saves_colors) & (self._lengths <= _OPEN).any(0)

    def allow(self, lengths: Count) -> Count:
        routed = (lengths == 1) | (lengths == self._sides) | (lengths == self._lengths)
        return routed | (self._lengths == _OPEN)

    def are_new(self, lengths: Count) -> Count:
        return (lengths > 1) & (lengths < self._sides) & (self._lengths == _OPEN)

    def use(self, lengths: np.ndarray) -> None:
        self._lengths = np.where((lengths > 1) & (lengths < self._sides), lengths, self._lengths)
        other_axis = self._lengths[::-1] > _OPEN
        self._lengths[self.trees & (self._lengths == _OPEN) & other_axis] = _BARRED
