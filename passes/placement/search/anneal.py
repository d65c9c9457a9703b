"""Simulated annealing of one layout under one set of time limits."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np

from passes.placement.search.arrays import (
    JIT_OPTIONS,
    NO_SHAPE,
    SHAPE,
    STATE_ROWS,
    WIDTH,
    Board,
    ShapeTable,
    inlined,
    inner,
)
from passes.placement.search.fitting import least_height, refit, row_at, thinnest_matching
from passes.placement.search.layout import lay_out
from passes.placement.search.moves import move

# The temperature and the price of overflow are updated this many times in a run.
_STAGES = 100
# The work of choosing a move and judging it, beyond laying out its kernels.
_OVERHEAD = 24
_CALLEES = ("arrays", "fitting", "layout", "moves")


class Schedule(NamedTuple):
    """`price` is the least that overflowing by the whole fabric costs."""

    seed: int
    work: int
    hot: float
    cold: float
    price: float


@inner
def _copy(source: np.ndarray, target: np.ndarray, rows: int) -> None:
    for row in range(rows):
        for column in range(source.shape[1]):
            target[row, column] = source[row, column]


@inner
def _dress(board: Board, table: ShapeTable, state: np.ndarray, hints: np.ndarray) -> None:
    """Give kernels the shapes nearest to their hints (height, code), or else fill the rows."""
    for kernel in range(state.shape[1]):
        kind = board.kinds[kernel]
        height = hints[kernel, 0] if len(hints) else board.height
        shape = table.thinnest[kind, WIDTH, -1]
        for shared in range(board.keys + 1 if len(hints) else 0):
            found = thinnest_matching(
                board, table, kind, height < 0, height, hints[kernel, 1], shared
            )
            if found != NO_SHAPE:
                shape = found
        state[SHAPE, kernel] = shape
    position = len(hints)
    while position < state.shape[1]:
        start, position = row_at(state, position)
        height = least_height(board, table, state, start, position, board.width)
        refit(board, table, state, start, position, height, 0 * height)


@inlined
def _run(
    board: Board, table: ShapeTable, states: np.ndarray, plan: Schedule
) -> tuple[float, float]:
    """Leave the best layout in states[0], and return its cost and overflow."""
    best, now, trial = states[0], states[1], states[2]
    cost, overflow, slack = lay_out(board, table, best)
    _copy(best, now, now.shape[0])
    best_cost, least_overflow = cost, overflow
    count = now.shape[1]
    layout_work = count + len(board.weights) // 2 + count * len(board.blocked) // 8
    price, work = plan.price, 0
    for stage in range(1, _STAGES + 1):
        temperature = plan.hot * (plan.cold / plan.hot) ** (stage / _STAGES)
        # Overflow gets dearer while it lasts, so the search keeps crossing the edge of what fits.
        price = price * 1.1 if overflow else max(price / 1.1, plan.price)
        while work < plan.work * stage // _STAGES:
            _copy(now, trial, min(now.shape[0], SHAPE + 1))
            spent = move(board, table, now, trial, slack)
            work += spent + _OVERHEAD
            if spent == 0:
                continue
            work += layout_work
            new_cost, new_overflow, new_slack = lay_out(board, table, trial)
            if new_overflow < least_overflow or (
                new_overflow == least_overflow and new_cost < best_cost
            ):
                best_cost, least_overflow = new_cost, new_overflow
                _copy(trial, best, now.shape[0])
            rise = new_cost - cost + price * (new_overflow - overflow)
            if rise <= 0 or rise < -temperature * np.log(np.random.random()):
                now, trial = trial, now
                cost, overflow, slack = new_cost, new_overflow, new_slack
    return best_cost, least_overflow


_Anneal = Callable[[Board, ShapeTable, np.ndarray, np.ndarray, Schedule], tuple[float, float]]


def _compile() -> _Anneal:
    # numba renews its cache when this file changes, but not when a callee's file does, and it fails
    # on an old entry whose classes are gone. A digest in the entry's name avoids both.
    sources = b"".join(Path(__file__).with_stem(name).read_bytes() for name in _CALLEES)

    def run(
        board: Board, table: ShapeTable, states: np.ndarray, hints: np.ndarray, plan: Schedule
    ) -> tuple[float, float]:
        np.random.seed(plan.seed)
        _dress(board, table, states[0], hints)
        return _run(board, table, states, plan)

    run.__qualname__ = f"run_{hashlib.sha256(sources).hexdigest()[:8]}"
    return numba.njit(cache=True, **JIT_OPTIONS)(run)


_anneal = _compile()


def anneal(
    board: Board, table: ShapeTable, structure: np.ndarray, hints: np.ndarray | None, plan: Schedule
) -> tuple[np.ndarray, float, float]:
    """The best state found from `structure` (its order and cuts), with its cost and overflow."""
    states = np.zeros((3, STATE_ROWS, structure.shape[1]), np.int64)
    states[0, :SHAPE] = structure[:SHAPE]
    hints = np.zeros((0, 2), np.int64) if hints is None else np.ascontiguousarray(hints)
    cost, overflow = _anneal(board, table, states, hints, plan)
    return states[0].copy(), cost, overflow
