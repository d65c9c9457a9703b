"""The order in which a step's ops run."""

from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from passes.analysis.graph import Node, steps_overlap
from wafer_model import isa


def schedule(nodes: list[Node], groups: list[str]) -> list[Node]:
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


def reorder(module: ModuleOp, order: list[Node]) -> None:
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
