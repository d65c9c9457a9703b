"""The nn dialect's ops. A model is one flat block of them, in dependency order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from dialects.diagnostics import Problem
from dialects.nn.regions import origin
from dialects.nn.types import Weight, WeightAttr, spec_of, tensor_type, weight_from_plain
from dialects.syntax import (
    Holding,
    RecordAttr,
    RecordOp,
    parse_attributes,
    parse_plain,
    print_plain,
    register_records,
)
from wafer_model.errors import Error
from wafer_model.isa import OPERATIONS, Operation, TensorSpec, make_operation
from wafer_model.records import from_plain, to_plain

T = TypeVar("T")


@dataclass(frozen=True)
class Named:
    name: str = ""
    replica: int = 0


def _defined(parser: Parser, operand: UnresolvedOperand) -> SSAValue:
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error("this value is used before its definition", operand.span)
    return values[operand.index]


class NnOp(IRDLOperation, Holding[T]):
    """`%y = nn.NAME %a, %b {fields} from "layer" : type`; passes may add `attributes`."""

    RECORD: ClassVar[type]
    # How many operands and results the op has; None is any number.
    ARITY: ClassVar[tuple[int | None, int | None]]

    args = var_operand_def()
    outs = var_result_def()
    fields = prop_def(RecordAttr)
    source = prop_def(RecordAttr)
    data = opt_prop_def(WeightAttr)

    def __init__(
        self,
        record: T,
        operands: Sequence[SSAValue] = (),
        results: Sequence[TensorSpec] = (),
        layer: str = "",
        weight: Weight | None = None,
    ) -> None:
        properties: dict[str, Attribute | None] = {
            "fields": RecordAttr(record),
            "source": RecordAttr(Named(layer)),
            "data": WeightAttr(weight) if weight else None,
        }
        types = [tensor_type(spec) for spec in results]
        super().__init__(operands=[operands], result_types=[types], properties=properties)

    @property
    def record(self) -> T:
        return self.fields.data

    @property
    def layer(self) -> str:
        """The name that the source model gives to the layer or node that this op came from."""
        return self.source.data.name

    @property
    def replica(self) -> int:
        return self.source.data.replica

    @replica.setter
    def replica(self, number: int) -> None:
        self.source = RecordAttr(Named(self.layer, number))

    @property
    def result(self) -> SSAValue:
        return self.results[0]

    @classmethod
    def _record_from(cls, plain: dict[str, Any]) -> T:
        return from_plain(cls.RECORD, plain)

    def _plain(self) -> dict[str, Any]:
        return to_plain(self.record)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        operands = []
        if cls.ARITY[0] != 0:
            while (operand := parser.parse_optional_unresolved_operand()) is not None:
                operands.append(_defined(parser, operand))
                if not parser.parse_optional_punctuation(","):
                    break
        plain = parse_plain(parser) if parser._current_token.text == "{" else {}
        layer = str(parse_plain(parser)) if parser.parse_optional_keyword("from") else ""
        replica = parser.parse_integer() if parser.parse_optional_keyword("replica") else 0
        attributes = parse_attributes(parser)
        types = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        values = plain.pop("values", None)
        try:
            properties = {
                "fields": RecordAttr(cls._record_from(plain)),
                "source": RecordAttr(Named(layer, replica)),
            }
            op = cls.create(operands=operands, result_types=types, properties=properties)
            if isinstance(op, DataOp) and types:
                op.data = WeightAttr(weight_from_plain(spec_of(op.result), values))
        except (Error, VerifyException, ValueError, TypeError) as error:
            parser.raise_error(str(error), start)
        op.attributes = attributes
        return op

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_ssa_value)
        if plain := self._plain() | (self.data.data.plain_values() if self.data else {}):
            printer.print_string(" ")
            print_plain(printer, plain)
        if self.layer:
            printer.print_string(" from ")
            printer.print_string_literal(self.layer)
        if self.replica:
            printer.print_string(f" replica {self.replica}")
        printer.print_op_attributes(self.attributes, print_keyword=True)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    def verify_(self) -> None:
        for wanted, found, what in zip(self.ARITY, (self.args, self.outs), ("operand", "result")):
            if wanted is not None and len(found) != wanted:
                raise VerifyException(f"{self.name} needs {wanted} {what}(s), not {len(found)}")
        for result in self.results:
            spec_of(result)


class ComputeOp(NnOp[Operation]):
    """One operation of the instruction set, on whole tensors."""

    ARITY: ClassVar[tuple[int | None, int | None]] = (None, 1)

    @classmethod
    def _record_from(cls, plain: dict[str, Any]) -> Operation:
        return make_operation(cls.name.removeprefix("nn."), plain)

    def _plain(self) -> dict[str, Any]:
        return self.record.attributes

    def verify_(self) -> None:
        super().verify_()
        try:
            inferred = self.record.infer(*map(spec_of, self.operands))
        except Error as error:
            raise VerifyException(str(error)) from None
        if inferred != spec_of(self.result):
            raise VerifyException(f"{self.name} gives {inferred}, not {spec_of(self.result)}")


COMPUTE_OPS: dict[str, type[ComputeOp]] = {
    name: irdl_op_definition(type(f"{name.title()}Op", (ComputeOp,), {"name": f"nn.{name}"}))
    for name in OPERATIONS
}


def compute_op(operation: Operation, operands: Sequence[SSAValue], layer: str) -> ComputeOp:
    result = operation.infer(*map(spec_of, operands))
    return COMPUTE_OPS[operation.name](operation, operands, [result], layer)


@dataclass(frozen=True)
class Boundary:
    """An input or output. `declared` is the model's dtype where the wafer holds a narrower one."""

    name: str
    declared: str | None = None


