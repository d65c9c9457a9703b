"""When each PE finishes a transfer, given when each is ready, if nothing else uses its links."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import Transfer
from wafer_model.program.kernel import ChainReduce

# A kernel's clock: one time for each PE, row by row, or a single time for them all.
Clock = Any


class Finish(NamedTuple):
    """Both kernels' clocks afterwards, and when the last word passes the lanes' hubs."""

    sender: Clock
    receiver: Clock
    end: float


class Timing(Protocol):
    """`duration` is the longest lane's time; an I/O channel can do `early` of it before the
    receivers are ready, into the queues on the way."""

    duration: float
    early: float

    def finish(self, sender: Clock, receiver: Clock) -> Finish: ...


class LaneTiming:
    """Words pass a lane's hub one a cycle, as soon as their sender and every receiver allow.

    A queue holds two wavelets and a hop takes a cycle. So a PE h hops from the hub is h cycles
    ahead of it or behind it, and the 2h words between them need not wait for the other end.
    """

    def __init__(self, loaded: LoadedPhase, transfer: Transfer) -> None:
        network, target, bus = loaded.network, loaded.target, transfer.bus
        stream = loaded.actions[transfer.sender.kernel][transfer.sender.action].send
        assert stream is not None
        from_host, to_host = (loaded.kernels[site.kernel].on_host for site in transfer[:2])
        pace = target.io_cycles_per_word if from_host or to_host else 1
        self._same = transfer.sender == transfer.receiver
        self._senders, self._receivers, self._starts = (
            bus.lanes.senders,
            bus.receivers,
            bus.lanes.starts[:-1],
        )
        self._lane = np.repeat(np.arange(bus.lanes.size), np.diff(bus.lanes.starts))
        self._listens = bus.lanes.listens.ravel()[bus.receivers]
        self._to_hub = network.hops[len(network) + bus.sender_ends] + target.ramp_cycles
        self._from_hub = (
            network.hops[network.receivers.node[bus.receiver_ends]] + target.ramp_cycles
        )
        words = stream.words.ravel()[self._senders]
        self._own = words + 1
        # A marker that is absorbed while its router waits for its turn costs the lane nothing.
        slots = (words + (words > 1)) * pace if pace == 1 else words * pace
        last = bus.lanes.starts[1:] - 1
        slots[last] = self._own[last] * pace
        through = np.cumsum(slots)
        self._through = through - (through - slots)[self._starts][self._lane]
        self._before = self._through - slots
        self._total = self._through[last]
        self._heard = (np.add.reduceat(words, self._starts) + 1)[self._listens]
        # Queues before or after a slow channel fill up, and are then used at full speed.
        past_channel = (
            self._to_hub[self._starts][self._listens] - target.ramp_cycles + self._from_hub
        )
        room = past_channel if from_host else self._from_hub
        self._head_start = np.where(
            self._heard > 2 * room, self._from_hub + 2 * room * (pace - 1) * from_host, np.inf
        )
        waits = (self._own > 2 * target.ramp_cycles) & (
            self._through > 2 * self._to_hub * (pace if to_host else 1)
        )
        self._leaves_early = np.where(
            waits, self._to_hub * (2 * pace - 1 if to_host else 1), np.inf
        )
        self.early = float(np.minimum(self._heard, 2 * room).min() * pace * from_host)
        self._order = np.argsort(self._listens, kind="stable")
        self._first_listener = np.searchsorted(
            self._listens[self._order], np.arange(bus.lanes.size)
        )
        self._last, self.duration = last, float(self._total.max())
        self._free = np.zeros(bus.lanes.size)

    def finish(self, sender: Clock, receiver: Clock) -> Finish:
        sends, hears = sender[self._senders], receiver[self._receivers]
        opens = np.maximum.reduceat((hears - self._head_start)[self._order], self._first_listener)
        # Lifting each lane above the one before restarts the running maximum in each.
        earliest = np.maximum(
            sends + self._to_hub - self._before, np.maximum(opens, self._free)[self._lane]
        )
        lift = self._lane * (np.ptp(earliest) + 1)
        passed = np.maximum.accumulate(earliest + lift) - lift + self._through
        self._free = passed[self._last]
        sender = sender.copy()
        receiver = sender if self._same else receiver.copy()
        sender[self._senders] = np.maximum(sends + self._own, passed - self._leaves_early)
        arrived = np.maximum(self._free[self._listens] + self._from_hub, hears + self._heard)
        receiver[self._receivers] = np.maximum(receiver[self._receivers], arrived)
        return Finish(sender, receiver, float(self._free.max()))


class ChainTiming:
    """B words down a chain of P PEs take B + (2 * ramp + 2) * (P - 1) cycles."""

    def __init__(self, loaded: LoadedPhase, transfer: Transfer) -> None:
        k, a = transfer.sender
        action, kernel = loaded.actions[k][a], loaded.kernels[k]
        step = kernel.program[action.instruction]
        assert isinstance(step, ChainReduce) and action.recv is not None
        self._grid, self._along_x = kernel.grid, step.axis == "x"
        self._words = self._lines(action.recv.words)[:, :1] + 1
        self._lag = (2 * loaded.target.ramp_cycles + 2) * np.arange(kernel.grid.length(step.axis))
        self.duration, self.early = float(self._words.max()), 0.0

    def _lines(self, array: np.ndarray) -> np.ndarray:
        return array if self._along_x else array.T

    def finish(self, sender: Clock, receiver: Clock) -> Finish:
        ready = self._lines(sender.reshape(self._grid)) + self._lag
        starts = np.maximum.accumulate(ready[:, ::-1], 1)[:, ::-1]
        starts = np.where(self._words > 2 * self._lag, starts[:, :1], starts) - self._lag
        clock = self._lines(starts + self._words).ravel()
        return Finish(clock, clock, float(clock.max()))


class LumpedTiming:
    """A transfer between kernels that each have one clock, which is quicker to follow."""

    def __init__(self, timing: Timing, senders: int, receivers: int) -> None:
        found = timing.finish(np.zeros(senders), np.zeros(receivers))
        self.duration, self.early = timing.duration, timing.early
        self.alone = Finish(float(found.sender.max()), float(found.receiver.max()), found.end)

    def finish(self, sender: Clock, receiver: Clock) -> Finish:
        start = max(sender, receiver)
        return Finish(*(start + time for time in self.alone))


def timing_of(loaded: LoadedPhase, transfer: Transfer) -> Timing:
    relay = loaded.actions[transfer.sender.kernel][transfer.sender.action].relay
    return (ChainTiming if relay else LaneTiming)(loaded, transfer)
