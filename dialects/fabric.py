"""The fabric dialect: the target, the kernels' rectangles, and the routes between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import PositiveInt
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Dialect, Operation
from xdsl.irdl import irdl_op_definition, prop_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from dialects.properties import FieldsOp, fields_op_definition
from dialects.syntax import RecordOp, located, parse_fields, print_fields
from wafer_model.limits import MOST_FABRIC_SIDE
from wafer_model.loader.network import Route
from wafer_model.target import WSE2, Target

# A kernel is named after a layer, as its group is. This keeps their symbols, and flows', apart.
_RECTANGLE = "rect$"


def kernel_symbol(name: str) -> str:
    return _RECTANGLE + name


def kernel_name(symbol: str) -> str:
    return symbol.removeprefix(_RECTANGLE)


def symbols_beside(op: Operation, kind: str) -> Iterator[str]:
    """The symbols that ops of this name define in the same block."""
    for other in op.parent.ops if op.parent else ():
        if other.name == kind and isinstance(name := other.properties.get("sym_name"), StringAttr):
            yield name.data


@irdl_op_definition
class TargetOp(RecordOp[Target]):
    """The constants in which the wafer differs from a WSE-2."""

    name = "fabric.target"
    RECORD: ClassVar[type] = Target


def target_of(module: ModuleOp) -> Target:
    return next((op.record for op in module.ops if isinstance(op, TargetOp)), WSE2)


@dataclass(frozen=True)
class Rectangle:
    name: str
    kind: str
    x: int
    y: int
    width: PositiveInt
    height: PositiveInt
    pitch: PositiveInt = 1
    gap: PositiveInt = 1


@fields_op_definition
class RectangleOp(FieldsOp[Rectangle]):
    """`fabric.rect @gemv {kind = "fc", x = 0, y = 0, width = 3, height = 2}` defines a kernel."""

    name = "fabric.rect"
    RECORD: ClassVar[type] = Rectangle
    OUTSIDE: ClassVar[tuple[str, ...]] = ("name",)
    sym_name = prop_def(StringAttr)
    traits = traits_def(SymbolOpInterface())

    def __init__(self, record: Rectangle, symbol: StringAttr | None = None) -> None:
        symbol = symbol or StringAttr(kernel_symbol(record.name))
        Operation.__init__(self, properties={"sym_name": symbol})
        self.record = record

    def _with_context(self, plain: dict[str, Any]) -> dict[str, Any]:
        return plain | {"name": kernel_name(self.sym_name.data)}

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = parser.parse_symbol_name()
        with located(parser):
            fields = parse_fields(parser) | {"name": kernel_name(symbol.data)}
            return cls(cls.record_from(fields), symbol)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        print_fields(printer, self.plain_fields())


@dataclass(frozen=True)
class Routes:
    """The router settings of one bus or collective: x, y, width, height, color, rx, tx, swap."""

    name: str
    rows: tuple[Route, ...]


@irdl_op_definition
class RoutesOp(RecordOp[Routes]):
    name = "fabric.routes"
    RECORD: ClassVar[type] = Routes

    def verify_(self) -> None:
        for row in self.record.rows:
            if not (0 < row.rx < 32 and 0 < row.tx < 32 and min(row.width, row.height) > 0):
                raise VerifyException(f"{list(row)} needs routers, and rx and tx masks of 1 to 31")
            if max(map(abs, row)) > MOST_FABRIC_SIDE:
                raise VerifyException(f"{list(row)} is outside any fabric")


@dataclass(frozen=True)
class Flow:
    """What the router chose for a transfer, and about how long it takes if nothing delays it."""

    name: str
    bus: str
    lanes: PositiveInt
    cycles: int


@fields_op_definition
class FlowOp(FieldsOp[Flow]):
    """`fabric.flow @f {bus = "bus0", lanes = 2, cycles = 200}`, for the `pe.flow` of that name."""

    name = "fabric.flow"
    RECORD: ClassVar[type] = Flow
    OUTSIDE: ClassVar[tuple[str, ...]] = ("name",)
    flow = prop_def(SymbolRefAttr)

    def __init__(self, record: Flow) -> None:
        Operation.__init__(self, properties={"flow": SymbolRefAttr(record.name)})
        self.record = record

    def _with_context(self, plain: dict[str, Any]) -> dict[str, Any]:
        return plain | {"name": self.flow.root_reference.data}

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name().data
        with located(parser):
            return cls(cls.record_from(parse_fields(parser) | {"name": name}))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_attribute(self.flow)
        print_fields(printer, self.plain_fields())

    def verify_(self) -> None:
        super().verify_()
        if self.record.name not in symbols_beside(self, "pe.flow"):
            raise VerifyException(f"there is no pe.flow {self.flow}")


FABRIC = Dialect("fabric", [TargetOp, RectangleOp, RoutesOp, FlowOp])
