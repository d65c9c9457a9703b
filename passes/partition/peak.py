"""A cheap estimate of the most bytes that a phase holds at once, with no tiling and no copies."""

import itertools

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.kernel import ExecutionOp
from dialects.nn.loops import Loops, flattened
from passes.partition.editing import operation_of
from passes.partition.streaming.sides import optimizer_ops
from wafer_model import isa


def peak_bytes(module: ModuleOp) -> int:
    loops = Loops(module.ops)
    ops = flattened(loops.tree()) if loops.scans else loops.ops
    streamed = {name for op in ops if isinstance(op, ExecutionOp) for name in op.record.streamed}
    ends = {scan: time for time, op in enumerate(ops) for scan in loops.nest(op)}
    # A view is its operand's memory, and an optimizer works in that of its state.
    roots: dict[SSAValue, SSAValue] = {}
    free, lives, passing = optimizer_ops(module), dict[SSAValue, list[int]](), [0] * len(ops)
    for time, op in enumerate(ops):
        for value in {roots.get(x, x) for x in op.operands[isinstance(op, nn.LastOp) :]}:
            owner = value.owner
            if isinstance(owner, nn.InputOp) and owner.record.name in streamed:
                passing[time] += nn.spec_of(value).nbytes * (not _is_view(op))
            elif value in lives:
                nest = loops.nest(op)[: -1 if isinstance(op, nn.CarryOp) else None]
                made_in = loops.nest(owner)[: -1 if isinstance(owner, nn.LastOp) else None]  # pyright: ignore
                kept = [ends[scan] for scan in nest if scan not in made_in]
                lives[value][1] = max(lives[value][1], time - _works_in_place(op), *kept)
        for result in op.results:
            if _is_view(op):
                roots[result] = roots.get(op.operands[0], op.operands[0])
            elif isinstance(op, nn.DataOp):
                lives[result] = [0, len(ops) - 1]
            elif isinstance(op, nn.InputOp):
                if op.record.name not in streamed:
                    lives[result] = [time, time]
            elif op not in free and not _fills_carry(op):
                lives[result] = [time, time]
    changes = [0] * (len(ops) + 1)
    for value, (first, last) in lives.items():
        changes[first] += nn.spec_of(value).nbytes
        changes[last + 1] -= nn.spec_of(value).nbytes
    return max(map(sum, zip(itertools.accumulate(changes), passing)), default=0)


def _is_view(op: Operation) -> bool:
    return isinstance(operation_of(op), isa.Reshape | isa.Transpose)


def _works_in_place(op: Operation) -> bool:
    in_loop = isinstance(op, nn.CarryOp | nn.LastOp)
    return in_loop or isinstance(operation_of(op), isa.Elementwise | isa.Scatter)


def _fills_carry(op: Operation) -> bool:
    users = (use.operation for use in op.results[0].uses)
    stretches = isinstance(operation_of(op), isa.Broadcast)
    return stretches and all(isinstance(user, nn.CarryOp) for user in users)
