"""Code that is too long for a PE comes from the host in overlays."""

import itertools

from dialects.kernel import Execution
from passes.lowering.allocate import spare_bytes
from passes.lowering.programs import Program
from wafer_model import isa
from wafer_model.program.instructions import (
    End,
    Instruction,
    Loop,
    Next,
    Recv,
    Repeat,
    Send,
)
from wafer_model.runtime.store import CODE, OVERLAYS
from wafer_model.target import Target

_LEAST_SPARE, _LONGEST_LOOP, _ROOM_FOR_STREAMS = 48, 11, 18


def add_overlays(
    program: Program, host: Program, execution: Execution, target: Target, alone: bool
) -> None:
    """Has the host bring the code, a stretch at a time, if it is longer than one."""
    length, steps, source = execution.overlay, program.steps, CODE
    if execution.spare_overlay and alone:
        whole = program.kernel.with_contents(program.buffers, steps)
        # Second legs and index tables are still to come.
        fits = spare_bytes(whole, target) >= target.sram_bytes // _LEAST_SPARE
        length, source = 0 if fits else execution.spare_overlay, OVERLAYS
    if 0 < length < len(steps):
        spec = isa.TensorSpec((execution.code_words(target),), "uint32")
        program.steps, room = [], 0
        if execution.streaming:
            # Streams that run beside the work will add their waits.
            length = max(
                min(length * 3 // 4, length - _ROOM_FOR_STREAMS), min(length, _LONGEST_LOOP + 1)
            )
        for piece in _uncut(steps, length - 1):
            # The start of a repeat is still there when its next turn loads the code after it.
            if len(piece) > room or isinstance(program.steps[-1], Repeat):
                flow, room = f"code{len(program.steps)}", length - 1
                sent = host.buffer("in", spec, kind="host", source=source)
                host.steps.append(Send(sent.name, flow=flow))
                program.steps.append(Recv(program.buffer("code", spec).name, code=True, flow=flow))
            program.steps += piece
            room -= len(piece)


def _uncut(steps: list[Instruction], most: int) -> list[list[Instruction]]:
    """Each instruction alone, but a loop whole, and a repeat too if it has at most so many."""
    pieces: list[list[Instruction]] = []
    starts: list[int] = []
    for step in steps:
        if pieces and isinstance(pieces[-1][0], Loop) and not isinstance(pieces[-1][-1], End):
            pieces[-1].append(step)
        else:
            pieces.append([step])
        if isinstance(step, Repeat):
            starts.append(len(pieces) - 1)
        elif isinstance(step, Next) and sum(map(len, pieces[(start := starts.pop()) :])) <= most:
            pieces[start:] = [list(itertools.chain.from_iterable(pieces[start:]))]
    return pieces
