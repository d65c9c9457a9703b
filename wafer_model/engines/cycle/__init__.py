"""The cycle engine: every wavelet crosses every router, under back-pressure.

It reads the programs, index maps and routes, and nothing of the compiler's estimate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from wafer_model.engines.cycle import loop
from wafer_model.engines.cycle.deadlock import Deadlock, explain
from wafer_model.engines.cycle.deliveries import DeliveredPost, Deliveries
from wafer_model.engines.cycle.machine import build_machine, first_cores
from wafer_model.engines.cycle.timeline import Span, changes, chrome_trace, spans_of
from wafer_model.errors import Error
from wafer_model.loader.phase import LoadedPhase

__all__ = ["Activity", "CycleEngine", "Deadlock", "LinkLoad", "Span", "chrome_trace"]

DEFAULT_CYCLE_LIMIT, MOST_CYCLES = 100_000_000, 2**30
_MOST_SETTLING_STEPS, _EQUAL, _CLOSE = 12, 0.002, 0.02
_LOG_ENTRIES = 1 << 21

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
        self._loaded = loaded
        self._machine, self._link_ids = build_machine(loaded)
        self._on_device = jax.device_put(self._machine)
        self._state = loop.initial_state(self._machine, loaded.target.ramp_cycles)
        self.deliveries = Deliveries()
        self.output_cycles: list[int] = []
        self.cycles_stepped = 0
        self._finishes: list[list[int]] = [[] for _ in loaded.kernels]
        self._leader_action = np.zeros(len(loaded.kernels), np.int32)

    @property
    def cycle(self) -> int:
        return int(self._state.time)

    @property
    def steps_done(self) -> int:
        return max(int(self._state.cores.step.min()), 0)

    @property
    def wavelet_hops(self) -> int:
        """How often a wavelet has crossed a link or a ramp."""
        return int(self._loads().sum(dtype=np.int64))

    def _loads(self) -> np.ndarray:
        return np.append(self._state.into_routers.load, self._state.into_ramps.load)

    def advance(self, steps: int, limit: int) -> None:
        """A batch of cycles towards the moment when every PE has finished `steps` steps."""
        rows = int(np.clip(_LOG_ENTRIES // len(self._machine.first_row), 4, 2048))
        self._state, found = loop.advance(self._on_device, self._state, steps, limit, rows)
        count = int(found.rows)
        new_run, total, times, steps_out, leader_action = (
            np.asarray(column)[:count] for column in found[1:]
        )
        self.cycles_stepped += count
        self.deliveries.add(new_run, total)
        self.output_cycles += changes(np.maximum(steps_out, 0), len(self.output_cycles), times)
        for k, column in enumerate(leader_action.T if count else ()):
            self._finishes[k] += changes(column, self._leader_action[k], times)
            self._leader_action[k] = column[-1]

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
                if self._state.stuck:
                    raise explain(self._loaded, self._machine, self._state)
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
        self.deliveries.close(np.asarray(self._state.cores.total))

    def steady_interval(self) -> float | None:
        """The mean of the last two intervals between outputs, if they show a steady state: they
        are equal, or they are close and no kernel is running ahead of them."""
        if len(self.output_cycles) < 3:
            return None
        intervals = np.diff(self.output_cycles[-4:])
        mean = float(intervals[-2:].mean())
        if len(intervals) == 3 and np.ptp(intervals) <= _EQUAL * mean:
            return mean
        rounds = zip(self._finishes, map(len, self._loaded.actions))
        paces = [ends[-1] - ends[-1 - count] for ends, count in rounds if len(ends) > count > 1]
        return mean if np.ptp([*intervals[-2:], *paces]) <= _CLOSE * mean else None

    def post(self) -> DeliveredPost:
        """For a TileEngine, once `run` has ended."""
        return DeliveredPost(self._loaded, self._machine, self.deliveries)

    def activity(self) -> list[Activity]:
        starts, cores = first_cores(self._loaded.kernels), self._state.cores
        starved, blocked = (
            np.add.reduceat(np.asarray(counts, float), starts[:-1]) / np.diff(starts)
            for counts in (cores.starved, cores.blocked)
        )
        return [
            Activity(kernel.name, self.cycle - hungry - held, hungry, held)
            for kernel, hungry, held in zip(
                self._loaded.kernels, starved.tolist(), blocked.tolist()
            )
            if not kernel.on_host
        ]

    def link_loads(self) -> list[LinkLoad]:
        """The busiest first. End markers count."""
        loads = self._loads()
        order = np.argsort(-loads, kind="stable")
        pairs = zip(self._link_ids[order].tolist(), loads[order].tolist())
        return [LinkLoad(*self._loaded.network.describe_link(link), load) for link, load in pairs]

    def timeline(self) -> list[Span]:
        return [
            span
            for k, ends in enumerate(self._finishes)
            for span in spans_of(self._loaded, k, ends)
        ]
