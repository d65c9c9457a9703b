"""Matching: fuses nn ops into groups, and orders the step."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from dialects import nn
from dialects.kernel import Group, Site, group_ops, write_groups
from dialects.nn.loops import Loops, flattened
from passes.analysis.graph import COPY, Node, read_graph, steps_overlap
from passes.match.grouping import fuse
from passes.match.naming import kind_of, name_of
from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.program.kernel import HOST


@dataclass(frozen=True)
class MatchPass(ModulePass):
    """Puts every op that computes in a group. Views become the index maps of flows."""

    name = "match"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if group_ops(op):
            raise Error("match: the IR has groups already. Give it IR from before `match`.")
        _fill_carries(op)
        _copy_passed_through(op)
        _make_where_needed(op)
        # Some kernel has to produce each output, and to keep each state.
        pinned: set[Operation] = set()
        for node in read_graph(op):
            if node.is_output and node.edges[0].root.repeated:
                pinned.add(_copy_operand(node.op))
            if node.is_state and node.repeated and not _reaches_site(node):
                pinned.add(node.op)
        _receive_inputs_once(read_graph(op, pinned))
        _gather_loops(op)
        nodes = read_graph(op, pinned)
        groups, taken = [], {HOST}
        for members in fuse(nodes):
            groups.append(group := Group(name_of(members, taken), kind_of(members)))
            for node in members:
                node.site = Site(group.name)
        _reorder(op, _schedule(nodes, [group.name for group in groups]))
        write_groups(op, groups, {node.op: node.site for node in nodes if node.site})


def _fill_carries(module: ModuleOp) -> None:
    """A carry that begins as one number needs no other tensor to begin from."""
    block = module.body.block
    for carry in [op for op in block.ops if isinstance(op, nn.CarryOp)]:
        fill = carry.first.owner
        if isinstance(fill, nn.ComputeOp) and isinstance(fill.record, isa.Broadcast):
            if not nn.spec_of(fill.operands[0]).shape:
                carry.operands[1] = fill.operands[0]
            if fill.result.first_use is None:
                block.erase_op(fill)


def _gather_loops(module: ModuleOp) -> None:
    block = module.body.block
    if (loops := Loops(block.ops)).scans:
        block.add_ops([block.detach_op(op) for op in flattened(loops.tree())])


def _copy_operand(user: nn.NnOp) -> Operation:
    copy = nn.compute_op(COPY, [user.operands[-1]], user.layer or user.record.name)
    assert user.parent is not None
    user.parent.insert_op_before(copy, user)
    user.operands[len(user.operands) - 1] = copy.result
    return copy


def _copy_passed_through(module: ModuleOp) -> None:
    """Only a computed value can be an output, and a state must be read before any is written."""
    for node in read_graph(module):
        if node.is_output or node.is_update or node.is_last:
            root = node.edges[0].root
            changes = root.is_carry if node.is_last else root.is_state
            if changes or (node.is_output and root.operation is None and not root.is_last):
                _copy_operand(node.op)


def _make_where_needed(module: ModuleOp) -> None:
    """Counting, or repeating a scalar, is cheaper than a flow: each user gets its own."""
    for op in list(module.ops):
        if isinstance(op, nn.ComputeOp) and isinstance(op.record, isa.Iota | isa.Broadcast):
            scalars = all(nn.spec_of(operand).size == 1 for operand in op.operands)
            users = dict.fromkeys(use.operation for use in op.result.uses) if scalars else {}
            for user in list(users)[1:]:
                module.body.block.insert_op_before(twin := op.clone(), user)
                op.result.replace_uses_with_if(
                    twin.result, lambda use, user=user: use.operation is user
                )


def _receive_inputs_once(nodes: list[Node]) -> None:
    """I/O channels are slow, so an input that several stages need gets a stage to hand it on."""
    if not steps_overlap(nodes):
        return
    group_of = {node: number for number, members in enumerate(fuse(nodes)) for node in members}
    for node in nodes:
        if node.is_input and len({group_of.get(user) for user in node.users}) > 1:
            value, copy = node.op.result, nn.compute_op(COPY, [node.op.result], node.op.record.name)
            value.replace_uses_with_if(
                copy.result, lambda use, copy=copy: use.operation is not copy
            )
            assert node.op.parent is not None
            node.op.parent.insert_op_after(copy, node.op)


def _reaches_site(state: Node) -> bool:
    seen, waiting = set(), [state]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.users + ([node.partner] if node.is_update and node.partner else [])
    return not all(node.repeated for node in seen)


def _schedule(nodes: list[Node], groups: list[str]) -> list[Node]:
    """A pipeline runs group by group. A training step first does what other groups wait for."""
    rank = {name: index for index, name in enumerate(groups)}
    if steps_overlap(nodes):
        ends = {True: len(groups), False: -1}
        return sorted(
            nodes, key=lambda n: rank[n.site.group] if n.site else ends[n.is_output or n.is_update]
        )
    if nodes[0].execution.streaming:
        return _with_early_gradients(nodes)
    if any(node.nest for node in nodes):
        return _with_early_updates(nodes)
    awaited, fed = set(), set()
    for node in reversed(nodes):
        group = node.site and node.site.group
        elsewhere = (
            user in awaited or (user.site and user.site.group) != group for user in node.users
        )
        if not node.is_update and (node.is_output or not node.site or any(elsewhere)):
            awaited.add(node)
    for node in nodes:
        if node.is_input or any(edge.root in fed for edge in node.edges):
            fed.add(node)
    return _with_early_updates(
        sorted(nodes, key=lambda n: (n not in awaited, n in awaited and n in fed))
    )


def _with_early_gradients(nodes: list[Node]) -> list[Node]:
    """What a turn only makes to send it away is made as soon as it can be. The channels then
    have the rest of the turn for it, and its operands die sooner."""
    leaving: set[Node] = set()
    for node in reversed(nodes):
        alone = (
            len(node.users) == 1 and node.users[0] in leaving and node.users[0].nest == node.nest
        )
        works = node.operation and not isinstance(node.operation, isa.Broadcast)
        if node.nest and (node.is_output or (alone and works)):
            leaving.add(node)
    place: dict[Node, tuple[int, int]] = {}
    for node in nodes:
        place[node] = node.position, 0
        if node in leaving:
            span, roots = node.nest[-1], [edge.root for edge in node.edges]
            carries = (
                x.position
                for x in nodes[span.first : span.last]
                if x.is_carry and x.nest == node.nest
            )
            ends = (
                x.nest[len(node.nest)].last
                if x.nest[: len(node.nest)] == node.nest != x.nest
                else place[x][0]
                for x in roots
            )
            place[node] = max([span.first, *carries, *ends]), node.position
    return sorted(nodes, key=place.__getitem__)


def _with_early_updates(order: list[Node]) -> list[Node]:
    """A state takes its new value as soon as the old one has been read for the last time."""
    place: dict[Node, float] = {node: index for index, node in enumerate(order)}
    for node in order:
        if node.is_update and node.partner:
            before = [node.edges[0].root, node.partner, *node.partner.users]
            place[node] = max(x.nest[0].last if x.nest else place[x] for x in before) + 0.5
    return sorted(order, key=place.__getitem__)


def _reorder(module: ModuleOp, order: list[Node]) -> None:
    """Each view moves to just before its first user."""
    block = module.body.block
    detached = [block.detach_op(op) for op in list(block.ops)]
    block.add_ops([op for op in detached if not isinstance(op, nn.NnOp)])
    for node in order:
        for operand in node.op.operands:
            chain, owner = [], operand.owner
            while (
                isinstance(owner, nn.NnOp)
                and isinstance(owner.record, isa.View)
                and not owner.parent
            ):
                chain.append(owner)
                owner = owner.operands[0].owner
            block.add_ops(reversed(chain))
        block.add_op(node.op)
    for op in reversed(detached):
        if op.parent is None:
            op.erase()
