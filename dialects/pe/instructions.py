"""One op for each instruction. Its buffers are its operands, and its other fields properties."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    SymbolRefAttr,
    i32,
)
from xdsl.ir import Block, Data, Operation, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_attr_definition,
    operand_def,
    opt_operand_def,
    region_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from dialects.pe.buffers import TilesType, name_of, parse_buffer
from dialects.properties import FieldsOp, Form, attribute_of, fields_op_definition
from dialects.syntax import Symbol, located, parse_checked, parse_fields, print_fields, print_plain
from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.program import instructions as pe
from wafer_model.records import from_plain, to_plain

T = TypeVar("T", bound=pe.Instruction)
Buffers = Mapping[str, SSAValue]
_SEGMENTS = AttrSizedOperandSegments.attribute_name


@irdl_attr_definition
class OperationAttr(Data[isa.Operation]):
    """`#pe.operation<{op = "contract", equation = "mk,k->m"}>`: one of `wafer_model.isa`."""

    name = "pe.operation"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> isa.Operation:
        def build(plain: Any) -> isa.Operation:
            fields = {"operation": plain, "inputs": [], "output": ""}
            return from_plain(pe.Compute, fields).operation

        with parser.in_angle_brackets():
            return parse_checked(parser, build)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_plain(printer, self.data.tagged())


def _leg(record: pe.Send | pe.LineGather) -> Any:
    """A part of a receive, less its buffer."""
    fields = to_plain(record)
    del fields["buffer"]
    return attribute_of({key: Symbol(x) if key == "flow" else x for key, x in fields.items()})


_FLOW = Form(SymbolRefAttr, functools.lru_cache(maxsize=4096)(SymbolRefAttr))
_segments = functools.cache(functools.partial(DenseArrayBase.from_list, i32))


class InstructionOp(FieldsOp[T]):
    """`pe.NAME %a, %b into %c {fields}`, or `pe.NAME %a {fields}` if it has one buffer."""

    def __init__(self, record: T, buffers: Buffers) -> None:
        Operation.__init__(self, operands=[buffers[name] for name in self.names_in(record)])
        self.record = record

    @classmethod
    def names_in(cls, record: Any) -> Sequence[str]:
        """The buffers that a record names, in the order of the operands."""
        return [getattr(record, field) for field in cls.OUTSIDE]

    @classmethod
    def _named(cls, plain: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """The inverse of `names_in`."""
        if len(names) != len(cls.OUTSIDE):
            raise Error(f"{cls.name} takes {len(cls.OUTSIDE)} buffer(s)")
        return plain | dict(zip(cls.OUTSIDE, names))

    def _context(self) -> Any:
        return tuple(map(name_of, self.operands))

    def _with_context(self, plain: dict[str, Any]) -> dict[str, Any]:
        return self._named(plain, self._context())

    @classmethod
    def _parse_operands(cls, parser: Parser) -> list[SSAValue]:
        operands = [parse_buffer(parser)] if cls.OUTSIDE else []
        if len(cls.OUTSIDE) > 1:
            parser.parse_keyword("into")
            operands.append(parse_buffer(parser))
        return operands

    @classmethod
    def _from_text(cls, plain: dict[str, Any], operands: Sequence[SSAValue]) -> Self:
        if stray := plain.keys() - cls.FIELDS.keys():
            raise Error(f"{cls.name} has no field {min(stray)!r}")
        # Buffers get their names only at the program's end, so numbers stand in for them.
        buffers = {str(number): operand for number, operand in enumerate(operands)}
        op = cls(cls.record_from(cls._named(plain, list(buffers))), buffers)
        op._known = None
        return op

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = cls._parse_operands(parser)
        with located(parser):
            return cls._from_text(parse_fields(parser), operands)

    def _print_operands(self, printer: Printer, words: Sequence[str] = (" ", " into ")) -> None:
        for word, operand in zip(words, self.operands):
            printer.print_string(word)
            printer.print_ssa_value(operand)

    def print(self, printer: Printer) -> None:
        self._print_operands(printer)
        print_fields(printer, self.plain_properties())


@fields_op_definition
class ComputeOp(InstructionOp[pe.Compute]):
    """`pe.compute %a, %x into %y {op = "contract", equation = "mk,k->m"} from "layer"`."""

    name = "pe.compute"
    RECORD: ClassVar[type] = pe.Compute
    OUTSIDE: ClassVar[tuple[str, ...]] = ("inputs", "output")
    FORMS: ClassVar[Mapping[str, Form]] = {"operation": Form(OperationAttr, OperationAttr)}
    inputs = var_operand_def(TilesType)
    output = operand_def(TilesType)

    @classmethod
    def names_in(cls, record: pe.Compute) -> Sequence[str]:
        return (*record.inputs, record.output)

    @classmethod
    def _named(cls, plain: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        return plain | {"inputs": names[:-1], "output": names[-1]}

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        inputs = []
        if not parser.parse_optional_keyword("into"):
            inputs = parser.parse_comma_separated_list(
                parser.Delimiter.NONE, lambda: parse_buffer(parser)
            )
            parser.parse_keyword("into")
        operands = [*inputs, parse_buffer(parser)]
        with located(parser):
            operation = parse_fields(parser)
            layer = parser.parse_str_literal() if parser.parse_optional_keyword("from") else ""
            return cls._from_text({"operation": operation, "layer": layer}, operands)

    def print(self, printer: Printer) -> None:
        count = len(self.operands) - 1
        self._print_operands(printer, [*[" ", *[", "] * count][:count], " into "])
        print_fields(printer, self.record.operation.tagged())
        if layer := self.record.layer:
            printer.print_string(" from ")
            printer.print_string_literal(layer)


@fields_op_definition
class LoopOp(InstructionOp[pe.Loop]):
    """`pe.loop 4 {...}` runs its body once for each chunk."""

    name = "pe.loop"
    RECORD: ClassVar[type] = pe.Loop
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, record: pe.Loop, buffers: Buffers) -> None:
        super().__init__(record, buffers)
        self.add_region(Region(Block()))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with located(parser):
            op = cls._from_text({"turns": parser.parse_integer()}, ())
        op.body.block.add_ops(parse_ops(parser))
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.record.turns} ")
        printer.print_region(self.body, print_empty_block=False)


@fields_op_definition
class RepeatOp(InstructionOp[pe.Repeat]):
    """`pe.repeat 32 counting %turn {...}` runs its body so many times."""

    name = "pe.repeat"
    RECORD: ClassVar[type] = pe.Repeat
    OUTSIDE: ClassVar[tuple[str, ...]] = ("counter",)
    counter = operand_def(TilesType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, record: pe.Repeat, buffers: Buffers) -> None:
        super().__init__(record, buffers)
        self.add_region(Region(Block()))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        turns = parser.parse_integer()
        parser.parse_keyword("counting")
        operands = cls._parse_operands(parser)
        with located(parser):
            op = cls._from_text({"turns": turns}, operands)
        op.body.block.add_ops(parse_ops(parser))
        return op

    def print(self, printer: Printer) -> None:
        self._print_operands(printer, [f" {self.record.turns} counting "])
        printer.print_string(" ")
        printer.print_region(self.body, print_empty_block=False)


def parse_ops(parser: Parser) -> list[Operation]:
    """The ops between braces. The values that they define stay known to the parser."""
    parser.parse_punctuation("{")
    ops = list(iter(parser.parse_optional_operation, None))
    parser.parse_punctuation("}")
    return ops


@fields_op_definition
class WaitOp(InstructionOp[pe.Wait]):
    """A token is a name and no value, since a wait may be for the turn or the step before."""

    name = "pe.wait"
    RECORD: ClassVar[type] = pe.Wait


class _InPlaceOp(InstructionOp[T]):
    OUTSIDE: ClassVar[tuple[str, ...]] = ("buffer",)
    buffer = operand_def(TilesType)


@fields_op_definition
class SendOp(_InPlaceOp[pe.Send]):
    name = "pe.send"
    RECORD: ClassVar[type] = pe.Send
    FORMS: ClassVar[Mapping[str, Form]] = {"flow": _FLOW}


@fields_op_definition
class RecvOp(InstructionOp[pe.Recv]):
    """`pe.recv %x sending %y through %shares {own = {...}, spread = {...}}` has both of its
    optional parts: a send of its own, and a second leg."""

    name = "pe.recv"
    RECORD: ClassVar[type] = pe.Recv
    OUTSIDE: ClassVar[tuple[str, ...]] = ("buffer",)
    FORMS: ClassVar[Mapping[str, Form]] = {
        "flow": _FLOW,
        "views": Form(ArrayAttr[OperationAttr], lambda views: ArrayAttr(map(OperationAttr, views))),
        "own": Form(DictionaryAttr, _leg),
        "spread": Form(DictionaryAttr, _leg),
    }
    _PARTS: ClassVar[Mapping[str, str]] = {"own": "sending", "spread": "through"}
    buffer = operand_def(TilesType)
    sent = opt_operand_def(TilesType)
    shares = opt_operand_def(TilesType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    def __init__(self, record: pe.Recv, buffers: Buffers) -> None:
        sizes = _segments((1, int(bool(record.own)), int(bool(record.spread))))
        operands = [buffers[name] for name in self.names_in(record)]
        Operation.__init__(self, operands=operands, properties={_SEGMENTS: sizes})
        self.record = record

    @classmethod
    def names_in(cls, record: pe.Recv) -> Sequence[str]:
        return [part.buffer for part in (record, record.own, record.spread) if part]

    @classmethod
    def _named(cls, plain: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        parts = [part for part in cls._PARTS if isinstance(plain.get(part), dict)]
        if len(names) != 1 + len(parts):
            raise Error("`own` goes with `sending %buffer`, and `spread` with `through %buffer`")
        named = {part: plain[part] | {"buffer": name} for part, name in zip(parts, names[1:])}
        if "own" in named:
            named["own"]["op"] = pe.Send.mnemonic
        return plain | named | {"buffer": names[0]}

    @classmethod
    def _parse_operands(cls, parser: Parser) -> list[SSAValue]:
        operands = [parse_buffer(parser)]
        for word in cls._PARTS.values():
            operands += [parse_buffer(parser)] if parser.parse_optional_keyword(word) else []
        return operands

    def print(self, printer: Printer) -> None:
        words = [f" {word} " for part, word in self._PARTS.items() if part in self.properties]
        self._print_operands(printer, [" ", *words])
        print_fields(printer, self.plain_properties())


@fields_op_definition
class ReduceOp(_InPlaceOp[pe.ChainReduce]):
    name = "pe.reduce"
    RECORD: ClassVar[type] = pe.ChainReduce


@fields_op_definition
class BroadcastOp(_InPlaceOp[pe.Multicast]):
    name = "pe.broadcast"
    RECORD: ClassVar[type] = pe.Multicast


class _ExchangeOp(InstructionOp[T]):
    OUTSIDE: ClassVar[tuple[str, ...]] = ("source", "buffer")
    source = operand_def(TilesType)
    buffer = operand_def(TilesType)


@fields_op_definition
class AllGatherOp(_ExchangeOp[pe.AllGather]):
    name = "pe.all_gather"
    RECORD: ClassVar[type] = pe.AllGather


@fields_op_definition
class AllReduceOp(_ExchangeOp[pe.AllReduce]):
    name = "pe.all_reduce"
    RECORD: ClassVar[type] = pe.AllReduce


@fields_op_definition
class ReduceScatterOp(_ExchangeOp[pe.ReduceScatter]):
    name = "pe.reduce_scatter"
    RECORD: ClassVar[type] = pe.ReduceScatter


INSTRUCTION_OPS: dict[type, type[InstructionOp[Any]]] = {
    op.RECORD: op
    for op in (
        *(ComputeOp, LoopOp, RepeatOp, WaitOp, SendOp, RecvOp),
        *(ReduceOp, BroadcastOp, AllGatherOp, AllReduceOp, ReduceScatterOp),
    )
}
