"""The pe dialect: one program for each kernel, run by all its PEs."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Dialect, Operation, Region
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator
from xdsl.utils.exceptions import VerifyException

from dialects.fabric import Rectangle, RectangleOp
from dialects.nn import Named, Weight
from dialects.nn.types import WeightAttr, weight_from_plain
from dialects.syntax import RecordAttr, RecordOp, parse_checked, parse_plain, print_plain
from wafer_model.errors import Error
from wafer_model.isa import DTYPES
from wafer_model.loader.checks.dataflow import check_dataflow
from wafer_model.program.instructions import INSTRUCTIONS
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.records import from_plain, to_plain

# The values of resident buffers, by the `source` that each names.
Weights = Mapping[str, Weight]


@irdl_op_definition
class BufferOp(RecordOp[Buffer]):
    name = "pe.buffer"
    RECORD: ClassVar[type] = Buffer
    data = opt_prop_def(WeightAttr)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def build(plain: Any) -> Self:
            values = plain.pop("values", None) if isinstance(plain, dict) else None
            buffer = from_plain(Buffer, plain)
            if buffer.dtype not in DTYPES:
                raise Error(f"PEs hold no {buffer.dtype!r} values")
            if buffer.kind != "temporary" and not buffer.source:
                buffer = dataclasses.replace(buffer, source=buffer.name)
            op = cls(buffer)
            if buffer.resident:
                op.data = WeightAttr(weight_from_plain(buffer.spec, values))
            return op

        return parse_checked(parser, build)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_plain(
            printer, to_plain(self.record) | (self.data.data.plain_values() if self.data else {})
        )


INSTRUCTION_OPS: dict[type, type[RecordOp[Any]]] = {
    kind: irdl_op_definition(
        type(
            f"{kind.__name__}Op",
            (RecordOp,),
            {"name": f"pe.{name}", "RECORD": kind, "__annotations__": {"RECORD": ClassVar[type]}},
        )
    )
    for name, kind in INSTRUCTIONS.items()
}


@irdl_op_definition
class ProgramOp(IRDLOperation):
    """`pe.program "kernel" { buffers and instructions }`, for the fabric.rect of that name."""

    name = "pe.program"
    kernel = prop_def(RecordAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, kernel: str, ops: Iterable[Operation]) -> None:
        properties = {"kernel": RecordAttr(Named(kernel))}
        super().__init__(properties=properties, regions=[Region(Block(ops))])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = cls(str(parse_plain(parser)), [])
        for block in parser.parse_region().blocks:
            op.body.block.add_ops([block.detach_op(inner) for inner in list(block.ops)])
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_string_literal(self.kernel.data.name)
        printer.print_string(" ")
        printer.print_region(self.body)

    def as_kernel(self) -> Kernel:
        name = self.kernel.data.name
        # The rectangle usually comes just before, which spares a search of the whole module.
        siblings = itertools.chain([self.prev_op], self.parent.ops if self.parent else ())
        rectangles = (op.record for op in siblings if isinstance(op, RectangleOp))
        if (rectangle := next((r for r in rectangles if r.name == name), None)) is None:
            raise Error(f"pe.program {name!r} needs a fabric.rect of that name")
        records = [getattr(op, "record", None) for op in self.body.ops]
        buffers = [record for record in records if isinstance(record, Buffer)]
        program = [record for record in records if type(record) in INSTRUCTION_OPS]
        if len(buffers) + len(program) < len(records):
            raise Error(f"pe.program {name!r} may hold only pe buffers and instructions")
        return Kernel(**dataclasses.asdict(rectangle)).with_contents(buffers, program)

    def verify_(self) -> None:
        try:
            check_dataflow(self.as_kernel())
        except Error as error:
            raise VerifyException(str(error)) from None


def read_kernels(module: ModuleOp) -> tuple[list[Kernel], dict[str, Weight]]:
    programs = [op for op in module.ops if isinstance(op, ProgramOp)]
    weights = {
        op.record.source: op.data.data
        for program in programs
        for op in program.body.ops
        if isinstance(op, BufferOp) and op.data
    }
    return [program.as_kernel() for program in programs], weights


def write_kernels(module: ModuleOp, kernels: Iterable[Kernel], weights: Weights) -> None:
    """Replaces the module's rectangles and programs."""
    block = module.body.block
    for op in [op for op in block.ops if isinstance(op, RectangleOp | ProgramOp)]:
        block.erase_op(op)
    for kernel in kernels:
        fields = {
            field.name: getattr(kernel, field.name) for field in dataclasses.fields(Rectangle)
        }
        buffers = [BufferOp(buffer) for buffer in kernel.buffers]
        for op in buffers:
            if op.record.resident:
                op.data = WeightAttr(weights[op.record.source])
        steps = [INSTRUCTION_OPS[type(step)](step) for step in kernel.program]
        block.add_ops([RectangleOp(Rectangle(**fields)), ProgramOp(kernel.name, buffers + steps)])


PE = Dialect("pe", [ProgramOp, BufferOp, *INSTRUCTION_OPS.values()])
