"""Reads IR text that has no version, as release 8192cd2 wrote it. Only this module knows its forms.

Today's forms are accepted beside them, so that text written by hand needs no version.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt, PositiveInt
from xdsl.dialects.builtin import DictionaryAttr, ModuleOp
from xdsl.ir import Operation
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
)
from xdsl.parser import Parser

from dialects import nn
from dialects.diagnostics import Error, Problem
from dialects.fabric import Flow, FlowOp, Rectangle, RectangleOp, target_of
from dialects.kernel import Execution, Group, Site, TilingAttr, group_ops, write_groups
from dialects.kernel import Tiling as OpTiling
from dialects.nn.types import WeightAttr
from dialects.nn.weights import weight_from_plain
from dialects.pe import DeclareFlowOp, ProgramOp, read_kernels, write_kernels
from dialects.properties import FieldsOp
from dialects.syntax import (
    RecordAttr,
    RecordData,
    RecordOp,
    TextParser,
    located,
    parse_fields,
    parse_plain,
    register_records,
)
from wafer_model.isa.halves import FORMAT_1_HALVES
from wafer_model.program.descriptors import with_tables
from wafer_model.program.instructions import INSTRUCTIONS, Instruction
from wafer_model.program.kernel import Buffer, word_aligned
from wafer_model.program.layout import AXES, even_split
from wafer_model.records import from_plain

register_records(nn.Boundary, nn.HostCall, Problem, Execution, *nn.isa.OPERATIONS.values())


@dataclass(frozen=True)
class _Site:
    """An op's group, and for each of its loops the group's dimension that it follows, or -1."""

    group: str
    dims: tuple[int, ...]


@irdl_attr_definition
class _SiteAttr(RecordData[_Site]):
    name = "kernel.site"
    RECORD = _Site


@dataclass(frozen=True)
class Tiling:
    """A group had one tiling. Each axis lists (dimension, parts), the fastest changing first."""

    group: str
    kernel: str
    x: tuple[tuple[NonNegativeInt, PositiveInt], ...] = ()
    y: tuple[tuple[NonNegativeInt, PositiveInt], ...] = ()

    def __post_init__(self) -> None:
        if len({dim for dim, _ in self.x + self.y}) < len(self.x + self.y):
            raise Error("kernel.tiling needs distinct dimensions")

    def of(self, op: nn.NnOp[Any], site: _Site) -> OpTiling:
        found: dict[int, tuple[str, int, int]] = {}
        for axis, factors in zip(AXES, (self.x, self.y)):
            stride = 1
            for dim, parts in factors:
                found |= {dim: (axis, parts, stride)} if parts > 1 else {}
                stride *= parts
        specs = [nn.spec_of(value) for value in (*op.operands, *op.results)]
        computes = isinstance(op, nn.ComputeOp)
        sizes = op.record.rule(specs[:-1], specs[-1]).loops if computes else specs[-1].shape
        # Loops that ops have gained since then stay whole.
        spots = itertools.zip_longest(map(found.get, site.dims[: len(sizes)]), sizes)
        return OpTiling(tuple(s and even_split(s[0], s[1], size or 0, s[2]) for s, size in spots))


@irdl_op_definition
class _TilingOp(RecordOp[Tiling]):
    name = "kernel.tiling"
    RECORD: ClassVar[type] = Tiling


@irdl_op_definition
class _GroupOp(RecordOp[Group]):
    """A group was a declaration, and each of its ops named it in a site."""

    name = "kernel.group"
    RECORD: ClassVar[type] = Group


def _record_op(name: str, kind: type) -> type[RecordOp[Any]]:
    members = {"name": name, "RECORD": kind, "__annotations__": {"RECORD": ClassVar[type]}}
    return irdl_op_definition(type(f"_{kind.__name__}Op", (RecordOp,), members))


@irdl_op_definition
class _BufferOp(RecordOp[Buffer]):
    name = "pe.buffer"
    RECORD: ClassVar[type] = Buffer
    data = opt_prop_def(WeightAttr)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with located(parser):
            plain = parse_fields(parser)
            values, buffer = plain.pop("values", None), from_plain(Buffer, plain)
            if buffer.dtype not in nn.isa.DTYPES:
                raise Error(f"PEs hold no {buffer.dtype!r} values")
            if buffer.kind != "temporary" and not buffer.source:
                buffer = replace(buffer, source=buffer.name)
            op = cls(buffer)
            if buffer.resident:
                op.data = WeightAttr(weight_from_plain(buffer.spec, values))
            return op


@irdl_op_definition
class _ProgramOp(IRDLOperation):
    """`pe.program "kernel" {...}` held records that named their buffers."""

    name = "pe.program"
    kernel = prop_def(RecordAttr)
    body = region_def()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kernel = RecordAttr(nn.Named(str(parse_plain(parser))))
        return cls.create(properties={"kernel": kernel}, regions=[parser.parse_region()])

    def upgraded(self) -> ProgramOp:
        name, ops = self.kernel.data.name, list(self.body.walk())
        held = [op for op in ops if isinstance(op, _BufferOp)]
        steps = [op.record for op in ops if isinstance(op, RecordOp) and op not in held]
        if len(held) + len(steps) < len(ops) or not all(isinstance(x, Instruction) for x in steps):
            raise Error(f"pe.program {name!r} may hold only pe buffers and instructions")
        weights = {op.record.source: nn.Weight(op.record.spec, None) for op in held}
        weights |= {op.record.source: op.data.data for op in held if op.data}
        return ProgramOp(name, [op.record for op in held], steps, weights)


_PROGRAM_OPS = {f"pe.{name}": _record_op(f"pe.{name}", x) for name, x in INSTRUCTIONS.items()}
_PROGRAM_OPS[_BufferOp.name] = _BufferOp
# The ops that were one record each, and are now told from those by what follows their name.
_RECORD_OPS = {op.name: _record_op(op.name, op.RECORD) for op in (RectangleOp, FlowOp)} | {
    _GroupOp.name: _GroupOp
}


class UnversionedParser(TextParser):
    # The kind of the program that was begun last.
    _program: type[Operation] | None = None

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        self.ctx.load_attr_or_type(_SiteAttr)
        self.ctx.load_op(_TilingOp)
        module = super().parse_module(allow_implicit_module)
        for op in module.ops:
            if isinstance(op, FieldsOp):
                _unpack_records(op)
        _draw_regions(module)
        _link_by_symbols(module)
        return module

    def parse_optional_str_literal(self) -> str | None:
        """cbfloat16 had another bias, with which the stored bits were written."""
        before = "".join(self.lexer.input.content[max(self.pos - 12, 0) : self.pos].split())
        text = super().parse_optional_str_literal()
        stored = before.endswith("half=") and self._program is not ProgramOp
        return FORMAT_1_HALVES.get(text, text) if text and stored else text

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if name in _RECORD_OPS and self._is_followed_by("{", "() <{fields"):
            return _RECORD_OPS[name]
        if name == ProgramOp.name:
            named = self._is_followed_by('"', "() <{kernel = #")
            self._program = _ProgramOp if named else ProgramOp
            return self._program
        if self._program is _ProgramOp and name in _PROGRAM_OPS:
            return _PROGRAM_OPS[name]
        return super()._get_op_by_name(name)

    def _is_followed_by(self, *texts: str) -> bool:
        ahead = "".join(self.lexer.input.content[self.pos : self.pos + 80].split())
        return ahead.startswith(tuple(text.replace(" ", "") for text in texts))

    def parse_optional_attr_dict_with_keyword(
        self, reserved_attr_names: Iterable[str] = ()
    ) -> DictionaryAttr | None:
        if self.parse_optional_keyword("in"):
            return DictionaryAttr({"site": self.parse_attribute()})
        return super().parse_optional_attr_dict_with_keyword(reserved_attr_names)


def _link_by_symbols(module: ModuleOp) -> None:
    """Kernels, buffers and flows went by strings, and no flow was declared before routing."""
    block, flows = module.body.block, {}
    for op in list(block.ops):
        if isinstance(op, _ProgramOp):
            op.verify_()
            new = op.upgraded()
            flows |= dict.fromkeys(new.flows())
        elif isinstance(op, RecordOp) and isinstance(op.record, Rectangle):
            new = RectangleOp(op.record)
        elif isinstance(op, RecordOp) and isinstance(op.record, Flow):
            new = FlowOp(op.record)
            flows[op.record.name] = None
        else:
            continue
        block.insert_op_before(new, op)
        block.erase_op(op)
    block.add_ops(map(DeclareFlowOp, flows))


def add_tables(module: ModuleOp) -> None:
    """Index tables took no memory. Buffers that have addresses move up to make room for them."""
    target, (kernels, weights) = target_of(module), read_kernels(module)
    tabled = with_tables(kernels)
    for number, (old, new) in enumerate(zip(kernels, tabled)):
        room = word_aligned(new.code_bytes(target) - old.code_bytes(target), "uint8")
        moved = (replace(b, address=b.address and b.address + room) for b in new.buffers)
        tabled[number] = new.with_contents(moved, new.program)
    if tabled != kernels:
        write_kernels(module, tabled, weights)


def _unpack_records(op: FieldsOp[Any]) -> None:
    """The generic form held all of an op's fields in one record, and its layer in another."""
    fields, source = op.properties.get("fields"), op.properties.get("source")
    if isinstance(op, nn.NnOp) and isinstance(source, RecordAttr):
        del op.properties["source"]
        op.layer, op.replica = source.data.name, source.data.replica
    if isinstance(fields, RecordAttr):
        del op.properties["fields"]
        op.record = fields.data


def _draw_regions(module: ModuleOp) -> None:
    declared = [op for op in module.ops if isinstance(op, _GroupOp)]
    groups = {op.record.name: op.record for op in declared}
    tilings = {op.record.group: op.record for op in module.ops if isinstance(op, _TilingOp)}
    sites: dict[Operation, Site] = {}
    for op in module.ops:
        if isinstance(site := op.attributes.pop("site", None), _SiteAttr):
            if site.data.group not in groups:
                raise Error(f"{op.name}: there is no kernel.group {site.data.group!r}")
            sites[op] = Site(site.data.group)
            if site.data.group in tilings and isinstance(op, nn.NnOp):
                op.verify_()
                TilingAttr.set_on(op, tilings[site.data.group].of(op, site.data))
    for op in [op for op in module.ops if isinstance(op, _GroupOp | _TilingOp)]:
        module.body.block.erase_op(op)
    if groups:
        write_groups(module, list(groups.values()), sites)
    for name, holder in group_ops(module).items():
        if name in tilings:
            holder.place_on(tilings[name].kernel)
