"""The instructions of a PE program. docs/internals/artifact.md describes them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PlainValidator

from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.limits import MOST_FABRIC_SIDE, MOST_TURNS
from wafer_model.program.layout import Axis
from wafer_model.records import from_plain, to_plain

Algorithm = Literal["chain", "ring", "tree"]
Color = Annotated[int, Field(ge=0, lt=32)]


def _untag(plain: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(plain, dict) or not isinstance(plain.get("op"), str):
        raise Error('an instruction or operation needs its name under "op"')
    return plain["op"], {key: value for key, value in plain.items() if key != "op"}


_TaggedOperation = PlainValidator(lambda plain: isa.make_operation(*_untag(plain)))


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

    @property
    def in_place(self) -> bool:
        return self.inputs[:1] == (self.output,)


@dataclass(frozen=True)
class Loop(Instruction):
    """The instructions up to the next `End` run `turns` times, each time on another chunk."""

    mnemonic = "loop"
    turns: Annotated[int, Field(ge=1, le=MOST_TURNS)]


@dataclass(frozen=True)
class End(Instruction):
    mnemonic = "end"


@dataclass(frozen=True)
class Repeat(Instruction):
    """The instructions up to the matching `Next` run `turns` times, on whole tiles. Each time,
    `counter` holds the turn. Repeats nest, and may hold loops and flows with the host."""

    mnemonic = "repeat"
    turns: Annotated[int, Field(ge=1, le=MOST_TURNS)]
    counter: str

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.counter,)


@dataclass(frozen=True)
class Next(Instruction):
    mnemonic = "next"


@dataclass(frozen=True)
class Wait(Instruction):
    """Blocks until the transfer with this token is done, if one is in flight."""

    mnemonic = "wait"
    token: str


@dataclass(frozen=True)
class FabricInstruction(Instruction):
    """Moves words. With a `token` it runs on microthreads, until a `Wait` names that token."""

    token: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Send(FabricInstruction):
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
class LineGather:
    """A second leg: each PE keeps, in `buffer`, a share of what its row ("x") or column ("y")
    needs from its lane, and then that line all-gathers the shares."""

    axis: Axis
    buffer: str
    send_color: Color
    recv_color: Color


@dataclass(frozen=True)
class Recv(FabricInstruction):
    """Each PE listens to one lane, and keeps the elements of its tile of `views(sent tensor)`.

    `own` is a send of this same kernel that runs meanwhile. `lead` is the prefetch depth: what
    arrives belongs to that many steps later, and waits in one of the buffer's slots. With `code`,
    the words stand for the instructions up to the next such receive, which replace those in
    memory. `table_bytes` of SRAM hold the descriptors of an index map that needs several.
    """

    mnemonic = "recv"
    buffer: str
    color: Color = 0
    views: tuple[Annotated[isa.Operation, _TaggedOperation], ...] = ()
    own: (
        Annotated[Send, PlainValidator(lambda plain: from_plain(Send, _untag(plain)[1]))] | None
    ) = None
    spread: LineGather | None = None
    lead: NonNegativeInt = 0
    sparse: bool = False
    code: bool = False
    table_bytes: NonNegativeInt = 0
    flow: str = ""

    @property
    def reads(self) -> tuple[str, ...]:
        return self.own.reads if self.own else ()

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.buffer, self.spread.buffer) if self.spread else (self.buffer,)


@dataclass(frozen=True)
class Collective(FabricInstruction):
    """Works along each row ("x") or each column ("y"), and leaves its result in `buffer`."""

    buffer: str
    axis: Axis

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.buffer,)

    @property
    def writes(self) -> tuple[str, ...]:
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


@dataclass(frozen=True)
class Exchange(Collective):
    """Among each stretch of `length` neighbours, from their tiles of `source`.

    `colors` has one entry for each set of routes that `collectives.patterns` lists.
    """

    source: str
    length: Annotated[int, Field(ge=2, le=MOST_FABRIC_SIDE)]
    algorithm: Algorithm = "chain"
    colors: tuple[Color, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.source,)


@dataclass(frozen=True)
class AllGather(Exchange):
    """Each PE gets its tile of `buffer` from those that hold the pieces.

    In a loop it fetches the chunk that is due `prefetch` turns later.
    """

    mnemonic = "all_gather"
    prefetch: Annotated[int, Field(ge=0, le=8)] = 0


@dataclass(frozen=True)
class ReducingCollective(Exchange):
    combine: isa.Combine = "add"


@dataclass(frozen=True)
class AllReduce(ReducingCollective):
    """Combines partial results, and gives every PE all of them."""

    mnemonic = "all_reduce"


@dataclass(frozen=True)
class ReduceScatter(ReducingCollective):
    """Combines partial results, and gives every PE its own piece."""

    mnemonic = "reduce_scatter"


INSTRUCTIONS: dict[str, type[Instruction]] = {
    kind.mnemonic: kind
    for kind in (
        *(Compute, Loop, End, Repeat, Next, Wait, Send, Recv),
        *(ChainReduce, Multicast, AllGather, AllReduce, ReduceScatter),
    )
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
TaggedInstruction = Annotated[Instruction, PlainValidator(_instruction)]
