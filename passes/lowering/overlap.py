"""Lets flows run beside a kernel's work, while its memory and its microthreads last.

A send is awaited only when the next step is about to overwrite its buffer. A receive that fetches
ahead is awaited a step later. Both only loosen the order of events, so neither can add a deadlock.
"""

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

from passes.lowering.allocate import spare_bytes
from passes.lowering.queues import spare_transfers
from passes.lowering.streams import Room, Streams
from wafer_model.loader.checks.overlap import usage_of
from wafer_model.loader.checks.rules import Relays
from wafer_model.program.instructions import Recv, Send, Wait
from wafer_model.program.kernel import Kernel
from wafer_model.target import Target

# A flow shorter than this is not worth a wait and a buffer of its own.
_LEAST_CYCLES = 64
# Free memory lies in pieces, so only some of it can be counted on.
_STREAM_SHARES = (0.8, 0.5, 0.25)


def _first_write(kernel: Kernel, name: str) -> int | None:
    """Where a buffer is first written, or the start of the loop in which it is."""
    start = {i: a for a, b in kernel.loops.items() for i in range(a, b)}
    writes = (
        i for i, step in enumerate(kernel.program) if name in map(kernel.storage, step.writes)
    )
    return next((start.get(index, index) for index in writes), None)


def _rivals(kernel: Kernel, index: int) -> list[int]:
    """The instructions on this flow's color, itself included. A flow that touches only some PEs
    may have the color that a collective has on the others."""
    usages = [usage_of(kernel, step) for step in kernel.program]
    return [i for i, usage in enumerate(usages) if usage.colors_shared_with(usages[index])]


def _sending(kernel: Kernel, index: int, send: Send) -> Kernel | None:
    program, written = list(kernel.program), _first_write(kernel, send.buffer)
    if (
        written is None
        or kernel.by_name[send.buffer].resident
        or isinstance(program[written], Recv)
    ):
        return None
    # The next use of its color has to wait too.
    rivals = _rivals(kernel, index)
    if index != rivals[-1] or rivals[0] < written:
        return None
    program[index] = replace(send, token=send.flow)
    program.insert(written, Wait(send.flow))
    return kernel.with_contents(kernel.buffers, program)


def _prefetching(kernel: Kernel, index: int, recv: Recv, from_host: bool) -> Kernel | None:
    if recv.own or recv.spread or not (recv.lead or from_host):
        return None
    if _rivals(kernel, index) != [index]:
        return None
    lead, program = max(recv.lead, 1), list(kernel.program)
    program[index : index + 1] = Wait(recv.flow), replace(recv, token=recv.flow, lead=lead)
    buffers = (replace(b, slots=lead + 1) if b.name == recv.buffer else b for b in kernel.buffers)
    return kernel.with_contents(buffers, program)


def _fits(kernel: Kernel, target: Target, relays: Relays) -> bool:
    queues = spare_transfers(kernel, target, relays).min(initial=0) >= 0
    return bool(queues) and spare_bytes(kernel, target) >= 0


def _longest_first(kernel: Kernel, cycles: Mapping[str, int]) -> Iterator[str]:
    flows = [step.flow for step in kernel.program if isinstance(step, Send | Recv)]
    return (
        flow
        for flow in sorted(flows, key=lambda flow: -cycles[flow])
        if cycles[flow] >= _LEAST_CYCLES
    )


def streamed(
    kernel: Kernel, target: Target, cycles: Mapping[str, int], with_host: Set[str], relays: Relays
) -> Kernel:
    """With its weights and gradients moving beside its work, as far as memory allows."""
    loads = (step for step in kernel.program if isinstance(step, Recv) and step.code)
    code = min((kernel.by_name[step.buffer].bytes_per_pe for step in loads), default=math.inf)
    longest = code / max(target.instruction_bytes, 1)
    spare = spare_transfers(kernel, target, relays)
    usages = [usage_of(kernel, step) for step in kernel.program]
    for share in _STREAM_SHARES:
        room = Room(share, longest, spare, usages)
        tried = (Streams(kernel, target, cycles, with_host, room, x) for x in (True, False))
        for changed in (x.kernel for x in sorted(tried, key=lambda x: x.waits)):
            if max(changed.overlays().values()) <= longest and _fits(changed, target, relays):
                return changed
    return kernel


def overlapped(
    kernel: Kernel, target: Target, cycles: Mapping[str, int], inputs: Set[str], relays: Relays
) -> Kernel:
    """`cycles` is each flow's time, and `inputs` are the flows from the host. `relays` are
    those in the kernel."""
    if len(kernel.overlays()) > 1 or kernel.repeats:
        return kernel
    for flow in _longest_first(kernel, cycles):
        index, step = next(
            x for x in enumerate(kernel.program) if getattr(x[1], "flow", "") == flow
        )
        assert isinstance(step, Send | Recv)
        changed = (
            _sending(kernel, index, step)
            if isinstance(step, Send)
            else _prefetching(kernel, index, step, flow in inputs)
        )
        if changed and _fits(changed, target, relays):
            kernel = changed
    return kernel
