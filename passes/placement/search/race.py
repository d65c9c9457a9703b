"""Race layouts across time limits: anneal many briefly, then breed from the best for longer."""

import math
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from passes.placement.objective import cost
from passes.placement.problem import Placement, Problem
from passes.placement.rows import RowPlanner
from passes.placement.search import starts
from passes.placement.search.anneal import Schedule, anneal
from passes.placement.search.arrays import CUT, HEIGHT, IN_CODE, ROW, SHAPE
from passes.placement.search.encoding import Encoding, Pruned, placement_of
from passes.placement.simple import SimplePlacer
from passes.placement.slide import slide

# One unit of work is laying out one kernel. A unit of effort is about a second of a laptop's core.
WORK_PER_EFFORT = 40_000_000
# The share of the work that goes to first tries, and how many layouts each later round keeps.
_FIRST_TRIES = 0.3
_SURVIVORS = (10, 8, 6, 4, 3, 2, 1)
# Layouts of up to this many rows each get a try at the tightest limits that they fit.
_FEW_ROWS = 4
# Where adapters count: the shares of work for a race without them and for matching its winners.
_SCOUTING, _MATCHING, _SCOUTS = 0.25, 0.2, 4
# A layout that stays small on purpose may still exceed the simple placer's outline by this much.
_ELBOW_ROOM = 1.1
# Free wires would let the search scatter neighbours, whose buses then use up others' colors.
_WIRES_TO_THRIFT = 10


class _Entry(NamedTuple):
    """An annealed layout. If it overflows, `merit` pays for that."""

    merit: float
    wiring: float
    rung: int
    state: np.ndarray
    hints: np.ndarray


def improve(simple: SimplePlacer, first: Placement, effort: int, seed: int) -> Placement:
    """The best placement found, counting thrift; at worst the simple placer's `first`."""
    problem, first_cost = simple.problem, cost(simple.problem, first)
    if first_cost.total <= 0:
        return first
    if not problem.wire_weight and first_cost.wirelength:
        weight = (
            max(_WIRES_TO_THRIFT * problem.thrift, 1e-4) * first_cost.total / first_cost.wirelength
        )
        problem = replace(problem, wire_weight=weight)
    race = _Race(problem, simple, first, effort, seed)
    return slide(problem, race.run(), (race.board.width, race.board.height))


