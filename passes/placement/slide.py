"""Shorten wires by sliding kernels along one axis at a time, as a linear program."""

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from passes.placement.objective import cost
from passes.placement.problem import Placed, Placement, Problem, Rect

_MOST_ROUNDS = 3


def slide(problem: Problem, placement: Placement, outline: tuple[int, int]) -> Placement:
    """A placement with the same shapes, inside `outline`, whose wires are no longer."""
    if not (problem.edges and problem.wire_weight):
        return placement
    wirelength = cost(problem, placement).wirelength
    for _ in range(_MOST_ROUNDS):
        before = wirelength
        for axis in (0, 1):
            moved = _slide_along(problem, placement, axis, outline[axis])
            if (shorter := cost(problem, moved).wirelength) < wirelength:
                placement, wirelength = moved, shorter
        if wirelength > 0.999 * before:
            break
    return placement


def _slide_along(problem: Problem, placement: Placement, axis: int, side: int) -> Placement:
    """The variables are the rectangles' starts, then the edges' lengths.

    Every constraint bounds a difference of two starts by a whole number, so the optimum is whole.
    """
    count = len(placement)
    rects = np.array([placed.rect for placed in placement] + list(problem.blocked))
    starts, sizes = rects[:, axis], rects[:, axis + 2]
    rows: list[tuple[list[tuple[int, int]], int]] = [
        ([(first, 1), (second, -1)], -sizes[first])
        for first, second in _neighbours(rects, count, axis)
    ]
    weights = []
    for source, sink, weight in problem.edges:
        # Where the centres cannot meet, the mean of the two nearest whole offsets is exact.
        half, odd = divmod(sizes[source] - sizes[sink], 2)
        for offset in range(half, half + odd + 1):
            length = len(rects) + len(weights)
            weights.append(weight / (1 + odd))
            rows.append(([(source, 1), (sink, -1), (length, -1)], -offset))
            rows.append(([(source, -1), (sink, 1), (length, -1)], offset))
    entries = [(row, *term) for row, (terms, _) in enumerate(rows) for term in terms]
    row, column, value = np.array(entries).T
    bounds = [(0, side - size) for size in sizes[:count]] + [(x, x) for x in starts[count:]]
    result = linprog(
        np.concatenate((np.zeros(len(rects)), weights)),
        A_ub=coo_array((value, (row, column))),
        b_ub=[bound for _, bound in rows],
        bounds=bounds + [(0, None)] * len(weights),
        method="highs-ds",
    )
    if not result.success:
        return placement
    rects[:count, axis] = np.rint(result.x[:count])
    return [Placed(placed.shape, Rect(*rect)) for placed, rect in zip(placement, rects.tolist())]


def _neighbours(rects: np.ndarray, count: int, axis: int) -> list[tuple[int, int]]:
    """Pairs that must keep their order along `axis`, the earlier one first.

    Kernels, the first `count` rectangles, need only the kernels that they face directly. Blocked
    regions may overlap each other, so each is paired with every kernel in line with it.
    """
    lows, highs = rects[:, 1 - axis], rects[:, 1 - axis] + rects[:, 3 - axis]
    latest = np.full(highs[:count].max(), -1)
    pairs = []
    for kernel in np.argsort(rects[:count, axis], kind="stable").tolist():
        span = latest[lows[kernel] : highs[kernel]]
        pairs += [(other, kernel) for other in np.unique(span).tolist() if other >= 0]
        span[:] = kernel
    in_line = (lows[:count, None] < highs[count:]) & (lows[count:] < highs[:count, None])
    for kernel, region in (np.argwhere(in_line) + np.array([0, count])).tolist():
        ahead = rects[kernel, axis] < rects[region, axis]
        pairs.append((kernel, region) if ahead else (region, kernel))
    return pairs
