"""The nn dialect's ops. A model is one block of them, in dependency order."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeVar

from xdsl import ir
from xdsl.dialects.builtin import (
    I64,
    IntegerAttr,
    ModuleOp,
    NameLoc,
    NoneAttr,
    StringAttr,
    TensorType,
    UnknownLoc,
    i64,
)
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import (
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.pattern_rewriter import RewritePattern
from xdsl.printer import Printer
from xdsl.traits import Commutative, HasCanonicalizationPatternsTrait, Pure
from xdsl.utils.exceptions import VerifyException

from dialects.diagnostics import Problem
from dialects.nn.regions import origin
from dialects.nn.types import WeightAttr, spec_of, tensor_type
from dialects.nn.weights import Weight, weight_from_plain
from dialects.properties import FieldsOp, fields_op_definition
from dialects.syntax import (
    RecordAttr,
    parse_attributes,
    parse_plain,
    print_plain,
    register_records,
)
from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.isa import Operation, TensorSpec
from wafer_model.limits import MOST_TURNS

T = TypeVar("T")
TURN = TensorSpec((), "int32")


@dataclass(frozen=True)
class Named:
    name: str = ""
    replica: int = 0


def _defined(parser: Parser, operand: UnresolvedOperand) -> SSAValue:
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error("this value is used before its definition", operand.span)
    return values[operand.index]


@functools.lru_cache(maxsize=4096)
def _location(layer: str) -> NameLoc | UnknownLoc:
    return NameLoc(StringAttr(layer), NoneAttr()) if layer else UnknownLoc()


class NnOp(FieldsOp[T]):
    """`%y = nn.NAME %a, %b {fields} from "layer" : type`; passes may add `attributes`.

    The layer is the op's location, so it does not keep equal ops apart. The replica does.
    """

    replica_number = opt_prop_def(IntegerAttr[I64], prop_name="replica")

    def __init__(
        self,
        record: T,
        operands: Sequence[SSAValue] = (),
        results: Sequence[TensorSpec] = (),
        layer: str = "",
        weight: Weight | None = None,
    ) -> None:
        ir.Operation.__init__(
            self,
            operands=operands,
            result_types=[tensor_type(spec) for spec in results],
            properties={"data": WeightAttr(weight)} if weight else {},
            location=_location(layer),
        )
        self.record = record

    @property
    def layer(self) -> str:
        """The name that the source model gives to the layer or node that this op came from."""
        return self.location.desc.data if isinstance(self.location, NameLoc) else ""

    @layer.setter
    def layer(self, name: str) -> None:
        self.location = _location(name)

    @property
    def replica(self) -> int:
        number = self.replica_number
        return 0 if number is None else number.value.data

    @replica.setter
    def replica(self, number: int) -> None:
        self.replica_number = IntegerAttr(number, i64) if number else None

    @property
    def source(self) -> Named:
        return Named(self.layer, self.replica)

    @property
    def result(self) -> SSAValue:
        return self.results[0]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        operands = []
        if cls.get_irdl_definition().operands:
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
        op = cls.create(operands=operands, result_types=types, attributes=attributes)
        try:
            values = plain.pop("values", None)
            op.layer, op.replica, op.record = layer, replica, cls.record_from(plain)
            if isinstance(op, DataOp) and types:
                op.data = WeightAttr(weight_from_plain(spec_of(op.result), values))
        except (Error, VerifyException, ValueError, TypeError) as error:
            parser.raise_error(str(error), start)
        return op

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_ssa_value)
        if plain := self.plain_fields():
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
        super().verify_()
        for result in self.results:
            spec_of(result)


class ComputeOp(NnOp[Operation]):
    """One operation of the instruction set, on whole tensors."""

    out = result_def(TensorType)

    def verify_(self) -> None:
        super().verify_()
        try:
            inferred = self.record.infer(*map(spec_of, self.operands))
        except Error as error:
            raise VerifyException(str(error)) from None
        if inferred != spec_of(self.result):
            raise VerifyException(f"{self.name} gives {inferred}, not {spec_of(self.result)}")


class _Folds(HasCanonicalizationPatternsTrait):
    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        from dialects.nn.rewriter import Rewriter, RulePattern  # It builds these ops.

        return (RulePattern(Rewriter(ModuleOp([]))),)


# An operation that is not listed takes any number of operands, which its `infer` then checks.
_OPERANDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((isa.View, isa.Broadcast, isa.Convert, isa.Bitcast), ("operand",)),
    **dict.fromkeys((isa.Narrow, isa.Widen, isa.Reduce, isa.Pool), ("operand",)),
    **dict.fromkeys((isa.Patches, isa.Cumulative, isa.Argsort), ("operand",)),
    isa.Iota: (),
    isa.Contract: ("lhs", "rhs"),
    isa.MergeRank: ("others", "own"),
    isa.Conv: ("image", "filters"),
    isa.Gather: ("table", "indices"),
    isa.Scatter: ("table", "indices", "updates"),
}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne"})


def _operand_names(name: str, kind: type) -> Sequence[str] | None:
    if kind is not isa.Map:
        return next((_OPERANDS[base] for base in kind.__mro__ if base in _OPERANDS), None)
    arity = isa.FUNCTIONS[name].arity
    return {1: ["operand"], 2: ["lhs", "rhs"]}.get(arity, [f"operand{n}" for n in range(arity)])


def _define(name: str, kind: type[Operation]) -> type[ComputeOp]:
    names = _operand_names(name, kind)
    operands = (
        {"inputs": var_operand_def(TensorType)}
        if names is None
        else {operand: operand_def(TensorType) for operand in names}
    )
    members = {
        "name": f"nn.{name}",
        "__annotations__": dict.fromkeys(("RECORD", "FIXED"), ClassVar[Any]),
        "RECORD": kind,
        "FIXED": {"function": name} if kind is isa.Map else {},
        "traits": traits_def(Pure(), _Folds(), *[Commutative()] * (name in _COMMUTATIVE)),
    }
    return fields_op_definition(type(f"{name.title()}Op", (ComputeOp,), members | operands))


COMPUTE_OPS = {name: _define(name, kind) for name, kind in isa.OPERATIONS.items()}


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
    """`model` is a small ONNX model in base64; `reason` says why it cannot be placed."""

    op_type: str
    reason: str
    model: str


class DataOp(NnOp[Named]):
    RECORD: ClassVar[type] = Named
    data = prop_def(WeightAttr)
    out = result_def(TensorType)

    @property
    def weight(self) -> Weight:
        return self.data.data

    def plain_fields(self) -> dict[str, Any]:
        return super().plain_fields() | self.weight.plain_values()

    def verify_(self) -> None:
        super().verify_()
        if self.weight.spec != spec_of(self.result):
            raise VerifyException(f"{self.name} needs a weight of type {spec_of(self.result)}")


@fields_op_definition
class ConstantOp(DataOp):
    name = "nn.constant"
    traits = traits_def(Pure())


@fields_op_definition
class StateOp(DataOp):
    """A tensor that lasts from step to step, as it stands when the step begins."""

    name = "nn.state"


@fields_op_definition
class UpdateOp(NnOp[Named]):
    """Gives a state its value for the next step."""

    name = "nn.update"
    RECORD: ClassVar[type] = Named
    state = operand_def(TensorType)
    value = operand_def(TensorType)

    def verify_(self) -> None:
        super().verify_()
        if not isinstance(origin(self.state).owner, StateOp) or self.state.type != self.value.type:
            raise VerifyException("nn.update needs an nn.state and a value of the same type")


@dataclass(frozen=True)
class Scan:
    """`over` is set where a pass made the loop, to cut a batch or a large tensor."""

    count: int
    over: Literal["micro_batches", "chunks"] | None = None


@fields_op_definition
class ScanOp(NnOp[Scan]):
    """A loop of `count` turns. Its result is the turn, from 0. `dialects.nn.loops` says which ops
    are in it. An outer loop's scan comes before an inner one's."""

    name = "nn.scan"
    RECORD: ClassVar[type] = Scan
    out = result_def(TensorType)

    def verify_(self) -> None:
        super().verify_()
        if not 0 < self.record.count <= MOST_TURNS or spec_of(self.result) != TURN:
            raise VerifyException(f"nn.scan needs a count of 1 to {MOST_TURNS}, and gives {TURN}")


@fields_op_definition
class CarryOp(NnOp[Named]):
    """`first` in a loop's first turn, and then what its `nn.last` was given in the turn before.

    A scalar `first` fills it.
    """

    name = "nn.carry"
    RECORD: ClassVar[type] = Named
    turn = operand_def(TensorType)
    first = operand_def(TensorType)
    out = result_def(TensorType)

    def verify_(self) -> None:
        super().verify_()
        spec = spec_of(self.out)
        fits = spec_of(self.first) in (spec, TensorSpec((), spec.dtype))
        if not (isinstance(origin(self.turn).owner, ScanOp) and fits):
            raise VerifyException("nn.carry needs an nn.scan and a value of its own type")


@fields_op_definition
class LastOp(NnOp[Named]):
    """Gives a carry its value for the next turn. Its result is that of the last turn."""

    name = "nn.last"
    RECORD: ClassVar[type] = Named
    carry = operand_def(TensorType)
    value = operand_def(TensorType)
    out = result_def(TensorType)

    def verify_(self) -> None:
        super().verify_()
        alike = self.carry.type == self.value.type == self.out.type
        if not (isinstance(origin(self.carry).owner, CarryOp) and alike):
            raise VerifyException("nn.last needs an nn.carry and a value of the same type")


@fields_op_definition
class InputOp(NnOp[Boundary]):
    """Not pure: an input that nothing reads is still part of the model's interface.

    In a phase, the host may send another tensor in each of some loops' `turns`.
    """

    name = "nn.input"
    RECORD: ClassVar[type] = Boundary
    turns = var_operand_def(TensorType)
    out = result_def(TensorType)


@fields_op_definition
class OutputOp(NnOp[Boundary]):
    name = "nn.output"
    RECORD: ClassVar[type] = Boundary
    value = operand_def(TensorType)


@fields_op_definition
class HostOp(NnOp[HostCall]):
    """An op that only the host can run. Validation refuses it unless the user allows that."""

    name = "nn.host"
    RECORD: ClassVar[type] = HostCall
    inputs = var_operand_def(TensorType)
    outs = var_result_def(TensorType)


@fields_op_definition
class ProblemOp(FieldsOp[Problem]):
    """Something that a frontend could not import. Validation reports it with all the others."""

    name = "nn.problem"
    RECORD: ClassVar[type] = Problem


register_records(Named)

NN = Dialect(
    "nn",
    [
        *(InputOp, OutputOp, ConstantOp, StateOp, UpdateOp, HostOp, ProblemOp),
        *(ScanOp, CarryOp, LastOp),
        *COMPUTE_OPS.values(),
    ],
    [RecordAttr, WeightAttr],
)
