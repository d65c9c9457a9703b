"""Follows every kernel's program, a whole transfer at a time, until steps come out evenly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from codegen.estimate.contention import Contention
from codegen.estimate.transfers import Clock, Finish, Timing
from wafer_model.phase import LoadedPhase
from wafer_model.program import Recv
from wafer_model.wiring import Site


@dataclass
class _Running:
    """A transfer that both ends have reached. It needs `left` more cycles at full speed."""

    finish: Finish
    start: float
    left: float
    delay: float = 0.0


class Timetable:
    def __init__(
        self,
        loaded: LoadedPhase,
        timings: Sequence[Timing],
        contention: Contention,
        clocks: list[Clock],
    ) -> None:
        self._loaded, self._timings, self._contention, self._clocks = (
            loaded,
            timings,
            contention,
            clocks,
        )
        self._transfer_at = {
            site: t for t, found in enumerate(loaded.transfers) for site in found[:2]
        }
        self._action = [0] * len(clocks)
        self._step = [-max(action.lead for action in actions) for actions in loaded.actions]
        self._reached: set[int] = set()
        self._running: dict[int, _Running] = {}
        self._now = 0.0
        self._step_ends: list[list[float]] = [[] for _ in clocks]
        kernels = loaded.kernels
        drains = [
            k
            for k, kernel in enumerate(kernels)
            if kernel.on_host and isinstance(kernel.program[0], Recv)
        ]
        self._watched = drains or list(range(len(kernels)))

    def output_times(self, steps: int) -> list[float]:
        """When each of the first `steps` steps has come out."""
        self._steps = steps
        for k in range(len(self._clocks)):
            self._proceed(k)
        while self._running and any(self._step[k] < steps for k in self._watched):
            self._next_event()
        return [max(self._step_ends[k][step] for k in self._watched) for step in range(steps)]

    def _proceed(self, k: int) -> None:
        """Runs a kernel up to its next transfer."""
        actions = self._loaded.actions[k]
        while len(actions) > 1 or self._step[k] < self._steps:
            site, action = Site(k, self._action[k]), actions[self._action[k]]
            self._action[k] = (site.action + 1) % len(actions)
            if self._step[k] + action.lead >= 0:
                self._clocks[k] = self._clocks[k] + action.delay
                if site in self._transfer_at:
                    self._reach(self._transfer_at[site])
                    return
                self._step_ends[k].append(float(np.max(self._clocks[k])))
            self._step[k] += self._action[k] == 0

    def _reach(self, t: int) -> None:
        sender, receiver, _ = self._loaded.transfers[t]
        if sender != receiver and t not in self._reached:
            self._reached.add(t)
            return
        self._reached.discard(t)
        timing = self._timings[t]
        finish = timing.finish(self._clocks[sender.kernel], self._clocks[receiver.kernel])
        # Lanes of one bus may share a link too.
        extra = max(self._contention.busiest[t] - timing.duration - 1, 0)
        start = max(finish.end - timing.duration, self._now)
        self._running[t] = _Running(finish, start, max(finish.end + extra - start, 0), extra)

    def _next_event(self) -> None:
        """Moves on to when a transfer starts or ends. Those that share links share their speed."""
        active = {t for t, running in self._running.items() if running.start <= self._now}
        rivals = self._contention.rivals
        slowness = {
            t: 1 + sum(rivals[t][u] for u in sorted(rivals[t].keys() & active)) for t in active
        }
        then, first = min(
            (self._now + running.left * slowness[t] if t in active else running.start, t)
            for t, running in self._running.items()
        )
        for t in active:
            progress = (then - self._now) / slowness[t]
            self._running[t].left = max(self._running[t].left - progress, 0)
            self._running[t].delay += then - self._now - progress
        self._now = then
        if first in active:
            done = self._running.pop(first)
            sender, receiver, _ = self._loaded.transfers[first]
            clocks = {sender.kernel: done.finish.sender, receiver.kernel: done.finish.receiver}
            for k, clock in clocks.items():
                self._clocks[k] = clock + done.delay
            for k in clocks:
                self._proceed(k)
