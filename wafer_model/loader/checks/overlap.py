"""Transfers in flight touch nothing that another instruction uses, and have queues to run on."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wafer_model.errors import Fault
from wafer_model.loader.streams import send_of
from wafer_model.program.collectives import ABSENT, line_work, patterns, stages
from wafer_model.program.instructions import (
    Exchange,
    FabricInstruction,
    Instruction,
    Recv,
    ReduceScatter,
    ReducingCollective,
    Wait,
)
from wafer_model.program.kernel import Kernel

# A buffer, and one of its slots.
Cell = tuple[str, int]


class Needs(NamedTuple):
    """What a transfer takes of a PE while it is in flight."""

    microthreads: int = 0
    input_queues: int = 0
    output_queues: int = 0
    filters: int = 0


class Usage(NamedTuple):
    needs: Needs
    sends_on: frozenset[int]
    hears_on: frozenset[int]

    def colors_shared_with(self, other: "Usage") -> frozenset[int]:
        return (self.sends_on & other.sends_on) | (self.hears_on & other.hears_on)


def _colors(arrays: list[np.ndarray]) -> frozenset[int]:
    return frozenset(np.unique(np.concatenate(arrays)).tolist()) - {ABSENT}


def usage_of(kernel: Kernel, step: Instruction) -> Usage:
    send, recv = send_of(step), step if isinstance(step, Recv) else None
    sends, hears = (frozenset([end.color] if end else []) for end in (send, recv))
    needs = Needs(len(sends) + len(hears), len(hears), len(sends))
    if work := line_work(step):
        if isinstance(work, Exchange) and len(work.colors) != len(patterns(work)):
            raise Fault(f"needs {len(patterns(work))} color(s), one for each set of its routes")
        found = stages(work, kernel.grid.length(work.axis))
        if len(found) > 1 and getattr(step, "token", ""):
            raise Fault("a collective of several stages cannot run on its own")
        moves = [move for stage in found for move in stage]
        sends |= _colors([move.send_colors for move in moves])
        hears |= _colors([move.recv_colors for move in moves])
        inputs = int(sum(move.recv_colors != ABSENT for move in found[-1]).max())  # pyright: ignore
        drops = isinstance(work, ReduceScatter) and work.algorithm != "ring"
        needs = Needs(len(found[-1]), inputs, 1, int(drops))
    return Usage(needs, sends, hears)


class _Flight(NamedTuple):
    instruction: int
    # The step and the loop in which it began.
    began: tuple[int, int | None]
    reads: set[Cell]
    writes: set[Cell]


class _Walk:
    """Runs the program without values. `holds` is the chunk in each slot."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.in_flight: dict[str, _Flight] = {}
        self.loop_of = {i: a for a, b in kernel.loops.items() for i in range(a, b)}
        self.holds: dict[Cell, int | None] = {}
        self.usages: dict[int, Usage] = {}
        self.together: dict[frozenset[int], int] = {}

    def _cell(self, name: str, step: int, chunk: int | None) -> Cell:
        buffer = self.kernel.by_name[self.kernel.storage(name)]
        return buffer.name, ((chunk or 0) if buffer.turns else step) % buffer.slots

    def _shared(self, cells: set[Cell], others: set[Cell], same_loop: bool) -> Iterator[str]:
        """Loops are cut short here, so a chunk that outlasts its loop may be in any slot."""
        for (name, slot), (other, its_slot) in itertools.product(sorted(cells), others):
            anywhere = self.kernel.by_name[name].turns and not same_loop
            if name == other and (slot == its_slot or anywhere):
                yield name

    def run(self, step: int, index: int, chunk: int | None) -> None:
        kernel, instruction = self.kernel, self.kernel.program[index]
        if isinstance(instruction, Wait):
            self.in_flight.pop(instruction.token, None)
            return
        now = step, self.loop_of.get(index)
        step += getattr(instruction, "lead", 0)
        reads, writes = (
            {self._cell(name, step, chunk) for name in names}
            for names in (instruction.reads, instruction.writes)
        )
        for cell in reads:
            if kernel.by_name[cell[0]].turns and self.holds.get(cell) != chunk:
                raise Fault(f"needs chunk {chunk} of {cell[0]!r}, whose slot has been reused")
        self.holds |= dict.fromkeys(writes, chunk)
        writes |= reads if isinstance(instruction, ReducingCollective) else set()
        for token, flight in self.in_flight.items():
            pairs = (reads, flight.writes), (writes, flight.reads | flight.writes)
            for name in (x for pair in pairs for x in self._shared(*pair, flight.began == now)):
                raise Fault(f"uses {name!r} while {token!r} is in flight. Wait for that first")
        if isinstance(instruction, FabricInstruction):
            self._start(instruction, _Flight(index, now, reads, writes))

    def _start(self, instruction: FabricInstruction, flight: _Flight) -> None:
        if flight.instruction not in self.usages:
            self.usages[flight.instruction] = usage_of(self.kernel, instruction)
        mine = self.usages[flight.instruction]
        for token, other in self.in_flight.items():
            shared = mine.colors_shared_with(self.usages[other.instruction])
            if shared or token == instruction.token:
                what = f"color {min(shared)}" if shared else "its token"
                raise Fault(
                    f"shares {what} with {token!r}, which is in flight. Wait for that first"
                )
        indices = frozenset(
            [flight.instruction, *(other.instruction for other in self.in_flight.values())]
        )
        self.together.setdefault(indices, flight.instruction)
        if instruction.token:
            two_legs = isinstance(instruction, Recv) and (instruction.own or instruction.spread)
            if self.kernel.on_host or two_legs or getattr(instruction, "code", False):
                raise Fault("only a PE's plain send or receive can run on its own")
            self.in_flight[instruction.token] = flight


class Overlap(NamedTuple):
    """Each fabric instruction's usage, and the sets of them that are in flight at once, each with
    the one that starts last."""

    usages: dict[int, Usage]
    together: dict[frozenset[int], int]

    def needs(self, indices: frozenset[int]) -> Counter[str]:
        return sum((Counter(self.usages[i].needs._asdict()) for i in indices), Counter())


def check_overlap(kernel: Kernel) -> Overlap:
    """Slots repeat, so a few turns and steps stand for all of them."""
    walk, program = _Walk(kernel), kernel.program
    slots = [buffer.slots for buffer in kernel.buffers if buffer.turns]
    ahead = max((getattr(step, "prefetch", 0) for step in program), default=0)
    # A transfer is over before its next turn starts it again, so more slots never meet.
    turns = min(max(slots, default=1), ahead + 2) + ahead + 2
    tokens = {step.token for step in program if isinstance(step, FabricInstruction)} - {""}
    for index, wait in enumerate(program):
        if isinstance(wait, Wait) and wait.token not in tokens:
            raise Fault(f"{kernel.place_of(index)}: no transfer has the token {wait.token!r}")
    for step in range(1 + bool(tokens)):
        for index, chunk in kernel.trace(turns, 2):
            try:
                walk.run(step, index, chunk)
            except Fault as error:
                raise Fault(f"{kernel.place_of(index)}: {error}") from None
        if kernel.repeats and walk.in_flight:
            raise Fault(f"kernel {kernel.name!r}: with repeats, no transfer may outlast its step")
    return Overlap(walk.usages, walk.together)
