"""Matching: fuses nn ops into groups, and orders the step."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.kernel import Group, Site, group_ops, write_groups
from passes.match.grouping import fuse
from passes.match.naming import kind_of, name_of
from passes.match.prepare import prepared
from passes.match.schedule import reorder, schedule
from wafer_model.errors import Error
from wafer_model.program.kernel import HOST


@dataclass(frozen=True)
class MatchPass(ModulePass):
    """Puts every op that computes in a group. Views become the index maps of flows."""

    name = "match"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if group_ops(op):
            raise Error("match: the IR has groups already. Give it IR from before `match`.")
        nodes = prepared(op)
        groups, taken = [], {HOST}
        for members in fuse(nodes):
            groups.append(group := Group(name_of(members, taken), kind_of(members)))
            for node in members:
                node.site = Site(group.name)
        reorder(op, schedule(nodes, [group.name for group in groups]))
        write_groups(op, groups, {node.op: node.site for node in nodes if node.site})
