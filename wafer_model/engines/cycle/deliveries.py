"""The record of which wavelets reached which core, and a post that delivers just those.

No timing depends on a value, so a wavelet in the loop carries the id of its word. The PEs then
compute, and each receive gets the words whose ids its router delivered, in that order.
"""

import numpy as np

from wafer_model.engines.cycle.machine import Machine, first_cores
from wafer_model.phase import LoadedPhase


class Deliveries:
    """Each core's ids, as runs of consecutive ones."""

    def __init__(self) -> None:
        self._chunks: list[np.ndarray] = [np.zeros((3, 0), np.int32)]

    def add(self, new_run: np.ndarray, total: np.ndarray) -> None:
        """`new_run[cycle, core]` is a run's first id, or negative; `total` words precede it."""
        spots = np.flatnonzero(new_run >= 0)
        columns = [spots % new_run.shape[1], new_run.ravel()[spots], total.ravel()[spots]]
        self._chunks.append(np.array(columns, np.int32))

    def close(self, totals: np.ndarray) -> None:
        """Lays all cores' runs end to end, given how many words each heard."""
        cores, first, before = np.hstack(self._chunks)
        order = np.argsort(cores, kind="stable")
        self._bounds = np.append(0, np.cumsum(totals, dtype=np.int64))
        starts = (self._bounds[cores] + before)[order]
        self._ends, self._shifts = np.append(starts[1:], self._bounds[-1]), first[order] - starts

    def ids(self, core: int, start: int = 0, count: int | None = None) -> np.ndarray:
        """`count` of the ids that a core heard, from its `start`-th on."""
        low, high = self._bounds[core] + start, self._bounds[core + 1]
        positions = np.arange(low, high if count is None else min(low + count, high))
        if not len(positions):
            return positions
        first, last = np.searchsorted(self._ends, positions[[0, -1]], "right")
        lengths = np.diff(self._ends[first:last], prepend=low, append=positions[-1] + 1)
        return positions + np.repeat(self._shifts[first : last + 1], lengths)


class DeliveredPost:
    def __init__(self, loaded: LoadedPhase, machine: Machine, deliveries: Deliveries) -> None:
        self._deliveries, self._first_core = deliveries, first_cores(loaded.kernels).tolist()
        self._words = np.zeros(int(machine.id_count.sum()), np.uint32)
        self._ring: dict[tuple[int, int], list[int]] = {}
        self._spans: dict[tuple[int, int], list[int]] = {}
        self._taken: dict[tuple[int, int], int] = {}
        used = machine.id_count > 1
        columns = (
            machine.sender_core,
            loaded.network.senders.color,
            machine.first_id,
            machine.id_count,
        )
        for core, color, first, count in zip(*(column[used].tolist() for column in columns)):
            self._ring[core, color] = [first, count, 0]
        self._loaded = loaded

    def put(self, kernel: int, pe: int, color: int, words: np.ndarray) -> None:
        if len(words):
            ring = self._ring[self._first_core[kernel] + pe, color]
            first, count, used = ring
            self._words[first + used : first + used + len(words)] = words
            ring[2] = (used + len(words)) % count

    def _starts(self, kernel: int, pe: int, step: int) -> list[int]:
        """Where each receive of a step begins among the ids that a core heard."""
        actions = self._loaded.actions[kernel]
        heard = [(a.lead, int(a.recv.words.flat[pe])) for a in actions if a.recv]
        heard = [(lead, words) for lead, words in heard if words >= 0]
        starts = []
        for position, (lead, _) in enumerate(heard):
            # That step's words came in the round `lead` earlier.
            rounds = (step - lead + other + (i < position) for i, (other, _) in enumerate(heard))
            starts.append(sum(max(n, 0) * words for n, (_, words) in zip(rounds, heard)))
        return starts[::-1]

    def take(self, kernel: int, pe: int, color: int, count: int) -> np.ndarray:
        key = (kernel, pe)
        if not self._spans.get(key):
            self._taken[key] = self._taken.get(key, -1) + 1
            self._spans[key] = self._starts(kernel, pe, self._taken[key])
        start = self._spans[key].pop()
        return self._words[self._deliveries.ids(self._first_core[kernel] + pe, start, count)]
