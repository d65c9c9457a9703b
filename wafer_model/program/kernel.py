"""PE programs: the buffers and instructions of the kernels that share the wafer."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PlainValidator, PositiveInt

from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.program.layout import Axis, Grid, Layout, tile_shape
from wafer_model.records import from_plain, to_plain
from wafer_model.target import Target

WORD_BYTES = 4
HOST = "host"
Color = Annotated[int, Field(ge=0, lt=32)]


def _untag(plain: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(plain, dict) or not isinstance(plain.get("op"), str):
        raise Error('an instruction or operation needs its name under "op"')
    return plain["op"], {key: value for key, value in plain.items() if key != "op"}


_TaggedOperation = PlainValidator(lambda plain: isa.make_operation(*_untag(plain)))


def word_aligned(elements: Any, dtype: str) -> Any:
    return -(-elements * isa.DTYPES[dtype].itemsize // WORD_BYTES) * WORD_BYTES


@dataclass(frozen=True)
class Buffer:
    """A tensor tiled over a kernel's PEs, at the same address on each.

    A constant or a state is resident: it is loaded with the program, from the weight or state
    named by `source`. A host buffer is the input or output of that name. A temporary lives from
    its first use to its last, unless it has several `slots` to hold the tensors of coming steps.
    """

    name: str
    shape: tuple[NonNegativeInt, ...]
    dtype: str = "float32"
    splits: Layout = ()
    kind: Literal["temporary", "constant", "state", "host"] = "temporary"
    source: str = ""
    address: NonNegativeInt = 0
    slots: PositiveInt = 1

    @property
    def spec(self) -> isa.TensorSpec:
        return isa.TensorSpec(self.shape, self.dtype)

    @property
    def layout(self) -> Layout:
        return self.splits or (None,) * len(self.shape)

    @property
    def tile(self) -> isa.Shape:
        return tile_shape(self.shape, self.layout)

    @property
    def resident(self) -> bool:
        return self.kind in ("constant", "state")

    @property
    def bytes_per_pe(self) -> int:
        return word_aligned(math.prod(self.tile), self.dtype) * self.slots


@dataclass(frozen=True)
class Instruction:
    mnemonic: ClassVar[str]

    @property
    def reads(self) -> tuple[str, ...]:
        return ()

    @property
    def writes(self) -> tuple[str, ...]:
        return ()

    def tagged(self) -> dict[str, Any]:
        return {"op": self.mnemonic} | to_plain(self)


@dataclass(frozen=True)
class Compute(Instruction):
    """Each PE applies the operation to its own tiles."""

    mnemonic = "compute"
    operation: Annotated[isa.Operation, _TaggedOperation]
    inputs: tuple[str, ...]
    output: str
    layer: str = ""

    @property
    def reads(self) -> tuple[str, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.output,)


@dataclass(frozen=True)
class Send(Instruction):
    """The first PE to hold each tile sends it, row-major, and then an end marker.

    The first row and column take part, and the others if the buffer is split along their axis.
    With `everyone` all do, if only with the marker, so that any buffer can use the same route.
    Only the host sends `sparse`, leaving zeros out as `wafer_model.program.wire` describes.
    `flow` names the transfer for people and for the router; the wafer ignores it.
    """

    mnemonic = "send"
    buffer: str
    color: Color = 0
    everyone: bool = False
    sparse: bool = False
    flow: str = ""

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.buffer,)


@dataclass(frozen=True)
class Spread:
    """A second leg: each PE keeps, in `buffer`, a share of what its row ("x") or column ("y")
    needs from its lane, and then that line's PEs send their shares to one another in turn."""

    axis: Axis
    buffer: str
    send_color: Color
    recv_color: Color


@dataclass(frozen=True)
class Recv(Instruction):
    """Each PE listens to one lane, and keeps the elements of its tile of `views(sent tensor)`.

    `own` is a send of this same kernel that runs meanwhile. With a `lead`, the tensor that arrives
    belongs to that many steps later and waits in one of the buffer's slots. With `code`, the words
    stand for the instructions up to the next such receive, which replace those in memory.
    """

    mnemonic = "recv"
    buffer: str
    color: Color = 0
    views: tuple[Annotated[isa.Operation, _TaggedOperation], ...] = ()
    own: (
        Annotated[Send, PlainValidator(lambda plain: from_plain(Send, _untag(plain)[1]))] | None
    ) = None
    spread: Spread | None = None
    lead: NonNegativeInt = 0
    sparse: bool = False
    code: bool = False
    flow: str = ""

    @property
    def reads(self) -> tuple[str, ...]:
        return self.own.reads if self.own else ()

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.buffer, self.spread.buffer) if self.spread else (self.buffer,)


@dataclass(frozen=True)
class Collective(Instruction):
    """Works in place along each row ("x") or each column ("y")."""

    buffer: str
    axis: Axis

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.buffer,)


