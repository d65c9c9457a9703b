"""Rewrites that leave every op in a form which some kernel can hold."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from dialects import nn
from dialects.nn.loops import Loops, flattened
from passes.analysis.graph import COPY, Node, read_graph, steps_overlap
from passes.match.grouping import fuse
from wafer_model import isa


def prepared(module: ModuleOp) -> list[Node]:
    _fill_carries(module)
    _copy_passed_through(module)
    _make_where_needed(module)
    # Some kernel has to produce each output, and to keep each state.
    pinned: set[Operation] = set()
    for node in read_graph(module):
        if node.is_output and node.edges[0].root.repeated:
            pinned.add(_copy_operand(node.op))
        if node.is_state and node.repeated and not _reaches_site(node):
            pinned.add(node.op)
    _receive_inputs_once(read_graph(module, pinned))
    _gather_loops(module)
    return read_graph(module, pinned)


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
