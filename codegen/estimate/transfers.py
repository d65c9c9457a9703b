"""When each cell finishes a flow, given when each is ready, if nothing else uses its links."""

from typing import NamedTuple

import numpy as np

from codegen.estimate.cells import Cells, Clock
from wafer_model import costs
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import Transfer


class Finish(NamedTuple):
    """Both kernels' clocks afterwards, and when the last word passes the lanes' hubs."""

    sender: Clock
    receiver: Clock
    end: float


def _by_cell(lanes: np.ndarray, cells: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    """For the PEs that share a lane and a cell: those two, and the largest of each column.

    They come in order of lane and then of the first column.
    """
    size = int(cells.max()) + 1
    keys = lanes * size + cells
    used = np.flatnonzero(np.bincount(keys))
    found = list(np.divmod(used, size))
    for column in columns:
        table = np.full(used[-1] + 1, -np.inf)
        np.maximum.at(table, keys, column.astype(float))
        found.append(table[used])
    order = np.lexsort((found[2], found[0]))
    return [column[order] for column in found]


class LaneTiming:
    """Words pass a lane's hub one a cycle, as soon as their sender and every receiver allow.

    A queue holds two wavelets and a hop takes a cycle. So a PE h hops from the hub is h cycles
    ahead of it or behind it, and the 2h words between them need not wait for the other end.
    `duration` is the longest lane's time; an I/O channel can do `early` of it before the receivers
    are ready, into the queues on the way. `moved` are the words of each end's cells.
    """

    def __init__(self, loaded: LoadedPhase, transfer: Transfer, cells: tuple[Cells, Cells]) -> None:
        network, target, bus = loaded.network, loaded.target, transfer.bus
        source, sink = (loaded.kernels[k] for k, _ in transfer[:2])
        from_host, to_host, self._same = source.on_host, sink.on_host, source is sink
        relayed = np.isin(bus.network_lanes, loaded.relays.within(sink).lanes).any()
        pace = (
            target.io_cycles_per_word
            if from_host or to_host
            else costs.corner_pace(target) ** relayed
        )
        senders, starts, listens = (
            bus.lanes.senders,
            bus.lanes.starts[:-1],
            bus.lanes.listens.ravel(),
        )
        lane = np.repeat(np.arange(bus.lanes.size), np.diff(bus.lanes.starts))
        to_hub = network.hops[len(network) + bus.sender_ends] + target.ramp_cycles
        from_hub = network.hops[network.receivers.node[bus.receiver_ends]] + target.ramp_cycles
        from_hub = from_hub + (not target.color_swap) * (2 * target.ramp_cycles + 1)
        words = loaded.sent_words(transfer).ravel()[senders].astype(np.int64)
        own, last = words + 1, bus.lanes.starts[1:] - 1
        # A marker that is absorbed while its router waits for its turn costs the lane nothing.
        slots = words + (words > 1) if pace == 1 else words * pace
        slots[last] = own[last] * pace
        through = np.cumsum(slots)
        through -= (through - slots)[starts][lane]
        heard = (np.add.reduceat(words, starts) + 1)[listens]
        # Queues before or after a slow channel fill up, and are then used at full speed.
        room = from_hub + (to_hub[starts][listens] - target.ramp_cycles) * from_host
        head_start = np.where(
            heard > 2 * room, from_hub + 2 * room * (pace - 1) * from_host, np.inf
        )
        waits = (own > 2 * target.ramp_cycles + 2) & (
            through > 2 * to_hub * (pace if to_host else 1)
        )
        leaves_early = np.where(waits, to_hub * (2 * pace - 1 if to_host else 1), np.inf)
        self.early = float(np.minimum(heard, 2 * room).min() * pace * from_host)
        self._totals, self.duration = through[last], float(through[last].max())
        columns = through, to_hub - through + slots, own, through - leaves_early
        self._senders = _by_cell(lane, cells[0].of(senders), *columns)
        everyone = np.arange(len(listens))
        self._receivers = _by_cell(listens, cells[1].of(everyone), from_hub, -head_start, heard)
        lanes = np.arange(bus.lanes.size)
        self._last = np.searchsorted(self._senders[0], lanes, "right") - 1
        self._first_listener = np.searchsorted(self._receivers[0], lanes)
        self.moved = cells[0].largest(senders, own), cells[1].largest(everyone, heard)
        self.lanes = bus.lanes.size

    def finish(self, sender: Clock, receiver: Clock, free: np.ndarray) -> Finish:
        """`free` is when each lane's last use ended, and is brought up to date."""
        lane, cell, _, lag, own, leaves = self._senders
        listens, listener, from_hub, opens_after, heard = self._receivers
        sends, hears = sender.ravel()[cell], receiver.ravel()[listener]
        opens = np.maximum.reduceat(hears + opens_after, self._first_listener)
        earliest = np.maximum(sends + lag, np.maximum(opens, free)[lane])
        # Lifting each lane above the one before restarts the running maximum in each.
        lift = lane * (np.ptp(earliest) + 1)
        begun = np.maximum.accumulate(earliest + lift) - lift
        free[:] = begun[self._last] + self._totals
        sender = sender.copy()
        receiver = sender if self._same else receiver.copy()
        np.maximum.at(sender.ravel(), cell, np.maximum(sends + own, begun + leaves))
        np.maximum.at(
            receiver.ravel(), listener, np.maximum(free[listens] + from_hub, hears + heard)
        )
        return Finish(sender, receiver, float(free.max()))


def lane_timings(loaded: LoadedPhase, cells: list[Cells]) -> list[LaneTiming]:
    """One for each transfer. Those that move alike tensors on one bus share theirs."""
    known: dict[tuple[object, ...], LaneTiming] = {}
    found = []
    for transfer in loaded.transfers:
        key = transfer.bus, hash(loaded.sent_words(transfer).tobytes())
        if key not in known:
            known[key] = LaneTiming(
                loaded, transfer, (cells[transfer.sender[0]], cells[transfer.receiver[0]])
            )
        found.append(known[key])
    return found
