"""Follows every kernel's program, a whole transfer at a time, until steps come out evenly."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from codegen.estimate.contention import Contention
from codegen.estimate.transfers import Clock, Finish, Timing
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import Site
from wafer_model.program.kernel import Recv


@dataclass
class _Running:
    """A transfer that, as of the time `since`, needs `left` more cycles at full speed.

    It has no `finish` while the host only fills the queues towards a receiver that is not there.
    """

    finish: Finish | None
    since: float
    left: float
    delay: float = 0.0
    speed: float = 1.0
    event: int = 0

    def catch_up(self, now: float) -> None:
        elapsed = max(now - self.since, 0)
        self.left -= elapsed * self.speed
        self.delay += elapsed * (1 - self.speed)
        self.since = now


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
        self._active: set[int] = set()
        self._events: list[tuple[float, int, int]] = []
        self._numbers = itertools.count()
        self._now = 0.0
        # When each transfer last ran.
        self._ran = [(0.0, 0.0)] * len(timings)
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
        while any(self._step[k] < steps for k in self._watched):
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
                    self._reach(self._transfer_at[site], k)
                    return
                self._step_ends[k].append(float(np.max(self._clocks[k])))
            self._step[k] += self._action[k] == 0

    def _reach(self, t: int, k: int) -> None:
        (sender, receiver, _), timing = self._loaded.transfers[t], self._timings[t]
        if sender != receiver and t not in self._reached:
            self._reached.add(t)
            if timing.early and k == sender.kernel:
                start = max(float(np.max(self._clocks[k])), self._now)
                self._running[t] = _Running(None, start, timing.early)
                self._expect(t, start)
            return
        self._reached.discard(t)
        if t in self._running:
            self._end(t)
        finish = timing.finish(self._clocks[sender.kernel], self._clocks[receiver.kernel])
        # Lanes of one bus may share a link too.
        extra = max(self._contention.busiest[t] - timing.duration - 1, 0)
        # PEs that were done early have begun already, beside transfers that have ended since.
        begun = finish.end - timing.duration
        for other in sorted(self._contention.rivals[t]):
            low, high = self._ran[other]
            if (overlap := min(high, finish.end) - max(low, begun)) > 0:
                extra += overlap * (1 / self._contention.speeds(frozenset((t, other)))[t] - 1)
        start = max(begun, self._now)
        self._running[t] = _Running(finish, start, max(finish.end + extra - start, 0), extra)
        self._expect(t, start)

    def _expect(self, t: int, time: float) -> None:
        """Sets the time of a transfer's next event, its start or its end, in place of any other."""
        self._running[t].event = next(self._numbers)
        heapq.heappush(self._events, (time, self._running[t].event, t))

    def _next_event(self) -> None:
        time, event, t = heapq.heappop(self._events)
        if t in self._running and self._running[t].event == event:
            self._now = time
            if t in self._active:
                self._end(t)
            else:
                self._active.add(t)
                self._share_links(t)

    def _share_links(self, changed: int) -> None:
        for t, speed in self._contention.speeds_around(changed, self._active).items():
            running = self._running[t]
            if t == changed or speed != running.speed:
                running.catch_up(self._now)
                running.speed = speed
                self._expect(t, self._now + max(running.left, 0) / speed)

    def _end(self, t: int) -> None:
        done, (sender, receiver, _) = self._running.pop(t), self._loaded.transfers[t]
        done.catch_up(self._now)
        self._active.discard(t)
        self._share_links(t)
        if done.finish is None:
            self._clocks[sender.kernel] = self._clocks[sender.kernel] + done.delay
            return
        end = done.finish.end + done.delay
        self._ran[t] = (end - self._timings[t].duration, end)
        clocks = {sender.kernel: done.finish.sender, receiver.kernel: done.finish.receiver}
        for k, clock in clocks.items():
            self._clocks[k] = clock + done.delay
        for k in clocks:
            self._proceed(k)
