"""Chooses micro-batches and chunks so that a step's activations fit: the fewest that will do.

A streamed step pays for all its weights in each micro-batch, and every turn of a loop has its
latency. So the estimate picks the largest size, and the backend has the last word.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.diagnostics import Problem, ValidationError
from dialects.fabric import target_of
from passes.analysis.state import state_roles
from passes.manager.stages import Runner
from passes.options import CompileOptions
from passes.partition.cutting import divisors
from passes.partition.micro_batches import BatchIsWhole
from passes.partition.peak import peak_bytes
from passes.partition.plan import Partition, partition
from wafer_model.isa.operation import ceil_div
from wafer_model.target import Target

# Tilings need the rest for their copies, and seldom fill every PE alike.
_USABLE_SHARE, _ROOMY_SHARE = 0.7, 0.45
# Up to here a step without loops is tried whole, since the backend may fuse or order ops better.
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


def is_roomy(parts: Partition) -> bool:
    """Whether the tilings can have all the memory that they want."""
    return _peak(parts) <= _ROOMY_SHARE * target_of(parts.modules[0]).free_bytes


def _state_bytes(module: ModuleOp) -> int:
    return sum(op.weight.spec.nbytes for op in module.ops if isinstance(op, nn.StateOp))


def _largest(peak: Callable[[int], int], room: float, batch: int, fixed: int) -> int:
    """Memory grows about linearly with the samples, from at least `fixed`. 1 is taken to fit."""
    last, size = (0, fixed), batch
    for _ in range(_MOST_ESTIMATES):
        each = max((peak(size) - last[1]) / (size - last[0]), 1)
        most = min(size - math.ceil((peak(size) - room) / each), size - 1)
        last, size = (size, peak(size)), micro_batch_within(max(most, 1), batch)
        if size == 1 or peak(size) <= room:
            break
    # A line through larger sizes may have missed one that just fits.
    most = min(int(size * (room - fixed) / max(peak(size) - fixed, 1)), batch - 1)
    larger = micro_batch_within(max(most, size), batch)
    return larger if peak(larger) <= room else size


def _smaller(size: int, batch: int) -> Iterator[int]:
    while size > 1:
        divisor = max(n for n in divisors(batch) if n < size)
        yield (size := divisor if 2 * divisor >= size else micro_batch_within(size * 2 // 3, batch))


def _too_large(what: str, size: int, memory: int) -> ValidationError:
    cause = f"{what} about {size:,} bytes, and the fabric has {memory:,}"
    return ValidationError([Problem("the model", cause, "Use --mode streaming")])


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

    memory, batch = target.free_bytes, max((options.batch or 1) // options.sharers, 1)
    fixed = _state_bytes(simplified) * (options.mode != "streaming")
    # Only the backend can name the layer at fault, which takes it long where layers are a loop.
    gives_up = not last_resort and any(isinstance(op, nn.ScanOp) for op in simplified.ops)
    if gives_up and fixed > memory * options.wafers:
        raise _too_large("the state takes", fixed, memory * options.wafers)
    if gives_up and options.wafers > 1 and "parameter" in state_roles(simplified).values():
        cause = "a training step cannot be cut across wafers"
        raise ValidationError([Problem("the model", cause, "Use --mode streaming")])
    plain = made(runner, chunk="on" if options.chunk == "on" else "off")
    # A loop lies in one kernel, which neither replicas nor a chain of wafers can share.
    if options.least_replicas > 1 or (options.wafers > 1 and options.mode != "streaming"):
        yield plain
        return
    room, whole = memory * _USABLE_SHARE, _peak(plain)
    if hopeful := whole <= (memory * _HOPEFUL_SHARE if _is_flat(plain) else room):
        yield plain
    size = options.micro_batch if isinstance(options.micro_batch, int) else batch
    sizes = [size] * (peak(size) < whole)
    if options.micro_batch == "auto" and batch > 1 and fixed < (memory if last_resort else room):
        with contextlib.suppress(BatchIsWhole):
            first = size if sizes and peak(size) <= room else _largest(peak, room, batch, fixed)
            smaller = list(itertools.islice(_smaller(first, batch), _MOST_RETRIES))
            # This also shows whether the batch can be split at all.
            if first < batch or peak(smaller[0]) < peak(batch):
                sizes = [first, *smaller]
    if sizes and not last_resort and peak(sizes[0]) > room:
        sizes = []
    tried = whole if hopeful else math.inf
    for size in sizes:
        if _peak(parts := made(runner, micro_batch=size)) < min(tried * (1 - _LEAST_SAVING), whole):
            tried = _peak(parts)
            yield parts
    if tried == math.inf:
        if gives_up and whole > memory * _HOPEFUL_SHARE:
            raise _too_large("the state and a step's activations take", whole, memory)
        yield plain


def _is_flat(parts: Partition) -> bool:
    return not any(isinstance(op, nn.ScanOp) for module in parts.modules for op in module.ops)
