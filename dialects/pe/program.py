"""A kernel's program as an op, and the way between such ops and the artifact's `Kernel`."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, region_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from dialects.fabric import FlowOp, Rectangle, RectangleOp, kernel_symbol, symbols_beside
from dialects.nn import Weight
from dialects.pe.buffers import BufferOp, MemoryOp, WindowOp, name_of
from dialects.pe.instructions import INSTRUCTION_OPS, InstructionOp, LoopOp, RepeatOp, parse_ops
from wafer_model.errors import Error
from wafer_model.loader.checks.dataflow import check_dataflow
from wafer_model.program.instructions import End, Instruction, Next, Recv, Send
from wafer_model.program.kernel import Buffer, Kernel

# The values of resident buffers, by the `source` that each names.
Weights = Mapping[str, Weight]


@irdl_op_definition
class DeclareFlowOp(IRDLOperation):
    """`pe.flow @f` names a transfer, so that the router can pair its send and its receive."""

    name = "pe.flow"
    sym_name = prop_def(StringAttr)
    traits = traits_def(SymbolOpInterface())

    def __init__(self, name: str) -> None:
        Operation.__init__(self, properties={"sym_name": StringAttr(name)})

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parser.parse_symbol_name().data)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)


def _flows(program: Iterable[Instruction]) -> Iterator[str]:
    for step in program:
        for end in (step, step.own) if isinstance(step, Recv) else (step,):
            if isinstance(end, Send | Recv) and end.flow:
                yield end.flow


def _body(buffers: Iterable[Buffer], program: Iterable[Instruction], weights: Weights) -> Block:
    blocks, values = [Block()], dict[str, SSAValue]()
    for buffer in buffers:
        if buffer.kind == "window":
            if buffer.source not in values:
                raise Error(f"there is no buffer {buffer.source!r} before its window")
            op = WindowOp(buffer, values[buffer.source])
        else:
            op = BufferOp(buffer, weight=weights[buffer.source] if buffer.resident else None)
        values[buffer.name] = op.results[0]
        blocks[0].add_op(op)
    for step in program:
        if isinstance(step, End | Next):
            if len(blocks) == 1:
                raise Error("an end has no loop")
            blocks.pop()
            continue
        try:
            op = INSTRUCTION_OPS[type(step)](step, values)
        except KeyError as name:
            raise Error(f"there is no buffer {name}") from None
        blocks[-1].add_op(op)
        blocks += [op.body.block] if isinstance(op, LoopOp | RepeatOp) else []
    if len(blocks) > 1:
        raise Error("a loop has no end")
    return blocks[0]


@irdl_op_definition
class ProgramOp(IRDLOperation):
    """`pe.program @kernel { buffers and instructions }`, for that fabric.rect."""

    name = "pe.program"
    kernel = prop_def(SymbolRefAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), IsolatedFromAbove())

    def __init__(
        self, name: str, buffers: Iterable[Buffer], program: Iterable[Instruction], weights: Weights
    ) -> None:
        try:
            body = Region(_body(buffers, program, weights))
        except Error as error:
            raise Error(f"kernel {name!r}: {error}") from None
        properties = {"kernel": SymbolRefAttr(kernel_symbol(name))}
        Operation.__init__(self, properties=properties, regions=[body])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kernel = SymbolRefAttr(parser.parse_symbol_name())
        outer, parser.ssa_values = parser.ssa_values, {}
        body = Region(Block(parse_ops(parser)))
        for name, (value, *_) in parser.ssa_values.items():
            if isinstance(op := value.owner, MemoryOp):
                op.rename(name_of(value) or name)
        parser.ssa_values = outer
        return cls.create(properties={"kernel": kernel}, regions=[body])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_attribute(self.kernel)
        printer.print_string(" ")
        printer.print_region(self.body, print_empty_block=False)

    def _records(self, block: Block) -> Iterator[Buffer | Instruction]:
        for op in block.ops:
            if not isinstance(op, MemoryOp | InstructionOp):
                raise Error(f"pe.program {self.kernel} may hold only pe buffers and instructions")
            yield op.record
            if isinstance(op, LoopOp | RepeatOp):
                yield from self._records(op.body.block)
                yield End() if isinstance(op, LoopOp) else Next()

    def flows(self) -> Iterator[str]:
        return _flows(x for x in self._records(self.body.block) if isinstance(x, Instruction))

    def as_kernel(self) -> Kernel:
        # The rectangle usually comes just before, which spares a search of the whole module.
        siblings = itertools.chain([self.prev_op], self.parent.ops if self.parent else ())
        rectangles = (op for op in siblings if isinstance(op, RectangleOp))
        symbol = self.kernel.root_reference
        if not (found := next((op for op in rectangles if op.sym_name == symbol), None)):
            raise Error(f"pe.program {self.kernel} needs a fabric.rect of that name")
        records = list(self._records(self.body.block))
        return Kernel(**dataclasses.asdict(found.record)).with_contents(
            (record for record in records if isinstance(record, Buffer)),
            (record for record in records if isinstance(record, Instruction)),
        )

    def verify_(self) -> None:
        try:
            check_dataflow(kernel := self.as_kernel())
        except Error as error:
            raise VerifyException(str(error)) from None
        if unknown := set(_flows(kernel.program)) - set(symbols_beside(self, DeclareFlowOp.name)):
            raise VerifyException(f"there is no pe.flow {SymbolRefAttr(min(unknown))}")


def read_kernels(module: ModuleOp) -> tuple[list[Kernel], dict[str, Weight]]:
    programs = [op for op in module.ops if isinstance(op, ProgramOp)]
    weights = {
        op.record.source: op.data.data
        for program in programs
        for op in program.walk()
        if isinstance(op, BufferOp) and op.data
    }
    return [program.as_kernel() for program in programs], weights


def write_kernels(module: ModuleOp, kernels: Iterable[Kernel], weights: Weights) -> None:
    """Replaces the module's rectangles and programs, and declares the flows that are used."""
    block, written = module.body.block, list[Operation]()
    flows = dict.fromkeys(op.record.name for op in block.ops if isinstance(op, FlowOp))
    for kernel in kernels:
        fields = {f.name: getattr(kernel, f.name) for f in dataclasses.fields(Rectangle)}
        written.append(RectangleOp(Rectangle(**fields)))
        written.append(ProgramOp(kernel.name, kernel.buffers, kernel.program, weights))
        flows |= dict.fromkeys(_flows(kernel.program))
    for op in list(block.ops):
        if isinstance(op, DeclareFlowOp) and op.sym_name.data in flows:
            del flows[op.sym_name.data]
        elif isinstance(op, RectangleOp | ProgramOp | DeclareFlowOp):
            # Nothing outside refers to its values, so its contents need no unlinking.
            block.detach_op(op)
    block.add_ops([*map(DeclareFlowOp, flows), *written])
