"""The kernels that share the wafer, and their buffers."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from wafer_model import isa
from wafer_model.limits import MOST_TURNS
from wafer_model.program.instructions import (
    Compute,
    End,
    Loop,
    Next,
    Recv,
    Repeat,
    TaggedInstruction,
    Wait,
)
from wafer_model.program.layout import TIME, Grid, Layout, all_levels, tile_shape
from wafer_model.target import Target

WORD_BYTES = 4
HOST = "host"


def word_aligned(elements: Any, dtype: str) -> Any:
    return -(-elements * isa.DTYPES[dtype].itemsize // WORD_BYTES) * WORD_BYTES


@dataclass(frozen=True)
class Buffer:
    """A tensor tiled over a kernel's PEs, at the same address on each.

    A constant or a state is resident: it is loaded with the program, from the weight or state
    named by `source`. A host buffer is the input or output of that name. A temporary lives from
    its first use to its last. With several `slots` it holds the tensors of several steps, or the
    chunks of several turns. A window has no memory: it is a part of the buffer named by `source`.

    In repeats, the host may send or receive another tensor in each turn. `stacked` then has the
    turns of each repeat, the outermost first, or 0 where the tensor stays the same. With `ahead`
    it serves the innermost one's next turn: before that repeat, and in its last turn, turn 0.
    """

    name: str
    shape: tuple[NonNegativeInt, ...]
    dtype: str = "float32"
    splits: Layout = ()
    kind: Literal["temporary", "constant", "state", "host", "window"] = "temporary"
    source: str = ""
    address: NonNegativeInt = 0
    slots: PositiveInt = 1
    stacked: tuple[NonNegativeInt, ...] = ()
    ahead: bool = False

    @property
    def source_spec(self) -> isa.TensorSpec:
        """The tensor in the host's memory."""
        return isa.TensorSpec((*filter(None, self.stacked), *self.shape), self.dtype)

    def at_turns(self, turns: Sequence[Any]) -> tuple[Any, ...]:
        """Where in that tensor these turns find theirs."""
        if self.ahead:
            *outer, inner = (*turns, -1)[: len(self.stacked)]
            turns = *outer, (inner + 1) % self.stacked[-1]
        return tuple(turn for turn, count in zip(turns, self.stacked) if count)

    @property
    def spec(self) -> isa.TensorSpec:
        return isa.TensorSpec(self.shape, self.dtype)

    @property
    def layout(self) -> Layout:
        return self.splits or (None,) * len(self.shape)

    @functools.cached_property
    def tile(self) -> isa.Shape:
        return tile_shape(self.shape, self.layout)

    @property
    def resident(self) -> bool:
        return self.kind in ("constant", "state")

    @functools.cached_property
    def turns(self) -> int:
        """Into how many chunks it is cut, or 0 if it does not change with a loop's turn."""
        return next((level.parts for level in all_levels(self.splits) if level.axis == TIME), 0)

    @property
    def bytes_per_pe(self) -> int:
        slots = 0 if self.kind == "window" else self.slots
        return word_aligned(math.prod(self.tile), self.dtype) * slots


