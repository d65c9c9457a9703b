"""Layouts for the search to start from."""

import numpy as np

from passes.placement.problem import Problem
from passes.placement.search.arrays import COLUMN, ROW

# Beyond this many kernels an eigenvector costs more than the search can make of it.
_LARGEST_SPECTRAL = 200


def orders(problem: Problem) -> list[np.ndarray]:
    """Dependency order, and one that folds the graph so that long skip edges become short."""
    count = len(problem.kernels)
    given = np.arange(count)
    if not 2 < count <= _LARGEST_SPECTRAL or not problem.wire_weight:
        return [given]
    links = np.zeros((count, count))
    # Faint links along the given order join the parts of a disconnected graph.
    links[given[:-1], given[1:]] = 1e-3
    heaviest = max((edge.weight for edge in problem.edges), default=0.0) or 1.0
    for source, sink, weight in problem.edges:
        links[source, sink] += weight / heaviest
    links += links.T
    fiedler = np.linalg.eigh(np.diag(links.sum(axis=1)) - links)[1][:, 1]
    # Rounding keeps the last bits of the linear algebra out of the result.
    folded = np.argsort(np.round(fiedler * np.copysign(1, -fiedler[0]), 7), kind="stable")

    def stretch(order: np.ndarray) -> float:
        position = np.argsort(order)
        return sum(w * abs(position[source] - position[sink]) for source, sink, w in problem.edges)

    return [given, folded] if stretch(folded) < 0.95 * stretch(given) else [given]


def structure(order: np.ndarray, row_starts: np.ndarray) -> np.ndarray:
    cuts = np.full(len(order), COLUMN)
    cuts[0] = cuts[row_starts] = ROW
    return np.stack((order, cuts))


def even_rows(problem: Problem, order: np.ndarray, areas: np.ndarray, rows: int) -> np.ndarray:
    """The kernels in rows of roughly equal area, which end where few wires would be cut."""
    position = np.argsort(order)
    changes = np.zeros(len(order) + 1)
    for source, sink, weight in problem.edges:
        changes[min(position[source], position[sink]) + 1] += weight
        changes[max(position[source], position[sink]) + 1] -= weight
    crossing = np.cumsum(changes)[:-1]
    rows_before = (np.cumsum(areas[order]) - areas[order]) * rows / areas.sum()
    unevenness = np.abs(rows_before - np.arange(1, rows)[:, None])
    return structure(order, np.argmin(crossing + (crossing.mean() + 1e-9) * 2 * unevenness, axis=1))


def slabs_and_row(order: np.ndarray, areas: np.ndarray, share: float) -> np.ndarray:
    """One row, under kernels that hold `share` of the area and each lie flat across the fabric.

    The wires of flat slabs run straight down, which is shorter than along a second row and back.
    """
    slabs = int(np.searchsorted(np.cumsum(areas[order]), share * areas.sum()))
    return structure(order, np.arange(min(slabs + 1, len(order))))
