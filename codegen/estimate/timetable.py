"""Follows every kernel's program, a whole transfer at a time, until steps come out evenly."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from codegen.estimate.cells import Clock
from codegen.estimate.contention import Contention
from codegen.estimate.local import LocalTiming
from codegen.estimate.transfers import Finish, LaneTiming
from wafer_model.loader.ordering import flow_events
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import InstructionKey
from wafer_model.program.instructions import Next, Recv, Repeat, Send, Wait

# A repeat is followed for this many turns.
_REPEATS = 3


def _events(loaded: LoadedPhase, k: int) -> Iterator[tuple[int, int, bool]]:
    """An instruction, that of its flow or else its repeat's turn, and whether it waits."""
    kernel, flying = loaded.kernels[k], dict[str, int]()
    if not (kernel.repeats or kernel.on_host):
        yield from (event[:3] for event in flow_events(kernel))
        return
    for index, turn in loaded.trace(k, 1, _REPEATS):
        if isinstance(step := kernel.program[index], Repeat | Next):
            yield index, turn or 0, False
        elif isinstance(step, Wait) and step.token in flying:
            yield index, flying.pop(step.token), True
        elif isinstance(step, Send | Recv):
            yield index, index, False
            flying[step.token] = index
            if not step.token:
                yield index, index, True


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
    """`stolen` is what relaying others' lanes takes of each kernel's cells in a step."""

    def __init__(
        self,
        loaded: LoadedPhase,
        timings: Sequence[LaneTiming],
        local: Sequence[LocalTiming],
        contention: Contention,
        stolen: Sequence[Clock],
    ) -> None:
        self._loaded, self._timings, self._local, self._contention = (
            loaded,
            timings,
            local,
            contention,
        )
        self._stolen, self._clocks = stolen, [0 * clock for clock in stolen]
        self._transfer_at = {
            key: t for t, found in enumerate(loaded.transfers) for key in found[:2]
        }
        self._free = {t.bus: np.zeros(t.bus.lanes.size) for t in loaded.transfers}
        self._events_of = [list(_events(loaded, k)) for k in range(len(stolen))]
        # When the present turn of each repeat began.
        self._turn_began: dict[InstructionKey, float] = {}
        # For a send that outlasts the turns that were followed, the time of those left out.
        self._late: dict[InstructionKey, float] = {}
        self._position = [0] * len(stolen)
        self._step = [
            -max((getattr(step, "lead", 0) for step in kernel.program), default=0)
            for kernel in loaded.kernels
        ]
        # The clock at which an end started its transfer, and that at which it is done with it.
        self._started: dict[InstructionKey, Clock] = {}
        self._done: dict[InstructionKey, Clock] = {}
        self._waiting: set[InstructionKey] = set()
        self._running: dict[int, _Running] = {}
        self._active: set[int] = set()
        self._events: list[tuple[float, int, int]] = []
        self._numbers = itertools.count()
        self._now = 0.0
        # When each transfer last ran.
        self._ran = [(0.0, 0.0)] * len(timings)
        self._step_ends: list[list[float]] = [[] for _ in stolen]

    def output_times(self, steps: int) -> list[float]:
        """When each of the first `steps` steps has come out."""
        self._steps, drains = steps, self._loaded.drains
        for k in range(len(self._clocks)):
            self._proceed(k)
        while any(self._step[k] < steps for k in drains):
            self._next_event()
        return [max(self._step_ends[k][step] for k in drains) for step in range(steps)]

    def _proceed(self, k: int) -> None:
        """Runs a kernel until it has to wait for a transfer."""
        events, program, local = self._events_of[k], self._loaded.kernels[k].program, self._local[k]
        while events or self._step[k] < self._steps:
            position, begun = self._position[k], self._step[k] >= 0
            index, flow, waits = (
                events[position] if position < len(events) else (len(program), 0, False)
            )
            key = k, flow
            if begun and not (waits and key in self._waiting):
                after = events[position - 1][0] if position else -1
                self._clocks[k] = local.run(after, index, self._clocks[k])
            if position == len(events):
                if begun:
                    self._step_ends[k].append(float(self._clocks[k].max()))
                self._clocks[k] = self._clocks[k] + self._stolen[k]
                self._step[k], self._position[k] = self._step[k] + 1, 0
                continue
            if isinstance(program[index], Repeat | Next):
                self._turn(k, index, flow)
                self._position[k] += 1
                continue
            if waits and key in self._started:
                self._waiting.add(key)
                return
            if waits and key in self._done:
                self._waiting.discard(key)
                clock = np.maximum(self._clocks[k], self._done.pop(key) + self._late.pop(key, 0))
                self._clocks[k] = clock if index != flow else local.after(flow, clock)
            elif not waits and self._step[k] + getattr(program[flow], "lead", 0) >= 0:
                self._start(key)
            self._position[k] += 1

    def _turn(self, k: int, index: int, turn: int) -> None:
        """The last turn that is followed stands for those that are left out."""
        kernel = self._loaded.kernels[k]
        key = k, kernel.nests[index][-1]
        clock = self._clocks[k] = self._local[k].after(index, self._clocks[k])
        if index == key[1]:
            self._turn_began[key] = float(clock.max())
        elif turn == _REPEATS - 1:
            skipped = kernel.turns_around(index)[-1] - _REPEATS
            cycles = skipped * float(clock.max() - self._turn_began[key])
            self._clocks[k] = clock + cycles
            for sender, _, _ in self._loaded.transfers:
                if sender[0] == k and kernel.nests[sender[1]] == kernel.nests[index]:
                    self._late[sender] = cycles * (sender in self._started or sender in self._done)

    def _start(self, key: InstructionKey) -> None:
        (k, index), t = key, self._transfer_at[key]
        transfer, timing = self._loaded.transfers[t], self._timings[t]
        sender, receiver, bus = transfer
        self._started[key] = self._clocks[k] = self._clocks[k] + self._loaded.setup_cycles(
            transfer, key
        )
        if getattr(self._loaded.kernels[k].program[index], "token", ""):
            self._clocks[k] = self._local[k].after(
                index, self._clocks[k] + timing.moved[key != sender]
            )
        if not (sender in self._started and receiver in self._started):
            if timing.early and key == sender:
                start = max(float(np.max(self._clocks[k])), self._now)
                self._running[t] = _Running(None, start, timing.early)
                self._expect(t, start)
            return
        if t in self._running:
            self._end(t)
        finish = timing.finish(self._started[sender], self._started[receiver], self._free[bus])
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
            self._started[sender] = self._started[sender] + done.delay
            return
        end = done.finish.end + done.delay
        self._ran[t] = (end - self._timings[t].duration, end)
        ends = {sender: done.finish.sender, receiver: done.finish.receiver}
        for key, clock in ends.items():
            self._done[key] = clock + done.delay
            del self._started[key]
        for key in [key for key in ends if key in self._waiting]:
            self._proceed(key[0])
