"""The plan: which runs of groups become kernels, side by side, and about how large each is.

The groups are halved again and again, where least data crosses. Each run of that tree either is one
kernel or leaves the choice to its halves, whichever is cheaper at the fastest pace that fits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from passes.sizing.rectangles import coarse
from passes.sizing.tables import Row, Sizer

_PACES = 400
# The share of the fabric that several rectangles can be expected to fill.
_PACKING = 0.9
# One kernel takes fewer colors than two, so it may cost this much more. Past the second figure,
# joining still more is not tried.
_JOIN_BONUS, _PROMISING = 1.15, 1.4


class Share(NamedTuple):
    run: range
    area: int


class _Curve(NamedTuple):
    """For each pace, from the fastest: what a run costs, and the PEs that it takes."""

    cost: np.ndarray
    area: np.ndarray


@dataclass(eq=False)
class _Run:
    groups: range
    halves: list["_Run"] = field(default_factory=list)
    own: _Curve | None = None
    best: _Curve | None = None

    @property
    def height(self) -> int:
        return max((half.height + 1 for half in self.halves), default=0)

    def walk(self) -> Iterator["_Run"]:
        for half in self.halves:
            yield from half.walk()
        yield self


def _crossings(sizer: Sizer) -> np.ndarray:
    """Rows of (first group, last group, bytes) for the values that pass between groups."""
    number = {group.name: index for index, group in enumerate(sizer.groups)}
    found = []
    for index, members in enumerate(sizer.members):
        for node in members:
            ends = [index, *(number[user.site.group] for user in node.users if user.site)]
            narrowed = any(map(node.narrowed_for, node.users))
            found.append((min(ends), max(ends), node.spec.nbytes // (1 + narrowed)))
    return np.array([row for row in found if row[0] < row[1]], np.int64).reshape(-1, 3)


def _halved(starts: Sequence[int], crossings: np.ndarray) -> _Run:
    """`starts` bound the runs that are never cut."""
    run, count = _Run(range(starts[0], starts[-1])), len(starts) - 1
    if count > 1:
        inside = crossings[(crossings[:, 0] >= starts[0]) & (crossings[:, 1] < starts[-1])]
        (first, last, size), cuts = (
            inside.T,
            np.arange(max(count // 4, 1), count - max(count // 4, 1) + 1),
        )
        crossing = np.zeros(starts[-1] + 1)
        np.add.at(crossing, first + 1, size)
        np.subtract.at(crossing, last + 1, size)
        at_cuts = np.cumsum(crossing)[np.array(starts)[cuts]]
        cut = int(cuts[((at_cuts + 1) * (1 + np.abs(cuts / count - 0.5))).argmin()])
        run.halves = [_halved(starts[: cut + 1], inside), _halved(starts[cut:], inside)]
    return run


class Planner:
    """With `serial`, kernels take turns and their times add up. Else the slowest sets the pace.

    Each group whose number is in `joined` stays with the one before it.
    """

    def __init__(self, sizer: Sizer, serial: bool, joined: Sequence[int] = ()) -> None:
        self.sizer, self.serial, count = sizer, serial, len(sizer.groups)
        free = set() if sizer.execution.streaming else set(range(count)) - set(joined)
        self._root = _halved(sorted({0, count, *free}), _crossings(sizer))
        self._room = _PACKING * sizer.target.usable_pes
        work = sizer.stage(sizer.everything).work + 1e3 * count
        # A pace is a step's cycles, or with `serial` the cycles that a PE must save to be taken.
        self._paces = np.geomspace(1e-4 if serial else 16, 16 * work, _PACES)
        runs = list(self._root.walk())
        heights = {run: run.height for run in runs}
        for height in range(heights[self._root] + 1):
            pace = self._pace() if height else None
            for run in (run for run in runs if heights[run] == height):
                promising = pace is None or any(self._promising(half, pace) for half in run.halves)
                # Replicas are there to work side by side.
                replicas = {sizer.members[n][0].op.replica for n in run.groups}
                if not run.halves or (promising and len(replicas) == 1):
                    run.own = self._curve(self.rows(run.groups))
            for run in runs:
                run.best = self._better(run)

    def rows(self, groups: range) -> list[Row]:
        if not self.sizer.code_fits(groups):
            return []
        return self.sizer.table(groups, coarse(self.sizer.target)).rows

    def _curve(self, rows: list[Row]) -> _Curve:
        if not rows:
            return _Curve(*np.full((2, _PACES), np.inf))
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

    def _better(self, run: _Run) -> _Curve | None:
        if not run.halves:
            return run.own
        split = _Curve(*np.sum([half.best for half in run.halves], 0))  # pyright: ignore
        if run.own is None:
            return split
        return _Curve(*np.where(run.own.cost <= _JOIN_BONUS * split.cost, run.own, split))

    def _pace(self) -> int | None:
        """The fastest at which everything fits."""
        assert self._root.best is not None
        fitting = np.flatnonzero(self._root.best.area <= self._room)
        return int(fitting[0]) if len(fitting) else None

    def _promising(self, run: _Run, pace: int) -> bool:
        return bool(run.own and run.best and run.own.cost[pace] <= _PROMISING * run.best.cost[pace])

    def _chosen(self, run: _Run, pace: int) -> list[_Run]:
        if not run.halves or (
            run.own and run.best and run.own.cost[pace] == run.best.cost[pace] < np.inf
        ):
            return [run]
        return [found for half in run.halves for found in self._chosen(half, pace)]

    def _joined(self, runs: list[_Run], most: int) -> list[_Run]:
        """Joins the lightest pairs of halves until at most so many runs are left."""
        parents = {half: run for run in self._root.walk() for half in run.halves}
        while len(runs) > max(most, 1):
            pairs = [n for n, (a, b) in enumerate(pairwise(runs)) if parents[a] is parents[b]]
            first = min(pairs, key=lambda n: self._reluctance(parents[runs[n]]))
            runs = [*runs[:first], parents[runs[first]], *runs[first + 2 :]]
        return runs

    def _reluctance(self, run: _Run) -> tuple[bool, float]:
        unfit = not self.sizer.code_fits(run.groups) or bool(run.own and np.isinf(run.own.cost[-1]))
        return unfit, self.sizer.stage(run.groups).work

    def _shares(self, runs: list[_Run]) -> list[Share] | None:
        curves = []
        for run in runs:
            curves.append(run.own or self._curve(self.rows(run.groups)))
            run.own = curves[-1]
        areas, pes = np.array([curve.area for curve in curves]), self.sizer.target.usable_pes
        total = areas.sum(0)
        if total[-1] > pes * 1.001:
            return None
        pace = np.argmax(total <= max(self._room if len(runs) > 1 else pes * 1.001, total[-1]))
        return [Share(run.groups, round(area)) for run, area in zip(runs, areas[:, pace])]

    def plans(self, most_kernels: int = 0) -> Iterator[list[Share]]:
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
        rows = self.rows(self._root.groups) if self._root.own else []
        return min((row.cycles(self.serial) for row in rows), default=np.inf)
