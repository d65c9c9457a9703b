"""The record of which wavelets reached which core, and a transport that delivers just those.

No timing depends on a value, so a wavelet in the loop carries the id of its word. The PEs then
compute, and each receive gets the words whose ids its router delivered, in that order.
"""

import numpy as np

from wafer_model.engines.cycle.microcode import Aliases, Microcode
from wafer_model.engines.tiles.transport import Transport
from wafer_model.loader.phase import LoadedPhase


class Deliveries:
    """The ids that each of the network's receivers heard, as runs of consecutive ones."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = [np.zeros((0, 3), np.int32)]

    def add(self, runs: np.ndarray) -> None:
        """Each row is a receiver, a run's first id, and the words that it heard before."""
        self._runs.append(runs.copy())

    def close(self, totals: np.ndarray) -> None:
        """Lays all receivers' runs end to end, given how many words each heard."""
        ends, first, before = np.vstack(self._runs).T
        order = np.argsort(ends, kind="stable")
        self._bounds = np.append(0, np.cumsum(totals, dtype=np.int64))
        starts = (self._bounds[ends] + before)[order]
        self._ends, self._shifts = np.append(starts[1:], self._bounds[-1]), first[order] - starts

    def ids(self, end: int, start: int = 0, count: int | None = None) -> np.ndarray:
        """`count` of the ids that a receiver heard, from its `start`-th on."""
        low, high = self._bounds[end] + start, self._bounds[end + 1]
        positions = np.arange(low, high if count is None else min(low + count, high))
        if not len(positions):
            return positions
        first, last = np.searchsorted(self._ends, positions[[0, -1]], "right")
        if first == last:
            return positions + self._shifts[first]
        lengths = np.diff(self._ends[first:last], prepend=low, append=positions[-1] + 1)
        return positions + np.repeat(self._shifts[first : last + 1], lengths)


class SimulatedTransport(Transport):
    def __init__(
        self, loaded: LoadedPhase, code: Microcode, aliases: Aliases, deliveries: Deliveries
    ) -> None:
        super().__init__(loaded)
        self._deliveries, self._words = deliveries, np.zeros(int(code.id_count.sum()), np.uint32)
        self._rings = list(zip(code.first_id.tolist(), code.id_count.tolist()))
        self._sent, self._heard = [0] * len(code.senders), [0] * len(code.receivers)
        self._aliases = aliases

    def _end(self, k: int, pe: int, color: int, lead: int, sends: bool) -> int:
        first = self._aliases.get((k, lead, color, sends))
        return super()._end(k, pe, color, lead, sends) if first is None else first + pe

    def _put(self, end: int, words: np.ndarray) -> None:
        first, count = self._rings[end]
        self._words[first + (self._sent[end] + np.arange(len(words))) % count] = words
        self._sent[end] += len(words)

    def _take(self, end: int, count: int, kept: range) -> np.ndarray:
        self._heard[end] += len(kept)
        return self._words[self._deliveries.ids(end, self._heard[end] - len(kept), len(kept))]