@dataclass(frozen=True)
class Kernel:
    """A rectangle of PEs that all run `program` once a step.

    One of kind "host" is the host's end of a bus: a column just off the west or east edge, with
    one member at each of `height` I/O channels, `pitch` rows apart. One of width 2 has a
    column off each edge, `gap` apart.
    """

    name: str
    kind: str
    x: int
    y: int
    width: PositiveInt
    height: PositiveInt
    pitch: PositiveInt = 1
    buffers: tuple[Buffer, ...] = ()
    program: tuple[TaggedInstruction, ...] = ()
    gap: PositiveInt = 1

    @property
    def on_host(self) -> bool:
        return self.kind == HOST

    @property
    def grid(self) -> Grid:
        return Grid(self.height, self.width)

    @functools.cached_property
    def by_name(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in self.buffers}

    def coordinates(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The fabric's x and y of PEs numbered row by row."""
        return self.x + members % self.width * self.gap, self.y + members // self.width * self.pitch

    def overlays(self) -> dict[int, int]:
        """The first instruction and the length of each stretch that is in memory at once."""
        loads = (i for i, step in enumerate(self.program) if isinstance(step, Recv) and step.code)
        starts = sorted({0, *loads})
        return {
            start: stop - start for start, stop in zip(starts, [*starts[1:], len(self.program)])
        }

    def code_bytes(self, target: Target) -> int:
        """With the index tables, which come and go with their instructions."""
        sizes = [
            target.instruction_bytes + (step.table_bytes if isinstance(step, Recv) else 0)
            for step in self.program
        ]
        longest = max(sum(sizes[start : start + n]) for start, n in self.overlays().items())
        return target.runtime_bytes + longest

    def bytes_per_pe(self, target: Target) -> int:
        ends = (buffer.address + buffer.bytes_per_pe for buffer in self.buffers)
        return max(self.code_bytes(target), max(ends, default=0))

    def storage(self, name: str) -> str:
        """The buffer whose memory this one uses."""
        buffer = self.by_name[name]
        return buffer.source if buffer.kind == "window" else name

    @functools.cached_property
    def loops(self) -> dict[int, int]:
        """Where each loop ends, by where it begins."""
        marks = [i for i, step in enumerate(self.program) if isinstance(step, Loop | End)]
        return dict(zip(marks[::2], marks[1::2]))

    @functools.cached_property
    def nests(self) -> list[tuple[int, ...]]:
        """For each instruction, where the repeats that it belongs to begin."""
        found, nest = [], ()
        for index, step in enumerate(self.program):
            found.append(nest := (*nest, index) if isinstance(step, Repeat) else nest)
            nest = nest[:-1] if isinstance(step, Next) else nest
        return found

    @functools.cached_property
    def repeats(self) -> dict[int, int]:
        """Where each repeat ends, by where it begins."""
        return {nest[-1]: index for index, nest in enumerate(self.nests) if nest}

    def turns_around(self, index: int) -> tuple[int, ...]:
        return tuple(cast(Repeat, self.program[start]).turns for start in self.nests[index])

    def times(self, index: int) -> int:
        """How often its repeats run an instruction in a step."""
        return math.prod(self.turns_around(index))

    def trace(
        self,
        most_turns: int = MOST_TURNS,
        most_repeats: int = MOST_TURNS,
        span: range | None = None,
    ) -> Iterator[tuple[int, int | None]]:
        """One step's instructions as they run, each with the chunk that it works on. A repeat and
        its `Next` come once in each turn, with that.

        Prefetches begin before the first turn. Longer loops and repeats are cut short.
        """
        span = range(len(self.program)) if span is None else span
        index = span.start
        while index < span.stop:
            if isinstance(loop := self.program[index], Loop):
                body = range(index + 1, self.loops[index] + 1)
                ahead = [getattr(self.program[i], "prefetch", 0) for i in body]
                turns = min(loop.turns, most_turns)
                for turn in range(-max(ahead), turns):
                    for i, lead in zip(body, ahead):
                        if 0 <= turn + lead < turns or isinstance(self.program[i], Wait):
                            yield i, turn + lead
                index = body.stop
            elif isinstance(loop, Repeat):
                body = range(index + 1, self.repeats[index])
                for turn in range(min(loop.turns, most_repeats)):
                    yield index, turn
                    yield from self.trace(most_turns, most_repeats, body)
                    yield body.stop, turn
                index = body.stop + 1
            else:
                yield index, None
                index += 1

    def place_of(self, index: int) -> str:
        instruction = self.program[index]
        name = instruction.operation.name if isinstance(instruction, Compute) else None
        return f"kernel {self.name!r}, instruction {index} ({name or instruction.mnemonic})"

    def with_contents(self, buffers: Any, program: Any) -> "Kernel":
        return dataclasses.replace(self, buffers=tuple(buffers), program=tuple(program))
