"""The cycle engine: every wavelet crosses every router, under back-pressure.

It reads the programs, index maps and routes, and nothing of the compiler's estimate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wafer_model.engines.cycle import loop
from wafer_model.engines.cycle.deadlock import Deadlock, explain
from wafer_model.engines.cycle.deliveries import Deliveries, SimulatedTransport
from wafer_model.engines.cycle.microcode import assemble, first_cores
from wafer_model.engines.cycle.queues import build_queues
from wafer_model.engines.cycle.state import initial_state
from wafer_model.engines.cycle.timeline import Span, chrome_trace, spans_of
from wafer_model.errors import Error
from wafer_model.loader.network import NONE
from wafer_model.loader.phase import LoadedPhase

__all__ = ["Activity", "CycleEngine", "Deadlock", "LinkLoad", "Span", "chrome_trace"]

DEFAULT_CYCLE_LIMIT, MOST_CYCLES = 100_000_000, 2**30
_MOST_SETTLING_STEPS, _EQUAL, _CLOSE = 12, 0.002, 0.02
# The core-cycles between two reports of progress.
_BATCH = 1 << 24

# Called with the cycle reached and the steps that every PE has finished.
Progress = Callable[[int, int], None]


class Activity(NamedTuple):
    """A kernel's cycles, as means over its PEs: at work, waiting to receive, waiting to send."""

    kernel: str
    busy: float
    starved: float
    blocked: float


@dataclass(frozen=True)
class LinkLoad:
    """The wavelets that entered (x, y) from one side; "router" is the ramp down to the core."""

    x: int
    y: int
    side: str
    wavelets: int


class CycleEngine:
    """The host feeds steps without end, so the pipeline never drains while it is timed."""

    def __init__(self, loaded: LoadedPhase) -> None:
        self._loaded, target = loaded, loaded.target
        core_at = np.full((target.height, target.width), NONE, np.int32)
        for kernel, first in zip(loaded.kernels, first_cores(loaded.kernels)):
            if not kernel.on_host:
                area = core_at[
                    kernel.y : kernel.y + kernel.height, kernel.x : kernel.x + kernel.width
                ]
                area[...] = first + np.arange(area.size).reshape(area.shape)
        queues, self._hops = build_queues(loaded.network, core_at)
        self._code, self._labels, self._aliases = assemble(loaded)
        self._state = initial_state(queues, self._code)
        self._counters = self._state.counters[0]
        self.deliveries = Deliveries()
        self._events = [np.zeros((0, 3), np.int32)]
        # When each kernel ended each step.
        self._step_ends: list[list[int]] = [[] for _ in loaded.kernels]

    @property
    def cycle(self) -> int:
        return int(self._counters["time"])

    @property
    def cycles_stepped(self) -> int:
        return int(self._counters["stepped"])

    @property
    def steps_done(self) -> int:
        return int(self._state.kernels["steps_done"].min())

    @property
    def output_cycles(self) -> list[int]:
        return [max(ends) for ends in zip(*(self._step_ends[k] for k in self._loaded.drains))]

    @property
    def wavelet_hops(self) -> int:
        """How often a wavelet has crossed a link or a ramp."""
        return int(self._state.queues["popped"][self._hops.queue].sum(dtype=np.int64))

    def advance(self, steps: int, limit: int) -> None:
        """A batch of cycles towards the moment when every PE has finished `steps` steps."""
        state = self._state
        loop.advance(state, steps, limit, _BATCH // len(state.cores) + 1)
        self.deliveries.add(state.runs[: self._counters["runs"]])
        events = state.events[: self._counters["events"]]
        self._events.append(events[events[:, 0] >= 0])
        for mark, _, time in events[events[:, 0] < 0].tolist():
            self._step_ends[-1 - mark].append(time)

    def run(
        self,
        steps: int,
        limit: int = DEFAULT_CYCLE_LIMIT,
        progress: Progress | None = None,
        settle: bool = False,
    ) -> None:
        """With `settle`, it goes on past `steps` while the pipeline's buffers are still filling."""
        limit, most = min(limit, MOST_CYCLES), steps + _MOST_SETTLING_STEPS * settle
        for goal in range(steps, most + 1):
            while self.steps_done < goal and self.cycle < limit:
                if self._counters["stuck"]:
                    raise explain(self._loaded, self._code, self._labels, self._state)
                self.advance(goal, limit)
                if progress:
                    progress(self.cycle, min(self.steps_done, steps))
            if self.cycle >= limit or self.steady_interval() is not None:
                break
        if self.steps_done < steps:
            raise Error(
                f"the run reached its limit of {limit:,} cycles after {self.steps_done} of "
                f"{steps} steps. Raise the limit, or simulate fewer steps."
            )
        self.deliveries.close(self._state.receivers["heard"])

    def steady_interval(self) -> float | None:
        """The mean of the last two intervals between outputs, if they show a steady state: they
        are equal, or they are close and no kernel is running ahead of them."""
        if len(self.output_cycles) < 3:
            return None
        intervals = np.diff(self.output_cycles[-4:])
        mean = float(intervals[-2:].mean())
        if len(intervals) == 3 and np.ptp(intervals) <= _EQUAL * mean:
            return mean
        paces = [ends[-1] - ends[-2] for ends in self._step_ends if len(ends) > 1]
        return mean if np.ptp([*intervals[-2:], *paces]) <= _CLOSE * mean else None

    def transport(self) -> SimulatedTransport:
        """For a TileEngine, once `run` has ended."""
        return SimulatedTransport(self._loaded, self._code, self._aliases, self.deliveries)

    def activity(self) -> list[Activity]:
        starts, cores = first_cores(self._loaded.kernels), self._state.cores
        lately = float(self.cycle) - cores["since"]
        starved, blocked = (
            np.add.reduceat(cores[name] + lately * (cores["waits"] == kind), starts[:-1])
            / np.diff(starts)
            for name, kind in (("starved", loop.STARVED), ("blocked", loop.BLOCKED))
        )
        return [
            Activity(kernel.name, self.cycle - hungry - held, hungry, held)
            for kernel, hungry, held in zip(
                self._loaded.kernels, starved.tolist(), blocked.tolist()
            )
            if not kernel.on_host
        ]

    def link_loads(self) -> list[LinkLoad]:
        """The busiest first. End markers count, and wavelets that are still on their way do not."""
        links, number = np.unique(self._hops.link, return_inverse=True)
        passed = self._state.queues["popped"][self._hops.queue]
        loads = np.bincount(number, passed, len(links)).astype(np.int64)
        order = np.argsort(-loads, kind="stable")
        pairs = zip(links[order].tolist(), loads[order].tolist())
        return [LinkLoad(*self._loaded.network.describe_link(link), load) for link, load in pairs]

    def timeline(self) -> list[Span]:
        return list(spans_of(self._loaded, self._code, self._labels, np.vstack(self._events)))
