"""Buffers are SSA values. Their type gives the whole tensor, and how the PEs share it."""

import functools
import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Data, Operation, OpResult, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition, operand_def, opt_prop_def, result_def, traits_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from dialects.nn.types import WeightAttr, tensor_type
from dialects.nn.weights import Weight, weight_from_plain
from dialects.properties import FieldsOp, fields_op_definition
from dialects.syntax import located, parse_checked, parse_fields, print_fields, print_plain
from wafer_model.errors import Error
from wafer_model.isa import DTYPES, Shape, TensorSpec
from wafer_model.program.kernel import Buffer
from wafer_model.program.layout import Layout
from wafer_model.records import from_plain, to_plain

_ELEMENTS = {dtype: tensor_type(TensorSpec((), dtype)).element_type for dtype in DTYPES}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}
# The names that a printer keeps as they are. It would drop a suffix such as _1.
_PRINTABLE = re.compile(r"(?!.*_\d+$)[A-Za-z_][\w.]*", re.ASCII)


class Tiles(NamedTuple):
    shape: Shape
    dtype: str
    splits: Layout


@irdl_attr_definition
class TilesType(Data[Tiles], TypeAttribute):
    """`!pe.tiles<4x6xf32, [{axis = "y", parts = 2, step = 2}, none]>`, or with no splits."""

    name = "pe.tiles"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tiles:
        with parser.in_angle_brackets():
            shape, element = parser.parse_ranked_shape()
            if element not in _DTYPES or min(shape, default=0) < 0:
                parser.raise_error("a buffer needs a static shape and a type that PEs hold")
            splits = ()
            if parser.parse_optional_punctuation(","):
                fields = {"name": "", "shape": shape}
                splits = parse_checked(
                    parser, lambda plain: from_plain(Buffer, fields | {"splits": plain}).splits
                )
        return Tiles(tuple(shape), _DTYPES[element], splits)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string("".join(f"{size}x" for size in self.data.shape))
            printer.print_attribute(_ELEMENTS[self.data.dtype])
            if self.data.splits:
                printer.print_string(", ")
                print_plain(printer, to_plain(self.data.splits))


_tiles_type = functools.lru_cache(maxsize=4096)(TilesType)


def _hint(name: str) -> str | None:
    return name if _PRINTABLE.fullmatch(name) else None


def name_of(value: SSAValue) -> str:
    """What the artifact calls a buffer."""
    if isinstance(value, OpResult) and isinstance(value.op, MemoryOp):
        name = value.op.properties.get("name")
        return name.data if isinstance(name, StringAttr) else ""
    raise Error("an operand must come from a pe.buffer or a pe.window")


def parse_buffer(parser: Parser) -> SSAValue:
    operand = parser.parse_unresolved_operand()
    if not (values := parser.ssa_values.get(operand.operand_name)):
        parser.raise_error(f"there is no buffer %{operand.operand_name} yet", operand.span)
    return values[0]


class MemoryOp(FieldsOp[Buffer]):
    """Defines a buffer. One whose text gives no `name` is named after its value."""

    RECORD: ClassVar[type] = Buffer
    OUTSIDE: ClassVar[tuple[str, ...]] = Tiles._fields
    result = result_def(TilesType)
    data = opt_prop_def(WeightAttr)

    def __init__(self, record: Buffer, *operands: SSAValue, weight: Weight | None = None) -> None:
        if record.dtype not in DTYPES:
            raise Error(f"PEs hold no {record.dtype!r} values")
        Operation.__init__(
            self,
            operands=operands,
            result_types=[_tiles_type(Tiles(record.shape, record.dtype, record.splits))],
            properties={"data": WeightAttr(weight)} if weight else {},
        )
        self.record = record
        self.results[0].name_hint = _hint(record.name)

    def rename(self, name: str) -> None:
        self.properties["name"] = StringAttr(name)
        self.result.name_hint = _hint(name)

    def _context(self) -> Any:
        return self.results[0].type, *map(name_of, self.operands)

    def _with_context(self, plain: dict[str, Any]) -> dict[str, Any]:
        if plain.get("kind", "temporary") != "temporary":
            plain = {"source": plain.get("name", "")} | plain
        return plain | self.result.type.data._asdict()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = [parse_buffer(parser) for _ in cls.get_irdl_definition().operands]
        with located(parser):
            plain = parse_fields(parser)
            parser.parse_punctuation(":")
            if not isinstance(tiles := parser.parse_type(), TilesType):
                raise Error("a buffer's type is !pe.tiles<...>")
            if stray := plain.keys() - {*cls.FIELDS, "values"}:
                raise Error(f"{cls.name} has no field {min(stray)!r}")
            values = plain.pop("values", None)
            record = cls.record_from({"name": ""} | plain | tiles.data._asdict())
            if values is not None and not record.resident:
                raise Error('only a buffer of kind "constant" or "state" has values')
            weight = weight_from_plain(record.spec, values) if record.resident else None
            op = cls(record, *operands, weight=weight)
        # Its source and its name may be left to the program, which knows the values' names.
        op._known = None
        return op

    def print(self, printer: Printer) -> None:
        for operand in self.operands:
            printer.print_string(" ")
            printer.print_ssa_value(operand)
        fields, name = self.plain_properties(), name_of(self.result)
        implied = {"name": self.result.name_hint, "source": name}
        fields = {key: value for key, value in fields.items() if value != implied.get(key)}
        print_fields(printer, fields | (self.data.data.plain_values() if self.data else {}))
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)


@fields_op_definition
class BufferOp(MemoryOp):
    """`%w = pe.buffer {kind = "constant", values = [...]} : !pe.tiles<...>`."""

    name = "pe.buffer"

    def verify_(self) -> None:
        super().verify_()
        record = self.record
        if record.kind == "window":
            raise VerifyException("a window is written `pe.window %source`")
        if (self.data and self.data.data.spec) != (record.spec if record.resident else None):
            raise VerifyException("a constant or a state, and no other, has data of its own type")


@fields_op_definition
class WindowOp(MemoryOp):
    """`%part = pe.window %whole : !pe.tiles<...>` is the same memory, in finer tiles."""

    name = "pe.window"
    FIXED: ClassVar[Mapping[str, Any]] = {"kind": "window"}
    OUTSIDE: ClassVar[tuple[str, ...]] = (*Tiles._fields, "source")
    source = operand_def(TilesType)
    traits = traits_def(Pure())

    def _with_context(self, plain: dict[str, Any]) -> dict[str, Any]:
        return super()._with_context(plain) | {"source": name_of(self.source)}
