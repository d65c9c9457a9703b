"""The tilings worth pricing for a group."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dialects.kernel import WHOLE
from passes.analysis.graph import Node
from wafer_model.target import Target

# Steps of about a fifth, through the sizes that divide common layers.
_SIDES = (
    *(1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128),
    *(160, 196, 256, 320, 384, 512, 640, 784, 1024, 1536),
)
_MOST_DIMENSIONS, _MOST_ON_AN_AXIS = 5, 3


def sides(limit: int) -> list[int]:
    return [side for side in _SIDES if side < limit] + [limit]


class AxisOptions(NamedTuple):
    """Ways to fill one axis. parts[i, d] is how far option i splits the group's d-th chosen dim."""

    side_index: np.ndarray
    parts: np.ndarray


class Candidates:
    """Every pairing of an x option with a y option that splits other dimensions."""

    def __init__(self, members: Sequence[Node], target: Target) -> None:
        weights: dict[int, int] = {}
        sizes: dict[int, int] = {}
        reductions: set[frozenset[int]] = set()
        for node in members:
            assert node.site is not None
            dims, loops = node.site.dims, node.rule.loops
            reduced = frozenset(dims[loop] for loop in node.rule.reduced)
            reductions.add(reduced)
            for dim, size in zip(dims, loops):
                if dim != WHOLE:
                    weights[dim] = weights.get(dim, 0) + math.prod(loops) * min(size, 32)
                    sizes[dim] = max(sizes.get(dim, 0), size)
        self.dims = sorted(weights, key=lambda dim: -weights[dim])[:_MOST_DIMENSIONS]
        # A chain reduce runs along a whole axis, so a reduced dimension shares it only with others.
        subsets = [
            subset
            for count in range(1, _MOST_ON_AN_AXIS + 1)
            for subset in itertools.combinations(self.dims, count)
            if all(reduced.isdisjoint(subset) or reduced >= set(subset) for reduced in reductions)
        ]
        self.x_sides, self.y_sides = sides(target.width), sides(target.height)
        across, down = (self._options(s, subsets, sizes) for s in (self.x_sides, self.y_sides))
        clash = (across.parts > 1).astype(np.int8) @ (down.parts > 1).T.astype(np.int8)
        x, y = np.nonzero(clash == 0)
        self.cell = down.side_index[y] * len(self.x_sides) + across.side_index[x]
        self.width = np.array(self.x_sides)[across.side_index[x]]
        self.height = np.array(self.y_sides)[down.side_index[y]]
        self.parts = {
            "x": dict(zip(self.dims, across.parts[x].T.copy())),
            "y": dict(zip(self.dims, down.parts[y].T.copy())),
        }

    def _options(
        self, lengths: list[int], subsets: list[tuple[int, ...]], sizes: dict[int, int]
    ) -> AxisOptions:
        rows = []
        for index, side in enumerate(lengths):
            # With no dimension on it, an axis only holds copies; a shared rectangle may need that.
            rows.append([index] + [1] * len(self.dims))
            for subset in subsets:
                extents = tuple(sizes[dim] for dim in subset)
                if side <= 2 * math.prod(extents) or side == lengths[-1]:
                    for factors in _best_factors(side, extents):
                        parts = dict(zip(subset, factors))
                        rows.append([index] + [parts.get(dim, 1) for dim in self.dims])
        table = np.array(rows)
        return AxisOptions(table[:, 0], table[:, 1:])


@functools.cache
def _factorings(number: int, count: int) -> list[tuple[int, ...]]:
    if count == 1:
        return [(number,)] if number > 1 else []
    divisors = [d for d in range(2, number) if number % d == 0]
    return [(d, *rest) for d in divisors for rest in _factorings(number // d, count - 1)]


@functools.cache
def _best_factors(side: int, extents: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The way to share a side among dimensions that gives the smallest, then the squarest, tile."""

    def badness(factors: tuple[int, ...]) -> tuple[int, int]:
        tile = [-(-extent // parts) for extent, parts in zip(extents, factors)]
        return math.prod(tile), sum(tile)

    return sorted(_factorings(side, len(extents)), key=badness)[:1]
