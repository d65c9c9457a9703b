"""Splits one pass over the input among workers, and merges their batches in a fixed order.

A worker's stream is a `start`, its batches, and an `end`. The chief takes one batch from each
worker in turn, so the order never depends on which is faster.
"""

import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from estimator_api.cluster.structure import rebuilt, structure_of
from estimator_api.cluster.task import task_name
from estimator_api.loop.input_function import InputFunction
from estimator_api.loop.inputs import NO_BATCHES, Batch, InputError, Position
from estimator_api.loop.messages import log
from wafer_model.server.messages import Message

Streams = Sequence[Iterator[Message]]


@dataclass(frozen=True)
class Order:
    """What the chief asks of the workers for one pass."""

    mode: str
    seed: int
    # Whether input_fn reads only a shard. Otherwise each worker reads all and skips the others'.
    sharded: bool
    # For each worker, how many of its batches were used before.
    used: Sequence[int]


def stream_of(function: InputFunction, order: Order, worker: int) -> Iterator[Message]:
    count = len(order.used)
    source = function.source(worker, count) if order.sharded else function.source()
    batches = source.read(order.seed)
    first = next(batches, None)
    digest = first.digest() if first else ""
    yield Message({"kind": "start", "first": digest, "tensorflow": source.from_tensorflow})
    # A checksum of all that a skipping worker has read shows whether the others read the same.
    checksum = 0
    for number, batch in enumerate(itertools.chain([first] if first else [], batches)):
        before = checksum
        turn, owner = (number, worker) if order.sharded else divmod(number, count)
        for array in () if order.sharded or count == 1 else batch.feeds.values():
            checksum = zlib.crc32(repr(array.shape).encode(), checksum)
            checksum = zlib.crc32(array.tobytes(), checksum)
        if owner == worker and turn >= order.used[worker]:
            fields = {"kind": "batch", "number": turn, "before": before, "after": checksum}
            yield Message(fields | {"structure": structure_of(batch)}, batch.feeds)
    yield Message({"kind": "end", "before": checksum})


class MergedInput:
    """An InputSource over the streams of `workers` workers."""

    def __init__(
        self,
        open_streams: Callable[[Order], AbstractContextManager[Streams]],
        workers: int,
        mode: str,
        sharded: bool,
    ) -> None:
        self._open_streams, self._workers = open_streams, workers
        self._mode, self._sharded = mode, sharded
        self.position = Position()
        self.from_tensorflow = False

    def batches(self, start: Position) -> Iterator[Batch]:
        used = self._used_before(start)
        with self._open_streams(Order(self._mode, start.seed, self._sharded, used)) as streams:
            digest = self._first_digest([next(stream) for stream in streams])
            if not any(used) or digest == start.first_batch:
                yield from self._in_turn(streams, used, start.seed, digest)
                return
        log.info("input_fn starts differently from the checkpoint's, so no batch is skipped")
        yield from self.batches(Position(0, start.seed))

    def _used_before(self, start: Position) -> list[int]:
        if not self._sharded or self._workers == 1:
            return [len(range(w, start.batches, self._workers)) for w in range(self._workers)]
        if len(start.shards) == self._workers:
            return list(start.shards)
        if start.batches:
            log.warning(
                "The checkpoint's input had %d shard(s) and now has %d, so it starts over",
                *(len(start.shards) or 1, self._workers),
            )
        return [0] * self._workers

    def _first_digest(self, starts: Sequence[Message]) -> str:
        self.from_tensorflow = starts[0].need("tensorflow", bool)
        digests = [start.need("first", str) for start in starts]
        present = list(filter(None, digests))
        if not present:
            raise InputError(NO_BATCHES)
        if self._sharded and self._workers > 1:
            if len(set(present)) < len(present):
                log.warning("Two workers start with the same batch. Does input_fn use its index?")
            return hashlib.sha256(",".join(digests).encode()).hexdigest()[:16]
        for worker, digest in enumerate(digests):
            if digest != digests[0]:
                raise _disagreement(0, worker, 0)
        return digests[0]

    def _in_turn(
        self, streams: Streams, used: list[int], seed: int, digest: str
    ) -> Iterator[Batch]:
        def position() -> Position:
            split = self._sharded and self._workers > 1
            return Position(sum(used), seed, digest, tuple(used) if split else ())

        self.position, last = position(), None
        active = set(range(self._workers))
        while active:
            worker = min(active, key=lambda each: (used[each], each))
            item = next(streams[worker])
            if last and last[1] != item.need("before", int):
                raise _disagreement(last[0], worker, sum(used))
            if item.need("kind", str) == "end":
                active.remove(worker)
                continue
            last = worker, item.need("after", int)
            used[worker] += 1
            self.position = position()
            yield _batch(item, worker)


def _batch(item: Message, worker: int) -> Batch:
    if "delivered" not in item.fields:
        return Batch(**rebuilt(item.fields["structure"], item.arrays))
    blanks = {
        name: np.broadcast_to(np.zeros((), dtype), shape)
        for name, dtype, shape in item.need("delivered", list)
    }
    ticket = worker, item.need("number", int)
    return Batch(**rebuilt(item.fields["structure"], blanks), ticket=ticket)


def _disagreement(one: int, other: int, batch: int) -> InputError:
    return InputError(
        f"input_fn: {task_name(one + 1)} and {task_name(other + 1)} read different data by batch "
        f"{batch}, so samples would repeat or go missing. Seed its shuffling, or let it take "
        "input_context and read only its shard."
    )
