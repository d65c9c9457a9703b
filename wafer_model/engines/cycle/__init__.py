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
from wafer_model.phase import LoadedPhase

__all__ = ["Activity", "CycleEngine", "Deadlock", "LinkLoad", "Span", "chrome_trace"]

DEFAULT_CYCLE_LIMIT, MOST_CYCLES = 100_000_000, 2**30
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
        self.deliveries = Deliveries(len(self._machine.first_row))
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

    def advance(self, steps: int, limit: int) -> None:
        """A batch of cycles towards the moment when every PE has finished `steps` steps."""
        rows = int(np.clip(_LOG_ENTRIES // len(self._machine.first_row), 4, 2048))
        self._state, found = loop.advance(self._on_device, self._state, steps, limit, rows)
        count = int(found.rows)
        heard, times, steps_out, leader_action = (
            np.asarray(column)[:count] for column in found[1:]
        )
        self.cycles_stepped += count
        self.deliveries.add(heard)
        self.output_cycles += changes(np.maximum(steps_out, 0), len(self.output_cycles), times)
        for k, column in enumerate(leader_action.T if count else ()):
            self._finishes[k] += changes(column, self._leader_action[k], times)
            self._leader_action[k] = column[-1]

    def run(
        self, steps: int, limit: int = DEFAULT_CYCLE_LIMIT, progress: Progress | None = None
    ) -> None:
        limit = min(limit, MOST_CYCLES)
        while self.steps_done < steps:
            if self._state.stuck:
                raise explain(self._loaded, self._machine, self._state)
            if self.cycle >= limit:
                raise Error(
                    f"the run reached its limit of {limit:,} cycles after {self.steps_done} of "
                    f"{steps} steps. Raise the limit, or simulate fewer steps."
                )
            self.advance(steps, limit)
            if progress:
                progress(self.cycle, self.steps_done)
        self.deliveries.close()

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
        loads = np.asarray(self._state.load)
        order = np.argsort(-loads, kind="stable")
        pairs = zip(self._link_ids[order].tolist(), loads[order].tolist())
        return [LinkLoad(*self._loaded.network.describe_link(link), load) for link, load in pairs]

    def timeline(self) -> list[Span]:
        return [
            span
            for k, ends in enumerate(self._finishes)
            for span in spans_of(self._loaded, k, ends)
        ]
