"""Has each turn of a loop make the large tensors that grow from small ones, and not keep them.

The zeros under an embedding's gradient and the counters of a dropout are the same in every turn.
So they would stand outside the loop, and hold their memory for as long as it runs.
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from dialects import nn
from dialects.nn.loops import Loops
from passes.partition.editing import Inserter
from passes.simplify.cleanup import RemoveDeadCode
from wafer_model import isa

_LEAST_GROWTH = 16


def _grows(op: object, least_bytes: int) -> bool:
    if not (isinstance(op, nn.ComputeOp) and isinstance(op.record, isa.Broadcast | isa.Map)):
        return False
    spec = nn.spec_of(op.result)
    small = all(_LEAST_GROWTH * nn.spec_of(x).size <= spec.size for x in op.operands)
    return small and spec.nbytes >= least_bytes


def rematerialize(module: ModuleOp, least_bytes: int) -> None:
    loops = Loops(module.ops)
    for user in loops.ops:
        if isinstance(user, nn.ComputeOp) and (nest := loops.nest(user)):
            for number, value in enumerate(user.operands):
                source = value.owner
                if _grows(source, least_bytes) and nest[-1] not in loops.changes_with(source):
                    assert isinstance(source, nn.ComputeOp)
                    user.operands[number] = _in_each_turn(source, nest[-1], user).ssa
    RemoveDeadCode().apply(Context(), module)


def _in_each_turn(op: nn.ComputeOp, scan: nn.ScanOp, user: Operation) -> nn.Value:
    """An op is in a loop if it depends on the turn, so its smallest operand is made to."""
    b = Inserter(user)
    b.layer, operands = op.layer, list(map(b.of, op.operands))
    number, seed = min(enumerate(operands), key=lambda entry: entry[1].spec.size)
    operands[number] = b.map("select", b.map("ge", b.of(scan.result), 0), seed, seed)
    return b.apply(op.record, *operands)