@dataclass(frozen=True)
class ChainReduce(Collective):
    """Each PE combines its partial result with its successor's and passes that to position 0."""

    mnemonic = "reduce"
    combine: isa.Combine = "add"
    send_color: Color = 0
    recv_color: Color = 0


@dataclass(frozen=True)
class Multicast(Collective):
    """Position 0 sends its tile to the rest of the line."""

    mnemonic = "broadcast"
    color: Color = 0


INSTRUCTIONS: dict[str, type[Instruction]] = {
    kind.mnemonic: kind for kind in (Compute, Send, Recv, ChainReduce, Multicast)
}


def _instruction(plain: Any) -> Instruction:
    name, fields = _untag(plain)
    if name not in INSTRUCTIONS:
        raise Error(f"{name!r} is not an instruction")
    return from_plain(INSTRUCTIONS[name], fields)


def _compute(plain: Any) -> Compute:
    if isinstance(found := _instruction(plain), Compute):
        return found
    raise Error(f"only computing belongs here, not {found.mnemonic!r}")


TaggedCompute = Annotated[Compute, PlainValidator(_compute)]


@dataclass(frozen=True)
class Kernel:
    """A rectangle of PEs that all run `program` once a step.

    One of kind "host" is the host's end of a bus: a column just off the west or east edge, with
    one member at each of `height` I/O channels, `pitch` rows apart.
    """

    name: str
    kind: str
    x: int
    y: int
    width: PositiveInt
    height: PositiveInt
    pitch: PositiveInt = 1
    buffers: tuple[Buffer, ...] = ()
    program: tuple[Annotated[Instruction, PlainValidator(_instruction)], ...] = ()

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
        return self.x + members % self.width, self.y + members // self.width * self.pitch

    def overlays(self) -> dict[int, int]:
        """The first instruction and the length of each stretch that is in memory at once."""
        loads = (i for i, step in enumerate(self.program) if isinstance(step, Recv) and step.code)
        starts = sorted({0, *loads})
        return {
            start: stop - start for start, stop in zip(starts, [*starts[1:], len(self.program)])
        }

    def code_bytes(self, target: Target) -> int:
        return target.runtime_bytes + target.instruction_bytes * max(self.overlays().values())

    def bytes_per_pe(self, target: Target) -> int:
        ends = (buffer.address + buffer.bytes_per_pe for buffer in self.buffers)
        return max(self.code_bytes(target), max(ends, default=0))

    def lifetimes(self) -> dict[str, tuple[int, int]]:
        """The first and last instruction during which each buffer occupies its memory."""
        spans: dict[str, tuple[int, int]] = {}
        for index, instruction in enumerate(self.program):
            for name in instruction.reads + instruction.writes:
                spans[name] = (spans.get(name, (index,))[0], index)
        always = (0, len(self.program))
        return {
            buffer.name: always if buffer.resident or buffer.slots > 1 else spans[buffer.name]
            for buffer in self.buffers
            if buffer.resident or buffer.name in spans
        }

    def overwritable(self) -> list[tuple[str, str]]:
        """(input, output) pairs that may have one address: an elementwise instruction reads the
        input for the last time, and each element of it before writing that of the output."""
        lifetimes, pairs = self.lifetimes(), []
        for index, step in enumerate(self.program):
            if isinstance(step, Compute) and isinstance(step.operation, isa.Elementwise):
                new = self.by_name[step.output]
                pairs += [
                    (old.name, new.name)
                    for old in map(self.by_name.__getitem__, step.inputs)
                    if lifetimes[old.name][1] == index == lifetimes[new.name][0]
                    and (old.tile, old.bytes_per_pe) == (new.tile, new.bytes_per_pe)
                    and new.kind == "temporary"
                ]
        return pairs

    def place_of(self, index: int) -> str:
        instruction = self.program[index]
        name = instruction.operation.name if isinstance(instruction, Compute) else None
        return f"kernel {self.name!r}, instruction {index} ({name or instruction.mnemonic})"

    def compute_cycles(
        self, step: Compute, target: Target, most_nonzeros: Mapping[str, int] | None = None
    ) -> int:
        """Every PE takes as long as the busiest: the largest tile, or the most non-zero weights."""
        operation, result = step.operation, self.by_name[step.output].tile
        tiles = [self.by_name[name].tile for name in step.inputs]
        ways = [operation.cycles(target, tiles, result)]
        if most_nonzeros and isinstance(operation, isa.Product):
            sparse = (
                (i, most_nonzeros[n]) for i, n in enumerate(step.inputs) if n in most_nonzeros
            )
            ways += [operation.sparse_cycles(target, tiles, result, *found) for found in sparse]
        return int(min(ways))

    def with_contents(self, buffers: Any, program: Any) -> "Kernel":
        return dataclasses.replace(self, buffers=tuple(buffers), program=tuple(program))
