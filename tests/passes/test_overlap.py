"""A flow runs beside a collective only if their colors differ."""

import numpy as np
import pytest

from passes.lowering.overlap import overlapped, streamed
from wafer_model import isa
from wafer_model.loader.checks.overlap import check_overlap
from wafer_model.loader.checks.rules import Relays
from wafer_model.program.instructions import AllReduce, Compute, Recv, Send
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.target import Target

TARGET = Target(width=4, height=1)
NO_RELAYS = Relays(*np.zeros((3, 0), int))
FREE, TAKEN = 6, 0
SUM = AllReduce("sum", "x", "part", 4, colors=(TAKEN, 2))


def work(source, result):
    return Compute(isa.Map("neg"), (source,), result)


def kernel_of(*program):
    names = {name for step in program for name in step.reads + step.writes}
    buffers = tuple(Buffer(name, (500,)) for name in sorted(names))
    return Kernel("k", "compute", 0, 0, 4, 1, buffers=buffers, program=program)


def runs_beside_the_sum(kernel):
    overlap = check_overlap(kernel)
    return any(len(x) > 1 and kernel.program.index(SUM) in x for x in overlap.together)


@pytest.mark.parametrize("color", [FREE, TAKEN])
@pytest.mark.parametrize("schedule", [overlapped, streamed])
def test_a_send(schedule, color):
    first, send = (work("x", "part"), SUM), (work("x", "y"), Send("y", color, flow="out"))
    # A pipelined send lasts into the next step, and a streamed one into the work after it.
    program = (*first, *send) if schedule is overlapped else (*send, *first)
    found = schedule(kernel_of(*program), TARGET, {"out": 10**5}, {"out"}, NO_RELAYS)
    assert runs_beside_the_sum(found) == (color == FREE)


@pytest.mark.parametrize("color", [FREE, TAKEN])
@pytest.mark.parametrize("schedule", [overlapped, streamed])
def test_a_receive(schedule, color):
    kernel = kernel_of(work("x", "part"), SUM, Recv("w", color, flow="in"), work("w", "y"))
    found = schedule(kernel, TARGET, {"in": 10**5}, {"in"}, NO_RELAYS)
    assert runs_beside_the_sum(found) == (color == FREE)
