"""Turn a problem into the search's arrays, and its states back into placements."""

from typing import NamedTuple

import numpy as np

from passes.placement.problem import Placed, Placement, Problem, Rect, Shapes
from passes.placement.search.arrays import (
    CENTRE_X,
    CENTRE_Y,
    HEIGHT,
    IN_CODE,
    NO_SHAPE,
    OUT_CODE,
    SHAPE,
    WIDTH,
    Board,
    ShapeTable,
)
from passes.placement.search.pruning import prune_shapes

# Where times add, each kernel may stray this far from its limit, to use a gap or to close one.
_LEEWAY = 1.5


class Pruned(NamedTuple):
    """A table, and the index in the problem of each of its shapes."""

    table: ShapeTable
    origins: np.ndarray


class Encoding:
    def __init__(
        self, problem: Problem, outline: tuple[int, int], slowest: float, area_weight: float
    ) -> None:
        distinct = {id(kernel): kernel for kernel in problem.kernels}
        kind_of = {key: kind for kind, key in enumerate(distinct)}
        kinds = np.array([kind_of[id(kernel)] for kernel in problem.kernels], np.int64)
        self.board = _board(problem, outline, kinds, area_weight)
        tables = [_table(kernel, self.board, slowest) for kernel in distinct.values()]
        self._shapes, self._times, self._origins = map(np.concatenate, zip(*tables))
        self._starts = np.cumsum([0] + [len(times) for _, times, _ in tables])

    def pruned(self, kernel_limits: np.ndarray) -> Pruned | None:
        """The shapes worth trying under these limits, or None if some kernel has none."""
        limits = np.zeros(len(self._starts) - 1)
        np.maximum.at(limits, self.board.kinds, kernel_limits)
        leeway = _LEEWAY if self.board.summed else 1.0
        sizes = max(self.board.width, self.board.height) + 2
        table, kept = prune_shapes(self._shapes, self._times, self._starts, limits, leeway, sizes)
        if (table.thinnest[:, :, -1] == NO_SHAPE).any():
            return None
        return Pruned(table, self._origins[kept])


def placement_of(pruned: Pruned, state: np.ndarray) -> Placement:
    widths, heights = pruned.table.shapes[state[SHAPE], : HEIGHT + 1].T
    corners = (state[CENTRE_X] - widths) // 2, (state[CENTRE_Y] - heights) // 2
    rects = np.column_stack((*corners, widths, heights)).tolist()
    return [Placed(int(shape), Rect(*r)) for shape, r in zip(pruned.origins[state[SHAPE]], rects)]


def _board(
    problem: Problem, outline: tuple[int, int], kinds: np.ndarray, area_weight: float
) -> Board:
    kernels = problem.kernels
    ends = [
        (source, sink, kernels[source].outputs is not None and kernels[sink].inputs is not None)
        for source, sink, _ in problem.edges
    ]
    tables = [keys for k in kernels for keys in (k.inputs, k.outputs) if keys is not None]
    keys = max((table.shape[1] for table in tables), default=0) if problem.adapter_weight else 0
    return Board(
        *outline,
        blocked=np.array(sorted(problem.blocked), np.int64).reshape(-1, 4),
        kinds=kinds,
        ends=np.array(ends, np.int64).reshape(-1, 3),
        weights=np.array([edge.weight for edge in problem.edges], np.float64),
        summed=problem.time == "sum",
        time_floor=float(problem.time_floor),
        time_weight=float(problem.time_weight),
        wire_weight=float(problem.wire_weight),
        adapter_weight=float(problem.adapter_weight),
        area_weight=float(area_weight),
        keys=keys,
        key_bits=62 // max(keys, 1),
    )


def _table(
    kernel: Shapes, board: Board, slowest: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One kind's shapes, times and indices, sorted by codes, then height, width and time."""
    fits = (kernel.widths <= board.width) & (kernel.heights <= board.height)
    kept = np.flatnonzero(fits & (kernel.times <= slowest))
    shapes = np.zeros((len(kept), 4), np.int64)
    shapes[:, WIDTH], shapes[:, HEIGHT] = kernel.widths[kept], kernel.heights[kept]
    for code, keys in ((IN_CODE, kernel.inputs), (OUT_CODE, kernel.outputs)):
        if keys is not None and board.keys:
            # Keys too long for their field may collide. That can mislead the search, no more.
            for column in keys[kept].T.astype(np.int64):
                shapes[:, code] = shapes[:, code] << board.key_bits | column % (1 << board.key_bits)
    times = kernel.times[kept].astype(np.float64)
    size = shapes[:, HEIGHT] << 32 | shapes[:, WIDTH]
    order = np.lexsort((times, size, shapes[:, OUT_CODE], shapes[:, IN_CODE]))
    shapes = shapes[order]
    fastest_of_its_size = np.diff(shapes, axis=0, prepend=-1).any(axis=1)
    order = order[fastest_of_its_size]
    return shapes[fastest_of_its_size], times[order], kept[order]
