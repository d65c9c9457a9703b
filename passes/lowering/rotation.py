"""A turn's first weight has no earlier work to hide behind, so the turn before fetches it."""

from dataclasses import replace

from passes.analysis.graph import COPY
from passes.lowering.programs import Program
from passes.sizing.stage import most_kept_bytes
from wafer_model.program.instructions import Compute, Recv, Repeat, Send
from wafer_model.target import Target

# It only pays where the first turn, which still waits, is one of many.
_LEAST_TURNS = 3


def rotate_first_weights(program: Program, host: Program, target: Target) -> None:
    """Moves that receive to its repeat's end, and adds one before the repeat.

    A small tile gets a second buffer, so that it can come while this turn's is still in use.
    """
    kernel = program.kernel.with_contents(program.buffers, program.steps)
    sent = {step.flow: step for step in host.steps if isinstance(step, Send)}
    numbers = {buffer.name: number for number, buffer in enumerate(host.buffers)}
    replaced = [[step] for step in kernel.program]
    for start, end in kernel.repeats.items():
        repeat, steps = kernel.program[start], enumerate(kernel.program[start:end], start)
        own = ((i, step) for i, step in steps if kernel.nests[i] == kernel.nests[start])
        weights = ((i, step) for i, step in own if isinstance(step, Recv) and step.sparse)
        if not (isinstance(repeat, Repeat) and (first := next(weights, None))):
            continue
        index, recv = first
        source = host.buffers[number := numbers[sent[recv.flow].buffer]]
        if repeat.turns >= _LEAST_TURNS and source.stacked[-1]:
            host.buffers[number] = source = replace(source, ahead=True)
            host.buffers.append(early := replace(source, name=f"{source.name}.first"))
            host.steps.append(
                replace(sent[recv.flow], buffer=early.name, flow=f"{recv.flow}.first")
            )
            replaced[index], used = [], kernel.by_name[recv.buffer]
            if used.bytes_per_pe <= most_kept_bytes(target):
                recv = replace(recv, buffer=program.buffer("in", used.spec, used.layout).name)
                replaced[start].append(Compute(COPY, (recv.buffer,), used.name))
            replaced[start].insert(0, replace(recv, flow=f"{recv.flow}.first"))
            replaced[end].insert(0, recv)
    program.steps = [step for steps in replaced for step in steps]
