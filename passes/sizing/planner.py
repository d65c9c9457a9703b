"""The plan: which runs of groups become kernels, side by side, and about how large each is.

Each run of a tree either is one kernel or leaves the choice to its halves, whichever is cheaper at
the fastest pace that fits.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from passes.sizing.rectangles import coarse
from passes.sizing.runs import Run, run_tree
from passes.sizing.tables import Row, Sizer, Table
from wafer_model.isa.operation import ceil_div

_PACES = 400
# The share of the fabric that several rectangles can be expected to fill.
_PACKING = 0.9
# Two kernels wait for each other and take colors, so one may cost this much more than its halves:
# little if a single flow joins them. Past the third figure, joining still more is not tried.
_CHAIN_BONUS, _JOIN_BONUS, _PROMISING = 1.06, 1.15, 1.4
# A lone kernel's sides are tried at these fractions of the fabric's.
_SIDE_SHARES = (1, 2, 4, 12)
# On so many PEs the greedy tiler does not match a transformer's fixed places, unless those need
# so many times the memory that they cannot be the right ones.
_LARGE_FABRIC, _MISPLACED = 128 * 128, 1.5


class PlannedKernel(NamedTuple):
    run: range
    area: int


class _Curve(NamedTuple):
    """For each pace, from the fastest: what a run costs, and the PEs that it takes."""

    cost: np.ndarray
    area: np.ndarray


_UNFIT = _Curve(*np.full((2, _PACES), np.inf))


def lone_table(sizer: Sizer) -> Table:
    """For a step that is bound to be one kernel, and is very long or a large transformer. Any
    other has an empty table, and needs the planner."""
    target, fills = sizer.target, sizer.fills_fabric
    whole, large = (target.width, target.height), target.usable_pes >= _LARGE_FABRIC
    if not (fills or (large and sizer.is_one_kernel)):
        return Table([], None)
    shares = (1,) if fills else _SIDE_SHARES
    sizes = [(ceil_div(whole[0], a), ceil_div(whole[1], b)) for a in shares for b in shares]
    rows, leanest = sizer.token_table(sizes) or ([], None)
    if fills and not (large and leanest and leanest.bytes < _MISPLACED * sizer.budget):
        more, leanest = sizer.stretched_table(whole)
        rows = rows + more
    return Table(rows, leanest)


class Planner:
    """With `serial`, kernels take turns and their times add up. Else the slowest sets the pace.

    Each group whose number is in `joined` stays with the one before it.
    """

    def __init__(self, sizer: Sizer, serial: bool, joined: Sequence[int] = ()) -> None:
        self.sizer, self.serial, count = sizer, serial, len(sizer.groups)
        # A training step's kernels would take turns, so it gains nothing from being several, unless
        # they are replicas or damage leaves no large rectangle.
        alone = not (
            sizer.policy.overlap or sizer.target.unusable or sizer.replicas(sizer.everything) > 1
        )
        alone = alone and sizer.code_fits(sizer.everything) and not sizer.policy.decodes
        alone = alone or sizer.has_loops
        free = set() if sizer.execution.streaming or alone else set(range(count)) - set(joined)
        self._root = run_tree(sizer, sorted({0, count, *free}), serial)
        self._room = _PACKING * sizer.target.usable_pes
        work = sizer.stage(sizer.everything).work + 1e3 * count
        # A pace is a step's cycles, or with `serial` the cycles that a PE must save to be taken.
        self._paces = np.geomspace(1e-4 if serial else 16, 16 * work, _PACES)
        self._runs = list(self._root.walk())
        self._parents = {half: run for run in self._runs for half in run.halves}
        # What each run costs as one kernel, if that has been priced, and at best.
        self._own: dict[Run, _Curve] = {}
        self._best: dict[Run, _Curve] = {}
        if serial and not sizer.policy.decodes:
            self._search_downwards()
        else:
            self._search_upwards()

    def _search_upwards(self) -> None:
        """Side by side, small kernels tend to win. A run is priced while its halves hold up."""
        for height in range(self._root.height + 1):
            pace = self._pace() if height else None
            for run in (run for run in self._runs if run.height == height):
                if pace is None or self._worth_joining(run, pace):
                    self._price(run)
            self._choose()

    def _worth_joining(self, run: Run, pace: int) -> bool:
        if self.sizer.policy.decodes:
            # Longer lines slow every sum down, so joining stops as soon as it loses.
            return all(self._chosen(half, pace) == [half] for half in run.halves)
        return any(self._promising(half, pace) for half in run.halves)

    def _search_downwards(self) -> None:
        """In turn, large kernels tend to win. A run is halved while halving has paid."""
        waiting, fitted = [self._root], set[Run]()
        while waiting:
            for run in waiting:
                self._price(run)
            self._choose()
            pace = self._pace()
            unfit = [run for run in waiting if np.isinf(self._own.get(run, _UNFIT).cost[-1])]
            winners = self._chosen(self._root, pace) if pace is not None else waiting
            fitted |= set(waiting) - set(unfit)
            # Where a run's parent did not fit, halving has shown nothing yet.
            worth = [
                r
                for r in waiting
                if r in winners and (r is self._root or self._parents[r] in fitted)
            ]
            waiting = [half for run in dict.fromkeys(unfit + worth) for half in run.halves]

    def _price(self, run: Run) -> None:
        """Replicas are there to work side by side, so a run that spans several is left out."""
        if self.sizer.replicas(run.groups) == 1 or not run.halves:
            self._own[run] = self._curve(self.rows(run.groups))

    def _choose(self) -> None:
        least: dict[Run, np.ndarray] = {}
        for run in self._runs:
            own = self._own.get(run, _UNFIT)
            least[run] = own.cost
            if run.halves:
                least[run] = np.minimum(own.cost, np.add(*(least[half] for half in run.halves)))
                split = _Curve(*np.sum([self._best[half] for half in run.halves], 0))
                bonus = _JOIN_BONUS if run.shared > 1 else _CHAIN_BONUS
                own = _Curve(
                    *np.where(own.cost <= np.maximum(bonus * least[run], split.cost), own, split)
                )
            self._best[run] = own

    def rows(self, groups: range) -> list[Row]:
        if not self.sizer.code_fits(groups):
            return []
        return self.sizer.table(groups, coarse(self.sizer.target)).rows

    def _curve(self, rows: list[Row]) -> _Curve:
        if not rows:
            return _UNFIT
        areas, cycles = np.array(
            sorted((np.prod(r.size), r.cycles(self.serial) + 1) for r in rows)
        ).T
        gains = np.append(True, np.diff(np.minimum.accumulate(cycles)) < 0)
        areas, cycles = areas[gains], cycles[gains]
        if self.serial:
            costs = cycles + self._paces[:, None] * areas
            return _Curve(costs.min(1), areas[costs.argmin(1)])
        # Finer rectangles will lie between these.
        logs = np.interp(np.log(self._paces), np.log(cycles[::-1]), np.log(areas[::-1]), np.inf)
        return _Curve(np.exp(logs), np.exp(logs))

    def _pace(self) -> int | None:
        """The fastest at which everything fits."""
        fitting = np.flatnonzero(self._best[self._root].area <= self._room)
        return int(fitting[0]) if len(fitting) else None

    def _promising(self, run: Run, pace: int) -> bool:
        return self._own.get(run, _UNFIT).cost[pace] <= _PROMISING * self._best[run].cost[pace]

    def _chosen(self, run: Run, pace: int) -> list[Run]:
        found, waiting = [], [run]
        while waiting:
            run = waiting.pop()
            whole = self._own.get(run, _UNFIT).cost[pace] == self._best[run].cost[pace] < np.inf
            if whole or not run.halves:
                found.append(run)
            else:
                waiting += reversed(run.halves)
        return found

    def _joined(self, runs: list[Run], most: int) -> list[Run]:
        """Joins the lightest pairs of halves until at most so many runs are left."""
        parents = self._parents
        while len(runs) > max(most, 1):
            pairs = [n for n, (a, b) in enumerate(pairwise(runs)) if parents[a] is parents[b]]
            first = min(pairs, key=lambda n: self._reluctance(parents[runs[n]]))
            runs = [*runs[:first], parents[runs[first]], *runs[first + 2 :]]
        return runs

    def _reluctance(self, run: Run) -> tuple[bool, float]:
        unfit = not self.sizer.code_fits(run.groups) or (
            run in self._own and bool(np.isinf(self._own[run].cost[-1]))
        )
        return unfit, self.sizer.stage(run.groups).work

    def _shares(self, runs: list[Run]) -> list[PlannedKernel] | None:
        self._own |= {r: self._curve(self.rows(r.groups)) for r in runs if r not in self._own}
        curves = [self._own[run] for run in runs]
        areas, pes = np.array([curve.area for curve in curves]), self.sizer.target.usable_pes
        total = areas.sum(0)
        if total[-1] > pes * 1.001:
            return None
        pace = np.argmax(total <= max(self._room if len(runs) > 1 else pes * 1.001, total[-1]))
        return [PlannedKernel(run.groups, round(area)) for run, area in zip(runs, areas[:, pace])]

    def plans(self, most_kernels: int = 0) -> Iterator[list[PlannedKernel]]:
        """The best plan, and then ones with ever fewer kernels, for when it cannot be packed."""
        pace = self._pace()
        runs = self._chosen(self._root, _PACES - 1 if pace is None else pace)
        most = min(len(runs), most_kernels or len(runs))
        while most:
            runs = self._joined(runs, most)
            if shares := self._shares(runs):
                yield shares
            most = (len(runs) + 1) // 2 * (len(runs) > 1)

    def alone(self) -> float:
        """The least cycles of one kernel for everything, if that seemed worth pricing."""
        rows = self.rows(self._root.groups) if self._root in self._own else []
        return min((row.cycles(self.serial) for row in rows), default=np.inf)
