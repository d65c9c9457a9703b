"""The kernel dialect: which nn ops are fused, where each group runs, and how each op is tiled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import NonNegativeInt
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Block, Dialect, Operation, Region
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsTerminator, Pure, RecursiveMemoryEffect, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from dialects import nn
from dialects.fabric import kernel_name, kernel_symbol
from dialects.nn.regions import Inline
from dialects.properties import FieldsOp, fields_op_definition
from dialects.syntax import RecordData, parse_attributes
from wafer_model.isa import Half, View
from wafer_model.program.kernel import WORD_BYTES
from wafer_model.program.layout import Layout
from wafer_model.target import Target


@dataclass(frozen=True)
class Group:
    """Ops that share a rectangle: a layer with its epilogue, and in training its gradients too."""

    name: str
    kind: str


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    """Gives the values that are read outside a group's region."""

    name = "kernel.yield"
    traits = traits_def(IsTerminator(), Pure())


class GroupRegion(IRDLOperation):
    """Ops of one group that follow one another in the step. They may read any earlier value."""

    outs = var_result_def()
    body = region_def("single_block")

    @property
    def group_name(self) -> str:
        raise NotImplementedError

    @classmethod
    def holding(cls, body: Region, properties: Mapping[str, Attribute]) -> Self:
        last = body.block.last_op
        types = last.operand_types if isinstance(last, YieldOp) else ()
        return cls.create(result_types=types, properties=properties, regions=[body])

    @classmethod
    def _parse_rest(cls, parser: Parser, properties: Mapping[str, Attribute]) -> Self:
        attributes, body = parse_attributes(parser), parser.parse_region()
        if len(body.blocks) != 1:
            parser.raise_error(f"{cls.name} needs one block that ends in kernel.yield")
        op = cls.holding(body, properties)
        op.attributes = attributes
        return op

    def _print_rest(self, printer: Printer) -> None:
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body)

    def verify_(self) -> None:
        last = self.body.block.last_op
        if not isinstance(last, YieldOp) or last.operand_types != self.result_types:
            raise VerifyException(f"{self.name} needs to end in a kernel.yield of its results")
        if not all(isinstance(op, nn.NnOp) or op is last for op in self.body.ops):
            raise VerifyException(f"{self.name} may hold only nn ops")


@irdl_op_definition
class GroupOp(GroupRegion):
    """`%y = kernel.group @fc1 kind "fc" on @rect { ... kernel.yield %h : type }` defines a group.

    It has no `on` until it is placed.
    """

    name = "kernel.group"
    sym_name = prop_def(StringAttr)
    kind = prop_def(StringAttr)
    on = opt_prop_def(SymbolRefAttr)
    traits = traits_def(SymbolOpInterface(), Inline(), HasParent(ModuleOp))

    @property
    def group_name(self) -> str:
        return self.sym_name.data

    @property
    def record(self) -> Group:
        return Group(self.sym_name.data, self.kind.data)

    @property
    def kernel(self) -> str | None:
        return kernel_name(self.on.root_reference.data) if self.on else None

    def place_on(self, kernel: str) -> None:
        self.on = SymbolRefAttr(kernel_symbol(kernel))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name()
        parser.parse_keyword("kind")
        kind = StringAttr(parser.parse_str_literal())
        properties: dict[str, Attribute] = {"sym_name": name, "kind": kind}
        if parser.parse_optional_keyword("on"):
            properties["on"] = SymbolRefAttr(parser.parse_symbol_name())
        return cls._parse_rest(parser, properties)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        printer.print_string(" kind ")
        printer.print_string_literal(self.kind.data)
        if self.on:
            printer.print_string(" on ")
            printer.print_attribute(self.on)
        self._print_rest(printer)


@irdl_op_definition
class ResumeOp(GroupRegion):
    """`kernel.resume @fc1 { ... }` holds more of a group, such as its part of the backward pass."""

    name = "kernel.resume"
    group = prop_def(SymbolRefAttr)
    traits = traits_def(RecursiveMemoryEffect(), Inline(), HasParent(ModuleOp))

    @property
    def group_name(self) -> str:
        return self.group.root_reference.data

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls._parse_rest(parser, {"group": SymbolRefAttr(parser.parse_symbol_name())})

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_attribute(self.group)
        self._print_rest(printer)

    def verify_(self) -> None:
        super().verify_()
        name, siblings = self.group_name, self.parent.ops if self.parent else ()
        if not any(isinstance(op, GroupOp) and op.group_name == name for op in siblings):
            raise VerifyException(f"there is no kernel.group {name!r}")


