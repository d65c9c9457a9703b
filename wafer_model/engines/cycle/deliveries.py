"""The record of which wavelets reached which core, and a post that delivers just those.

No timing depends on a value, so a wavelet in the loop carries the id of its word. The PEs then
compute, and each receive gets the words whose ids its router delivered, in that order.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from wafer_model.engines.cycle.machine import Machine, first_cores
from wafer_model.loader.actions import ABSENT, Stream
from wafer_model.loader.phase import LoadedPhase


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


def _starts(streams: Iterable[tuple[int, Stream]], pe: int) -> Iterator[int]:
    """Where each of a PE's transfers begins among all their words, for step after step.

    The transfers come with their leads: a step's words move in the round that much earlier.
    """
    moved = [(lead, n) for lead, stream in streams if (n := int(stream.words.flat[pe])) != ABSENT]
    for step in itertools.count():
        for position, (lead, _) in enumerate(moved):
            rounds = (step - lead + other + (i < position) for i, (other, _) in enumerate(moved))
            yield sum(max(n, 0) * words for n, (_, words) in zip(rounds, moved))


class DeliveredPost:
    def __init__(self, loaded: LoadedPhase, machine: Machine, deliveries: Deliveries) -> None:
        self._deliveries, self._first_core = deliveries, first_cores(loaded.kernels).tolist()
        self._actions = loaded.actions
        self._words = np.zeros(int(machine.id_count.sum()), np.uint32)
        ends = zip(machine.sender_core.tolist(), loaded.network.senders.color.tolist())
        rings = zip(machine.first_id.tolist(), machine.id_count.tolist())
        self._rings = {end: ring for end, ring in zip(ends, rings) if ring[1] > 1}
        self._sent: dict[tuple[int, int], Iterator[int]] = {}
        self._heard: dict[int, Iterator[int]] = {}

    def put(self, kernel: int, pe: int, color: int, words: np.ndarray) -> None:
        if (end := (self._first_core[kernel] + pe, color)) not in self._sent:
            sends = ((a.lead, a.send) for a in self._actions[kernel] if a.send)
            self._sent[end] = _starts((send for send in sends if send[1].color == color), pe)
        start = next(self._sent[end])
        if len(words):
            first, count = self._rings[end]
            self._words[first + (start + np.arange(len(words))) % count] = words

    def take(self, kernel: int, pe: int, color: int, count: int) -> np.ndarray:
        if (core := self._first_core[kernel] + pe) not in self._heard:
            receives = ((a.lead, a.recv) for a in self._actions[kernel] if a.recv)
            self._heard[core] = _starts(receives, pe)
        return self._words[self._deliveries.ids(core, next(self._heard[core]), count)]