@dataclass(frozen=True)
class HostCall:
    """`model` is a one-node ONNX model in base64; `reason` says why it cannot be placed."""

    op_type: str
    reason: str
    model: str


class DataOp(NnOp[Named]):
    RECORD: ClassVar[type] = Named
    ARITY: ClassVar[tuple[int | None, int | None]] = (0, 1)

    @property
    def weight(self) -> Weight:
        assert self.data is not None
        return self.data.data

    def verify_(self) -> None:
        super().verify_()
        if self.data is None or self.weight.spec != spec_of(self.result):
            raise VerifyException(f"{self.name} needs a weight of type {spec_of(self.result)}")


@irdl_op_definition
class ConstantOp(DataOp):
    name = "nn.constant"


@irdl_op_definition
class StateOp(DataOp):
    """A tensor that lasts from step to step, as it stands when the step begins."""

    name = "nn.state"


@irdl_op_definition
class UpdateOp(NnOp[Named]):
    """Gives a state (the first operand) its value for the next step (the second)."""

    name = "nn.update"
    RECORD: ClassVar[type] = Named
    ARITY: ClassVar[tuple[int | None, int | None]] = (2, 0)

    def verify_(self) -> None:
        super().verify_()
        state, value = self.operands
        if not isinstance(origin(state).owner, StateOp) or state.type != value.type:
            raise VerifyException("nn.update needs an nn.state and a value of the same type")


@irdl_op_definition
class InputOp(NnOp[Boundary]):
    name = "nn.input"
    RECORD: ClassVar[type] = Boundary
    ARITY: ClassVar[tuple[int | None, int | None]] = (0, 1)


@irdl_op_definition
class OutputOp(NnOp[Boundary]):
    name = "nn.output"
    RECORD: ClassVar[type] = Boundary
    ARITY: ClassVar[tuple[int | None, int | None]] = (1, 0)


@irdl_op_definition
class HostOp(NnOp[HostCall]):
    """An op that only the host can run. Validation refuses it unless the user allows that."""

    name = "nn.host"
    RECORD: ClassVar[type] = HostCall
    ARITY: ClassVar[tuple[int | None, int | None]] = (None, None)


@irdl_op_definition
class ProblemOp(RecordOp[Problem]):
    """Something that a frontend could not import. Validation reports it with all the others."""

    name = "nn.problem"
    RECORD: ClassVar[type] = Problem


register_records(Named, Boundary, HostCall, *OPERATIONS.values())

NN = Dialect(
    "nn",
    [InputOp, OutputOp, ConstantOp, StateOp, UpdateOp, HostOp, ProblemOp, *COMPUTE_OPS.values()],
    [RecordAttr, WeightAttr],
)
