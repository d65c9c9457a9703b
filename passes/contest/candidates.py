"""List the tilings of the contest's kernels as shapes for the solver.

A split is a choice of (h, w, c). The parts of a block all take the same c, since the largest sets
the height. Given a split and a time limit, only the least k of each part is worth having.
"""

from dataclasses import dataclass

import numpy as np

from passes.contest.kernels import COLUMNS_PER_SHARE, Convolution, Kernel, Tiling
from passes.contest.kgraph import KernelGraph
from passes.placement import Shapes
from wafer_model.errors import Error

_NEVER = 2**40


@dataclass(frozen=True)
class Candidates:
    """A kernel's shapes, and the rows (h, w, c, each part's k, rotated) that they stand for."""

    shapes: Shapes
    rows: np.ndarray

    def tiling(self, shape: int) -> tuple[Tiling, bool]:
        h, w, c, *ks, rotated = self.rows[shape].tolist()
        return Tiling(h, w, (c,) * len(ks), tuple(ks)), bool(rotated)


def list_candidates(graph: KernelGraph) -> list[Candidates]:
    """Each kernel's candidates; equal kernels share them."""
    splits = _useful_splits(graph)
    tilers: dict[tuple[Convolution, ...], _Tiler] = {}
    for kernel in graph.kernels:
        if kernel.parts not in tilers:
            tilers[kernel.parts] = _tiler(graph, kernel, splits)
    fastest = _fastest_conceivable(graph, tilers)
    listed = {parts: tiler.candidates(fastest) for parts, tiler in tilers.items()}
    return [listed[kernel.parts] for kernel in graph.kernels]


