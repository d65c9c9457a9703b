"""The time of what a kernel does on its own: computing, collectives and loops."""

from collections import defaultdict

import numpy as np

from codegen.estimate.cells import Cells, Clock
from wafer_model import costs
from wafer_model.costs import CollectiveCost
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import Collective, Compute, End, Loop, Next, Recv, Wait
from wafer_model.program.layout import Axis

# A loop is followed for this many turns. The two before the last stand for all that are left out.
_TURNS = 6


class LineTiming:
    """When each cell finishes a collective, given when each starts it."""

    def __init__(self, cost: CollectiveCost, cells: Cells, axis: Axis) -> None:
        self.cost, self._along_x, starts = cost, axis == "x", cells.starts(axis)
        offsets = np.arange(starts[-1]) % cost.length
        self._inward, self._outward = (
            np.maximum.reduceat(each(offsets) + 0 * offsets, starts[:-1])
            for each in (cost.inward, cost.outward)
        )
        # A cell goes with the stretch of its first PE.
        _, self._firsts, self._stretch = np.unique(starts[:-1] // cost.length, True, True)

    def finish(self, ready: Clock) -> Clock:
        lines = ready if self._along_x else ready.T
        done = np.maximum.reduceat(lines + self._inward, self._firsts, 1)[:, self._stretch]
        done = np.maximum(done + self._outward, lines + self.cost.words)
        return done if self._along_x else done.T


class LocalTiming:
    """`cycles` is what each instruction takes of a step, if it never waits for another kernel.

    The main thread pays for a microthread's words when it starts it, and waits later for the rest.
    """

    def __init__(self, loaded: LoadedPhase, k: int, cells: Cells) -> None:
        target, kernel = loaded.target, loaded.kernels[k]
        self._program, self._rebinds = kernel.program, loaded.rebinds[k]
        self._lines: dict[int, LineTiming] = {}
        self._work: dict[int, float] = defaultdict(float)
        self._known: dict[tuple[int, int, bytes], Clock] = {}
        self.cycles = [0.0] * len(kernel.program)
        turns, timings, relays = 1, {}, loaded.relays.within(kernel).lanes
        # The turns of the loop that ends at each instruction.
        self._turns: dict[int, int] = {}
        for index, step in enumerate(kernel.program):
            cost, axis = None, "x"
            if isinstance(step, Loop):
                turns = self._turns[kernel.loops[index]] = step.turns
            elif isinstance(step, Compute):
                self._work[index] = loaded.compute_cycles(k, step)
            elif isinstance(step, End | Next | Wait):
                self._work[index] = (
                    target.issue_cycles if isinstance(step, Wait) else costs.turn_cycles(target)
                )
            elif isinstance(step, Collective):
                cost, axis = costs.collective_cost(target, kernel, step), step.axis
            elif isinstance(step, Recv):
                self._work[index] = costs.picking_cycles(target, loaded.runs[k, index])
                if step.spread:
                    axis, shares = step.spread.axis, loaded.shares[k, index]
                    sizes = (
                        kernel.grid.length(axis),
                        int(shares.heard.max()),
                        int(shares.given.max()),
                    )
                    cost = CollectiveCost(target, "all_gather", "chain", *sizes)
            self.cycles[index] = self._work[index]
            if cost:
                relayed = np.isin(relays, np.concatenate(loaded.line_lanes[k].get(index) or [[]]))
                cost = cost._replace(in_margin=not (target.color_swap or relayed.any()))
                if (cost, axis) not in timings:
                    timings[cost, axis] = LineTiming(cost, cells, axis)
                self._lines[index] = timings[cost, axis]
                busy = self._moves(cost) if getattr(step, "token", "") else cost.latency
                self.cycles[index] += float(cost.setup(self._rebinds) + busy)
            self.cycles[index] *= turns * kernel.times(index)
            turns = 1 if isinstance(step, End) else turns
        self._trace = list(kernel.trace(_TURNS, 1))
        self._positions = {
            index: len(self._trace) - 1 - n for n, (index, _) in enumerate(reversed(self._trace))
        }

    @staticmethod
    def _moves(cost: CollectiveCost) -> float:
        return float(cost.moves(cost.words / cost.length))

    def after(self, index: int, clock: Clock) -> Clock:
        """The clock after the work that ends a receive, or a repeat's turn."""
        if line := self._lines.get(index):
            clock = line.finish(clock + line.cost.setup(self._rebinds))
        return clock + self._work[index]

    def run(self, after: int, before: int, clock: Clock) -> Clock:
        """The clock after the instructions between two, each of which is in no loop."""
        if before <= after + 1:
            return clock
        origin = clock.max()
        if (key := (after, before, (clock - origin).round().tobytes())) not in self._known:
            first, last = self._positions.get(after, -1) + 1, self._positions.get(before)
            self._known[key] = self._follow(self._trace[first:last], clock - origin)
        return self._known[key] + origin

    def _follow(self, trace: list[tuple[int, int | None]], clock: Clock) -> Clock:
        in_flight: dict[str, Clock] = {}
        mark = 0.0
        for index, chunk in trace:
            step = self._program[index]
            if isinstance(step, Wait) and step.token in in_flight:
                clock = np.maximum(clock, in_flight.pop(step.token))
            clock = clock + self._work[index]
            if isinstance(step, Collective):
                line = self._lines[index]
                done = line.finish(clock := clock + line.cost.setup(self._rebinds))
                if step.token:
                    in_flight[step.token], clock = done, clock + self._moves(line.cost)
                else:
                    clock = done
            elif isinstance(step, End) and chunk == _TURNS - 4:
                mark = clock.max()
            elif isinstance(step, End) and chunk == _TURNS - 2:
                skipped = max(self._turns[index] - _TURNS, 0) * (clock.max() - mark) / 2
                clock, in_flight = clock + skipped, {t: c + skipped for t, c in in_flight.items()}
        return np.maximum.reduce([clock, *in_flight.values()])
