"""Chooses micro-batches and chunks so that a step's activations fit: the fewest that will do.

A streamed step pays for all its weights in each micro-batch, and every turn of a loop has its
latency. So the estimate picks the largest size, and the backend has the last word.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from xdsl.dialects.builtin import ModuleOp

from passes.manager.stages import Runner
from passes.options import CompileOptions
from passes.partition.cutting import divisors
from passes.partition.micro_batches import BatchIsWhole
from passes.partition.peak import peak_bytes
from passes.partition.plan import Partition, fabric_bytes, partition
from wafer_model.isa.operation import ceil_div
from wafer_model.target import Target

# Tilings need the rest for their copies, and seldom fill every PE alike.
_USABLE_SHARE = 2 / 3
# Up to here the whole batch is tried first, since the backend may fuse or order ops better.
_HOPEFUL_SHARE = 1.25
# A remainder doubles the code, so a divisor of the batch is taken if it is at least this large.
_LEAST_DIVISOR_SHARE = 0.6
# Another attempt is worth its time if it saves this share of the memory.
_LEAST_SAVING = 0.1
_MOST_ESTIMATES, _MOST_RETRIES = 4, 3


def micro_batch_within(most: int, batch: int) -> int:
    divisor = max(n for n in divisors(batch) if n <= most)
    even = ceil_div(batch, ceil_div(batch, most))
    return divisor if divisor >= _LEAST_DIVISOR_SHARE * even else even


def _peak(parts: Partition) -> int:
    return max(map(peak_bytes, parts.modules), default=0)


def _largest(peak: Callable[[int], int], room: float, batch: int) -> int:
    """Memory grows about linearly with the samples. 1 is taken to fit."""
    low, high = 1, batch
    for _ in range(_MOST_ESTIMATES):
        share = (room - peak(low)) / max(peak(high) - peak(low), 1)
        most = min(low + int(share * (high - low)), high - 1)
        if most <= low or (size := micro_batch_within(most, batch)) <= low:
            break
        low, high = (size, high) if peak(size) <= room else (low, size)
    return low


def partitions(
    simplified: ModuleOp,
    target: Target,
    options: CompileOptions,
    runner: Runner,
    last_resort: bool = True,
) -> Iterator[Partition]:
    """At least one partition to try. Each further one is for when the one before found no room.

    Unless this mode is the `last_resort`, none is offered that is unlikely to fit.
    """

    def made(runner: Runner, **settled: object) -> Partition:
        return partition(simplified, target, dataclasses.replace(options, **settled), runner)

    @functools.cache
    def peak(size: int) -> int:
        return _peak(made(Runner(), micro_batch=size))

    memory, batch = fabric_bytes(target), max((options.batch or 1) // options.sharers, 1)
    plain = made(runner, chunk="on" if options.chunk == "on" else "off")
    # A loop lies in one kernel, which neither replicas nor a chain of wafers can share.
    if options.least_replicas > 1 or (options.wafers > 1 and options.mode != "streaming"):
        yield plain
        return
    room, whole = memory * _USABLE_SHARE, _peak(plain)
    if hopeful := whole <= memory * (1 if plain.options.micro_batch != "off" else _HOPEFUL_SHARE):
        yield plain
    size = options.micro_batch if isinstance(options.micro_batch, int) else batch
    sizes = [size] * (peak(size) < whole)
    if options.micro_batch == "auto" and batch > 1:
        with contextlib.suppress(BatchIsWhole):
            if peak(1) < peak(batch) and peak(1) <= (memory if last_resort else room):
                if peak(batch) > room or not sizes:
                    sizes = [_largest(peak, room, batch)]
                while sizes[-1] > 1 and len(sizes) <= _MOST_RETRIES:
                    sizes.append(micro_batch_within(sizes[-1] * 2 // 3, batch))
    if sizes and not last_resort and peak(sizes[0]) > room:
        sizes = []
    tried = whole if hopeful else math.inf
    for size in sizes:
        if peak(size) < tried * (1 - _LEAST_SAVING):
            tried = peak(size)
            yield made(runner, micro_batch=size)
    if tried == math.inf:
        yield plain