class _Tiler:
    def __init__(self, graph: KernelGraph, kernel: Kernel, splits: np.ndarray) -> None:
        self.graph, self.parts, self.splits = graph, kernel.parts, splits
        h, w, c = splits.T
        self.heights = h * w * (c + 1)
        # Per part and split: the time of one output channel, and the least k that fits memory.
        self.channel_times = np.array(
            [-(p.H // -h) * (p.W // -w) * (p.C // -c) * (p.R * p.S / p.T**2) for p in self.parts]
        )
        self.memory_ks = np.array(
            [
                (p.weights * h * w + p.activations * c) // (h * w * c * (graph.memlimit + 1)) + 1
                for p in self.parts
            ]
        )
        self.channels = np.array([[part.K] for part in self.parts])

    def least_ks(self, split: np.ndarray | slice, limit: np.ndarray | float) -> np.ndarray:
        # The nudge keeps a limit that is exactly some tiling's time from rounding below it.
        rounds = np.minimum(limit * (1 + 1e-12) / self.channel_times[:, split], _NEVER)
        rounds = rounds.astype(np.int64)
        ks = np.where(rounds > 0, -(self.channels // -np.maximum(rounds, 1)), _NEVER)
        return np.maximum(ks, self.memory_ks[:, split])

    def fits(self, widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
        return (widths <= self.graph.width) & (heights <= self.graph.height)

    def least_area(self, limit: float) -> float:
        widths = COLUMNS_PER_SHARE * self.least_ks(slice(None), limit).sum(axis=0)
        fitting = self.fits(widths, self.heights) | self.fits(self.heights, widths)
        return float((widths[fitting] * self.heights[fitting]).min()) if fitting.any() else np.inf

    def candidates(self, fastest: float) -> Candidates:
        """The least tiling of every split, for each limit from `fastest` up that changes it."""
        widest = max(self.graph.width, self.graph.height) // COLUMNS_PER_SHARE
        split = np.arange(len(self.splits))
        limit = np.full(len(split), fastest)
        found = []
        # A limit that k = widest cannot meet gives no shape, so start from one that it can.
        limit = np.maximum(limit, (-(self.channels // -widest) * self.channel_times).max(axis=0))
        while split.size:
            ks = self.least_ks(split, limit)
            per_channel = self.channel_times[:, split]
            times = (-(self.channels // -ks) * per_channel).max(axis=0)
            found.append((split, ks.T, times))
            one_less = -(self.channels // -np.maximum(ks - 1, 1)) * per_channel
            limit = np.where(ks > self.memory_ks[:, split], one_less, np.inf).min(axis=0)
            split, limit = split[limit < np.inf], limit[limit < np.inf]
        split, ks, times = (np.concatenate(column) for column in zip(*found))
        widths, heights = COLUMNS_PER_SHARE * ks.sum(axis=1), self.heights[split]
        upright = np.flatnonzero(self.fits(widths, heights))
        turned = np.flatnonzero(self.fits(heights, widths))
        both = np.concatenate((upright, turned))
        rotated = np.arange(len(both)) >= len(upright)
        rows = np.column_stack((self.splits[split[both]], ks[both], rotated)).astype(np.int16)
        shapes = Shapes(
            np.concatenate((widths[upright], heights[turned])).astype(np.int32),
            np.concatenate((heights[upright], widths[turned])).astype(np.int32),
            times[both],
            inputs=rows[:, :3],
            outputs=rows[:, :3],
        )
        return Candidates(shapes, rows)


def _tiler(graph: KernelGraph, kernel: Kernel, splits: np.ndarray) -> _Tiler:
    tiler = _Tiler(graph, kernel, splits)
    if tiler.least_area(np.inf) == np.inf:
        # Shares that save no time still save memory.
        every = np.arange(1, max(graph.width, graph.height))
        tiler = _Tiler(graph, kernel, _splits(graph, every, every, every))
    if tiler.least_area(np.inf) == np.inf:
        raise Error(
            f"{graph.source}:{kernel.line}: no tiling of {kernel.name} fits a {graph.width} x "
            f"{graph.height} grid with memlimit={graph.memlimit}; raise one, or shrink the kernel"
        )
    return tiler


def _useful_splits(graph: KernelGraph) -> np.ndarray:
    """Shares that speed up some kernel. Its neighbours may want the same, to save an adapter."""
    parts = {part for kernel in graph.kernels for part in kernel.parts}
    shares = np.arange(1, max(graph.width, graph.height) + 1)

    def useful(extents: set[int]) -> np.ndarray:
        pieces = -(np.array(sorted(extents))[:, None] // -shares)
        return shares[np.diff(pieces, prepend=0).any(axis=0)]

    splits = _splits(graph, *(useful({part[axis] for part in parts}) for axis in range(3)))
    if all(part.H == part.W for part in parts):
        return splits[splits[:, 0] >= splits[:, 1]]
    return splits


def _splits(graph: KernelGraph, hs: np.ndarray, ws: np.ndarray, cs: np.ndarray) -> np.ndarray:
    longest = max(graph.width, graph.height)
    pairs = np.argwhere(2 * np.outer(hs, ws) <= longest)
    h, w = hs[pairs[:, 0]], ws[pairs[:, 1]]
    pair, c = np.nonzero(np.outer(h * w, cs + 1) <= longest)
    return np.column_stack((h[pair], w[pair], cs[c]))


def _fastest_conceivable(
    graph: KernelGraph, tilers: dict[tuple[Convolution, ...], _Tiler]
) -> float:
    """A time below which the kernels' areas alone exceed the grid's."""

    def areas(limit: float) -> list[float]:
        least = {parts: tiler.least_area(limit) for parts, tiler in tilers.items()}
        return [least[kernel.parts] for kernel in graph.kernels]

    room, smallest = graph.width * graph.height, areas(np.inf)
    if sum(smallest) > room:
        largest = graph.kernels[int(np.argmax(smallest))]
        raise Error(
            f"{graph.source}: the kernels need at least {sum(smallest):,.0f} PEs and the grid has "
            f"{room:,} ({largest.name} on line {largest.line} needs {max(smallest):,.0f}); "
            "raise width, height or memlimit"
        )
    low = min(float(tiler.channel_times.min()) for tiler in tilers.values())
    high = max(float((tiler.channel_times * tiler.channels).max()) for tiler in tilers.values())
    while high > 1.01 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if sum(areas(middle)) > room else (low, middle)
    return low