class _Race:
    def __init__(
        self, problem: Problem, simple: SimplePlacer, first: Placement, effort: int, seed: int
    ) -> None:
        self.simple, self.problem, self.ladder = simple, problem, simple.ladder
        first_cost = cost(problem, first)
        self.work = float(effort * WORK_PER_EFFORT)
        self.random = np.random.default_rng(seed % 2**64)
        area = sum(rect.width * rect.height for _, rect in first)
        area_weight = problem.thrift * first_cost.total / area
        self.best, self.best_merit = first, first_cost.total + area_weight * area
        self.wiring = first_cost.total - self._time_cost(first_cost.time)
        width, height = problem.width, problem.height
        if problem.thrift:
            width = min(width, int(_ELBOW_ROOM * max(r.x + r.width for _, r in first)))
            height = min(height, int(_ELBOW_ROOM * max(r.y + r.height for _, r in first)))
        self.encoding = Encoding(problem, (width, height), self._slowest(), area_weight)
        self.board = self.encoding.board
        worthwhile = max(problem.time_floor, (1 + problem.thrift) * self.ladder.times[0])
        self.tightest = max(
            self.ladder.rung(min(worthwhile, max(first_cost.time, problem.time_floor))),
            int(np.argmax(self.ladder.areas <= width * height)),
        )
        self.pruned = lru_cache(maxsize=12)(self._pruned)
        # A run needs a few hundred moves per kernel to be worth its start.
        count = len(problem.kernels)
        self.breadth = min(self.work / (count * (count + 30) * 1e5), 1.0) ** 0.5

    def run(self) -> Placement:
        self._breed(self._scouted() if self.board.keys else [])
        return self.best

    def _scouted(self) -> list[_Entry]:
        """Layouts that won a race without adapters, and were given matching tilings afterwards.

        Matching takes long in a tight layout, so a plain race drops those before they are ready.
        """
        scout = copy(self)
        scout.board = self.board._replace(keys=0)
        scout.work, work = _SCOUTING * self.work, _MATCHING * self.work
        self.work -= scout.work + work
        winners = self._fittest(scout._breed([]), math.ceil(_SCOUTS * self.breadth))
        return [
            entry
            for winner in winners
            for entry in self._anneal(winner.rung, winner.state, winner, work / len(winners), 0.3)
        ]

    def _breed(self, entries: list[_Entry]) -> list[_Entry]:
        entries += self._first_tries()
        rounds = [math.ceil(survivors * self.breadth) for survivors in _SURVIVORS]
        for number, survivors in enumerate(rounds):
            parents = self._fittest(entries, survivors)
            work = self.work * (1 - _FIRST_TRIES) / (len(rounds) * 3 * max(len(parents), 1))
            for parent in parents:
                rungs = (
                    parent.rung,
                    self._near(parent, -1),
                    self._near(parent, (-1) ** (number + 1)),
                )
                for rung in rungs:
                    heat = 10 ** self.random.uniform(-1.2, 0)
                    entries += self._anneal(rung, parent.state, parent, work, heat)
        return entries

    def _first_tries(self) -> list[_Entry]:
        """Climb the ladder until time alone costs more than the best layout so far."""
        ladder, entries = self.ladder, []
        orders = starts.orders(self.problem)
        steps = 3 + round(17 * self.breadth)
        work = self.work * _FIRST_TRIES / (4 * steps * len(orders) + 2 * _FEW_ROWS)
        for rows in range(1, _FEW_ROWS + 1):
            for rung, structure in self._tightest_with(rows, orders[0]):
                entries += self._anneal(rung, structure, None, 2 * work, 0.1)
        low = self.tightest
        for step in range(steps):
            # The steps widen as they climb, to reach the slowest time that could still win.
            base = ladder.times[self.tightest]
            span = math.log(max(self._slowest(), base) / base) if base else 1.0
            time = (base or ladder.times[-1] / math.e) * math.exp(
                span * ((step + 1) / steps) ** 1.5
            )
            loosest = min(max(ladder.rung(time), low), ladder.last)
            rung = self._leanest(low, loosest)
            for structure in self._structures(rung, orders):
                entries += self._anneal(rung, structure, None, work, 0.5)
            low = min(loosest + 1, ladder.last)
        return entries

    def _tightest_with(self, rows: int, order: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The first rung, if any, at which so few rows fit: wires get much shorter there."""
        width, height = self.board.width, self.board.height
        found = []
        low, high = self.tightest - 1, self.ladder.rung(self._slowest()) + 1
        rung = high - 1
        while low < rung < high:
            fronts = self.simple.fronts(self.ladder.limits(rung))
            planner = RowPlanner([fronts[kernel] for kernel in order], width)
            if row_starts := planner.starts_of_few(rows, width, height):
                high, found = rung, [(rung, starts.structure(order, np.array(row_starts)))]
            else:
                low = rung
            rung = (low + high) // 2
        return found

    def _structures(self, rung: int, orders: list[np.ndarray]) -> list[np.ndarray]:
        """For each order: the rows that pack tightest, and three ways with shorter wires."""
        fronts = self.simple.fronts(self.ladder.limits(rung))
        areas = np.array([front.areas.min() for front in fronts])
        found = []
        for order in orders:
            planner = RowPlanner([fronts[kernel] for kernel in order], self.board.width)
            plan = planner.plan(self.board.width) or [(0, 0, 0)]
            found.append(starts.structure(order, np.array([row[0] for row in plan])))
            fewest = math.ceil(sum(int(front.widths[-1]) for front in fronts) / self.board.width)
            more = fewest + 1 + int(self.random.random() ** 3 * max(len(plan) - fewest, 1))
            found += [starts.even_rows(self.problem, order, areas, rows) for rows in (fewest, more)]
            either_way = order[:: self.random.choice((1, -1))]
            found.append(starts.slabs_and_row(either_way, areas, self.random.uniform(0.1, 0.5)))
        return found

    def _anneal(
        self, rung: int, structure: np.ndarray, parent: _Entry | None, work: float, heat: float
    ) -> list[_Entry]:
        pruned = self.pruned(rung)
        if pruned is None:
            return []
        count = len(self.problem.kernels)
        per_kernel = max(parent.wiring if parent else self.wiring, 1e-4 * self.best_merit) / count
        hot = heat * max(0.5 * per_kernel, 1e-3 * self.best_merit * min(20 / count, 1))
        price = self.best_merit * 10 ** self.random.uniform(-0.3, 0.5)
        seed = int(self.random.integers(2**31))
        plan = Schedule(seed, int(work), hot, min(0.01 * per_kernel, hot), price)
        hints = parent.hints if parent else None
        state, total, overflow = anneal(self.board, pruned.table, structure, hints, plan)
        times = pruned.table.times[state[SHAPE]]
        wiring = total - self._time_cost(times.sum() if self.board.summed else times.max())
        placement = None if overflow else placement_of(pruned, state)
        if placement and total < self.best_merit:
            self.best, self.best_merit, self.wiring = placement, total, wiring
        if not self.board.summed:
            rung = min(rung, max(self.ladder.rung(times.max()), self.tightest))
        merit = total * (1.002 + 2 * overflow) if overflow else total
        hints = pruned.table.shapes[state[SHAPE]][:, [HEIGHT, IN_CODE]]
        return [_Entry(merit, wiring, rung, state, hints)]

    def _fittest(self, entries: list[_Entry], count: int) -> list[_Entry]:
        """The best entries, no two with the same rung and number of rows."""
        niches: dict[tuple[int, int], _Entry] = {}
        for entry in sorted(entries, key=lambda entry: entry.merit):
            niches.setdefault((entry.rung, int((entry.state[CUT] == ROW).sum())), entry)
        return list(niches.values())[:count]

    def _near(self, entry: _Entry, direction: int) -> int:
        """A tighter or looser rung, by a step whose time is worth a part of the wiring."""
        time = self.ladder.times[entry.rung]
        worth = entry.wiring / self.problem.time_weight if self.problem.time_weight else time
        step = min(max(worth, 0.05 * time), 2 * time) * 10 ** self.random.uniform(-1.7, -0.5)
        other = self.ladder.rung(time + direction * step)
        if direction > 0:
            low = min(entry.rung + 1, self.ladder.last)
            return self._leanest(low, max(other, low))
        high = max(entry.rung - 1, self.tightest)
        return self._leanest(min(max(other, self.tightest), high), high)

    def _leanest(self, low: int, high: int) -> int:
        """The rung in this range at which shapes waste least. Such rungs are few and matter."""
        if self.board.summed:
            return (low + high + 1) // 2
        rungs = slice(low, high + 1)
        return low + int(np.argmin(self.ladder.times[rungs] * self.ladder.areas[rungs]))

    def _pruned(self, rung: int) -> Pruned | None:
        return self.encoding.pruned(self.ladder.limits(rung))

    def _time_cost(self, time: float) -> float:
        return self.problem.time_weight * max(time, self.problem.time_floor)

    def _slowest(self) -> float:
        """No slower layout can beat the best so far."""
        weight = self.problem.time_weight
        return min(self.best_merit / weight if weight else math.inf, self.ladder.times[-1])
