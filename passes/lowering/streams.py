"""Keeps the I/O channels busy while a streamed step computes.

Weights are asked for before they are needed, and gradients leave while the next are made. Each
direction has one transfer in flight, and weights keep their order.
"""

import bisect
from collections import deque
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from passes.lowering.allocate import free_bytes
from wafer_model import costs
from wafer_model.loader.checks.overlap import Usage
from wafer_model.program.instructions import (
    Instruction,
    Recv,
    ReducingCollective,
    Repeat,
    Send,
    Wait,
)
from wafer_model.program.kernel import Kernel
from wafer_model.target import Target

_IN, _OUT = "weights", "gradients"
# A transfer is awaited, so that the next can start, if that takes this share of what it hides.
_WORTH_WAITING = 0.25
# Instructions that an overlay keeps for a transfer that moves into it, and for those in flight.
_WITH_WAITS = 4


class _Flight(NamedTuple):
    instruction: int
    ends: float


class Room(NamedTuple):
    """Buffers that last longer may take `share` of the memory that is free. An overlay holds
    `longest` instructions, and `spare` more transfers can run beside each, on colors that its
    entry in `usages` leaves free."""

    share: float
    longest: float
    spare: np.ndarray
    usages: Sequence[Usage]


class Streams:
    """`cycles` is each flow's time, and `with_host` names those to or from the host. Gradients
    leave `shortest_first`, or else in order. The result is `kernel`, idle for `waits`."""

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        cycles: Mapping[str, int],
        with_host: Set[str],
        room: Room,
        shortest_first: bool,
    ) -> None:
        self._kernel, self._program, self._target = kernel, kernel.program, target
        self._room, self._loads = room, [*kernel.overlays(), len(kernel.program)]
        self._free = room.share * free_bytes(kernel, target)
        self._flows = [cycles.get(getattr(step, "flow", ""), 0) for step in kernel.program]
        self._local = costs.lockstep_cycles(target, kernel)
        self._streams = {
            index
            for index, step in enumerate(kernel.program)
            if isinstance(step, Send | Recv) and step.flow in with_host
            if isinstance(step, Send) or not (step.spread or step.code)
        }
        self._shortest_first, self.waits = shortest_first, 0.0
        program = self._scheduled(range(len(self._program)))
        self.kernel = kernel.with_contents(kernel.buffers, program)

    def _pieces(self, body: range) -> list[range]:
        """Each instruction alone, but a repeat whole, and a loop with the waits after it."""
        kernel, pieces = self._kernel, [range(body.start, body.start)]
        while (start := pieces[-1].stop) < body.stop:
            stop = 1 + kernel.repeats.get(start, kernel.loops.get(start, start))
            while stop < body.stop and isinstance(self._program[stop], Wait):
                stop += 1
            pieces.append(range(start, stop))
        return pieces[1:]

    def _cycles(self, piece: range, times: int) -> float:
        flows = (self._flows[i] * self._kernel.times(i) for i in piece if i not in self._streams)
        return (sum(flows) + sum(self._local[i] for i in piece)) / times

    def _bytes(self, index: int) -> int:
        step = self._program[index]
        return self._kernel.by_name[(step.reads + step.writes)[0]].bytes_per_pe

    def _blocks(self, piece: range, index: int) -> bool:
        """Whether a piece cannot run while this transfer is under way."""
        stream, usages = self._program[index], self._room.usages
        assert isinstance(stream, Send | Recv)
        for at, step in zip(piece, self._program[piece.start : piece.stop]):
            if isinstance(stream, Recv) and stream.buffer in map(self._kernel.storage, step.reads):
                return True
            if at in self._streams and len(piece) == 1:
                continue
            end = step.own if isinstance(step, Recv) and isinstance(stream, Send) else step
            if at in self._streams and type(end) is type(stream):
                return True
            if usages[at].colors_shared_with(usages[index]):
                return True
            changed = step.writes + step.reads * isinstance(step, ReducingCollective)
            if stream.buffer in map(self._kernel.storage, changed):
                return True
        return False

    def _has_room(self, found: list[Instruction], at: int) -> bool:
        """Whether the overlay can take one more transfer and its waits, after these steps."""
        number = bisect.bisect(self._loads, at)
        start, stop = self._loads[number - 1 : number + 1]
        loads = (n for n, step in enumerate(found) if getattr(step, "code", False))
        used = len(found) - max(loads, default=len(found) + start - at)
        to_come = stop - at + len(self._streams.intersection(range(at, stop)))
        return used + to_come + _WITH_WAITS <= self._room.longest

    def _last_gradient(self, streams: list[int], pieces: list[range], times: int) -> int | None:
        """The longest of those after which the turn has too little work left to hide them."""
        sends = [i for i in streams if isinstance(self._program[i], Send)]
        cycles = [(piece.start, self._cycles(piece, times)) for piece in pieces]
        late = (i for i in sends if 2 * sum(n for at, n in cycles if at > i) < self._flows[i])
        return max([*late, *sends[-1:]], key=self._flows.__getitem__, default=None)

    def _scheduled(self, body: range) -> list[Instruction]:
        pieces, times = self._pieces(body), self._kernel.times(body.start - 1) if body.start else 1
        streams = [x.start for x in pieces if x.start in self._streams]
        queues = {
            _IN: deque(i for i in streams if isinstance(self._program[i], Recv)),
            _OUT: deque[int](),
        }
        flying: dict[str, _Flight] = {}
        found: list[Instruction] = []
        now = 0.0
        # A turn's last gradient leaves during the next turn, if there is room for it.
        last = self._last_gradient(streams, pieces, times)
        if last and body.start and self._free[body.start : last].min() >= self._bytes(last):
            flying[_OUT] = _Flight(last, self._flows[last])
        outlasts = _OUT in flying
        streams_end = max((i for i in streams if isinstance(self._program[i], Send)), default=0)

        def wait(token: str) -> None:
            nonlocal now
            if flight := flying.pop(token, None):
                found.append(Wait(token))
                self.waits += times * max(flight.ends - now, 0)
                now = max(now, flight.ends)

        def start(token: str) -> None:
            nonlocal now
            wait(token)
            if token == _OUT:
                queues[token] = deque(
                    sorted(
                        queues[token],
                        key=lambda i: (i == last, self._flows[i] * self._shortest_first),
                    )
                )
            step = self._program[index := queues[token].popleft()]
            found.append(replace(step, token=token))
            flying[token] = _Flight(index, now + self._flows[index])
            # A core hears every word of its channel.
            now += (token == _IN) * self._flows[index] / self._target.io_cycles_per_word

        def flush_sends() -> None:
            while queues[_OUT]:
                start(_OUT)
            wait(_OUT)

        def sends() -> list[int]:
            return [*([flying[_OUT].instruction] if _OUT in flying else []), *queues[_OUT]]

        def may_fetch(number: int) -> bool:
            index, at = queues[_IN][0], pieces[number].start
            between = (piece for piece in pieces[number:] if piece.start < index)
            fits = self._free[at:index].min() >= self._bytes(index) + sum(map(self._bytes, sends()))
            return bool(fits) and not any(self._blocks(piece, index) for piece in between)

        def is_worth_starting(token: str, hidden_by: float, most: int) -> bool:
            if not queues[token] or len({token, *flying}) > most:
                return False
            left = flying[token].ends - now if token in flying else 0
            return left <= _WORTH_WAITING * min(
                hidden_by, sum(self._flows[i] for i in queues[token])
            )

        for number, piece in enumerate(pieces):
            step, cycles = self._program[piece.start], self._cycles(piece, times)
            if piece.start in streams and isinstance(step, Send):
                queues[_OUT].append(piece.start)
                continue
            if piece.start in streams:
                if piece.start in queues[_IN]:
                    start(_IN)
                if _IN in flying and flying[_IN].instruction == piece.start:
                    wait(_IN)
                continue
            room = self._free[piece.start : piece.stop].min()
            if (
                any(self._blocks(piece, i) for i in sends())
                or sum(map(self._bytes, sends())) > room
            ):
                flush_sends()
            most = self._room.spare[piece.start : piece.stop].min()
            for token in sorted(flying, key=lambda token: flying[token].ends)[
                : max(len(flying) - most, 0)
            ]:
                wait(token)
            # Code comes before anything else.
            while not getattr(step, "code", False) and self._has_room(found, piece.start):
                held_back = list(queues[_OUT]) == [last] and piece.start < streams_end
                if not held_back and is_worth_starting(_OUT, cycles, most):
                    start(_OUT)
                elif is_worth_starting(_IN, cycles, most) and may_fetch(number):
                    self._free[piece.start : queues[_IN][0]] -= self._bytes(queues[_IN][0])
                    start(_IN)
                else:
                    break
            if _OUT in flying and flying[_OUT].ends <= now:
                wait(_OUT)
            self._free[piece.start : piece.stop] -= sum(map(self._bytes, sends()))
            if isinstance(step, Repeat):
                end = self._kernel.repeats[piece.start]
                inside = self._scheduled(range(piece.start + 1, end))
                found += [step, *inside, *self._program[end : piece.stop]]
                last_out = [x for x in inside if getattr(x, "token", "") == _OUT][-1:]
                found += [Wait(_OUT) for x in last_out if isinstance(x, Send)]
            else:
                found += self._program[piece.start : piece.stop]
            now += cycles
        while queues[_OUT]:
            start(_OUT)
        if not outlasts:
            wait(_OUT)
        return found


def in_order_of(port: Kernel, kernels: Sequence[Kernel]) -> Kernel:
    """A host port that serves its flows in the order in which these kernels start them."""
    flows = (getattr(step, "flow", "") for kernel in kernels for step in kernel.program)
    places = {flow: place for place, flow in enumerate(flows)}
    program = sorted(port.program, key=lambda step: places[getattr(step, "flow", "")])
    return port.with_contents(port.buffers, program)
