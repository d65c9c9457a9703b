"""Reads IR text that has no version, as release 8192cd2 wrote it. Only this module knows its forms.

Today's forms are accepted beside them, so that text written by hand needs no version.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

from xdsl.dialects.builtin import DictionaryAttr, ModuleOp
from xdsl.ir import Operation
from xdsl.irdl import irdl_attr_definition, irdl_op_definition

from dialects import nn
from dialects.diagnostics import Error, Problem
from dialects.kernel import Execution, Group, GroupOp, Site, write_groups
from dialects.properties import FieldsOp
from dialects.syntax import RecordAttr, RecordData, RecordOp, TextParser, register_records

register_records(nn.Boundary, nn.HostCall, Problem, Execution, *nn.isa.OPERATIONS.values())


@irdl_attr_definition
class _SiteAttr(RecordData[Site]):
    name = "kernel.site"
    RECORD = Site


@irdl_op_definition
class _GroupOp(RecordOp[Group]):
    """A group was a declaration, and each of its ops named it in a site."""

    name = "kernel.group"
    RECORD: ClassVar[type] = Group


class UnversionedParser(TextParser):
    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        self.ctx.load_attr_or_type(_SiteAttr)
        module = super().parse_module(allow_implicit_module)
        for op in module.ops:
            if isinstance(op, FieldsOp):
                _unpack_records(op)
        _draw_regions(module)
        return module

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if name == GroupOp.name and self._is_followed_by("{", "() <{fields"):
            return _GroupOp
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
    sites: dict[Operation, Site] = {}
    for op in module.ops:
        if isinstance(site := op.attributes.pop("site", None), _SiteAttr):
            if site.data.group not in groups:
                raise Error(f"{op.name}: there is no kernel.group {site.data.group!r}")
            sites[op] = site.data
    for op in declared:
        module.body.block.erase_op(op)
    if groups:
        write_groups(module, list(groups.values()), sites)