@dataclass(frozen=True)
class Tiling:
    """How each of an op's `loops` splits over x, y and time.

    An operand is `held` in the layout that the op reads, unless another is given here, of which
    it reads a window or all-gathers it. Partial results are all-reduced, or reduce-scattered into
    `result`. With `overlaps`, the collectives in a loop run beside its arithmetic.
    """

    loops: Layout = ()
    held: tuple[Layout | None, ...] = ()
    result: Layout | None = None
    overlaps: bool = False


@irdl_attr_definition
class TilingAttr(RecordData[Tiling]):
    name = "kernel.tiling"
    RECORD = Tiling


@dataclass(frozen=True)
class Price:
    """The cycles that the planner expects of the kernel which a group begins, and of a step."""

    kernel: NonNegativeInt
    step: NonNegativeInt


@irdl_attr_definition
class PriceAttr(RecordData[Price]):
    name = "kernel.price"
    RECORD = Price


@dataclass(frozen=True)
class Site:
    """An op's group, and its tiling once it is placed."""

    group: str
    tiling: Tiling | None = None


def _is_free(op: Operation) -> bool:
    """Views and constants go wherever they are read, so a region that holds one does not own it."""
    return isinstance(op, nn.ConstantOp) or (
        isinstance(op, nn.ComputeOp) and isinstance(op.record, View)
    )


def site_of(op: Operation) -> Site | None:
    holder = op.parent_op()
    if not isinstance(holder, GroupRegion) or _is_free(op):
        return None
    return Site(holder.group_name, TilingAttr.of(op))


def group_ops(module: ModuleOp) -> dict[str, GroupOp]:
    """The groups by name, in order. What holds for a whole group is an attribute of its op."""
    return {op.group_name: op for op in module.ops if isinstance(op, GroupOp)}


def write_groups(
    module: ModuleOp, groups: Sequence[Group], sites: Mapping[Operation, Site]
) -> None:
    """Draws regions around the ops of a flat module. The ops and the groups keep their order."""
    block = module.body.block
    runs: list[tuple[str, list[Operation]]] = []
    current, free = None, []
    for op in block.ops:
        if _is_free(op):
            free.append(op)
            continue
        site = sites.get(op)
        if site:
            if site.group == current:
                runs[-1][1].extend([*free, op])
            else:
                runs.append((site.group, [op]))
        current, free = site and site.group, []
    undefined = {group.name: group for group in groups}
    for name, ops in runs:
        holders: list[Operation] = []
        # A group that the step reaches out of turn is preceded by empty ones for those before it.
        while name in undefined and (earlier := next(iter(undefined))) != name:
            holders.append(_enclose(earlier, undefined.pop(earlier), []))
        after = ops[-1].next_op
        holders.append(_enclose(name, undefined.pop(name, None), ops))
        if after:
            block.insert_ops_before(holders, after)
        else:
            block.add_ops(holders)
    block.add_ops([_enclose(name, group, []) for name, group in undefined.items()])


def _enclose(name: str, defines: Group | None, ops: Sequence[Operation]) -> GroupRegion:
    for op in ops:
        op.detach()
    body = Block(ops)
    results = (value for op in ops for value in op.results)
    leaving = [x for x in results if any(use.operation.parent is not body for use in x.uses)]
    body.add_op(YieldOp.create(operands=leaving))
    if defines:
        properties = {"sym_name": StringAttr(name), "kind": StringAttr(defines.kind)}
        holder = GroupOp.holding(Region(body), properties)
    else:
        holder = ResumeOp.holding(Region(body), {"group": SymbolRefAttr(name)})
    for inner, outer in zip(leaving, holder.results):
        for use in [use for use in inner.uses if use.operation.parent is not body]:
            use.operation.operands[use.index] = outer
    return holder


@dataclass(frozen=True)
class Execution:
    """With `half`, large flows are 16-bit. With an `overlay` the weights stream: all groups take
    one rectangle in turn, and its code comes that many instructions at a time. The inputs named in
    `streamed` are weights. A step with resident weights may take its code `spare_overlay`
    instructions at a time, if it does not fit."""

    half: Half | None = None
    overlay: NonNegativeInt = 0
    streamed: tuple[str, ...] = ()
    spare_overlay: NonNegativeInt = 0

    @property
    def streaming(self) -> bool:
        return self.overlay > 0

    def code_words(self, target: Target) -> int:
        return max(
            -(-(self.overlay or self.spare_overlay) * target.instruction_bytes // WORD_BYTES), 1
        )


@fields_op_definition
class ExecutionOp(FieldsOp[Execution]):
    name = "kernel.execution"
    RECORD: ClassVar[type] = Execution


def execution_of(module: ModuleOp) -> Execution:
    return next((op.record for op in module.ops if isinstance(op, ExecutionOp)), Execution())


KERNEL = Dialect("kernel", [ExecutionOp, GroupOp, ResumeOp, YieldOp], [TilingAttr, PriceAttr])
