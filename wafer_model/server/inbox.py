"""Batches that input workers have delivered, waiting for their steps."""

import threading
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from wafer_model.errors import Error

Arrays = Mapping[str, np.ndarray]
BATCHES_PER_WORKER = 8
# What an array costs beyond its elements, so that empty ones cannot pile up without limit.
_OVERHEAD_BYTES = 1024


def _size(batch: Arrays) -> int:
    return _OVERHEAD_BYTES + sum(x.nbytes + _OVERHEAD_BYTES for x in batch.values())


class Inbox:
    """Each worker has slots of its own, so a fast one cannot crowd out a slow one."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._waiting: defaultdict[int, dict[int, Arrays]] = defaultdict(dict)
        self._changed = threading.Condition()

    def put(self, worker: int, number: int, batch: Arrays, patience: float) -> bool:
        """Holds the worker back while its slots are full. False if no room came in time."""
        size = _size(batch)
        with self._changed:
            if size > self._room:
                return False
            slots = self._waiting[worker]
            if number in slots:
                raise Error(f"worker {worker} has sent batch {number} twice. Number each anew.")
            if not self._changed.wait_for(
                lambda: len(slots) < BATCHES_PER_WORKER and size <= self._room, patience
            ):
                return False
            slots[number] = batch
            self._room -= size
            return True

    def take(self, worker: int, number: int) -> Arrays:
        with self._changed:
            if (batch := self._waiting.get(worker, {}).pop(number, None)) is None:
                raise Error(f"worker {worker} has not delivered batch {number}. Send it first.")
            self._room += _size(batch)
            self._changed.notify_all()
            return batch
