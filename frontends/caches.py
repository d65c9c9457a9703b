"""A decoder's `past` input and `present` output as one cache that is written in place."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from dialects import nn
from dialects.diagnostics import Error
from dialects.nn import isa, spec_of

POSITIONS = "position_ids"


def growing_axis(past: SSAValue, present: SSAValue) -> int | None:
    """The axis along which `present` is `past` and one more row, if nothing else reads `past`."""
    concat = present.owner
    if not (isinstance(concat, nn.ComputeOp) and isinstance(concat.record, isa.Concat)):
        return None
    axis, parts = concat.record.axis, list(concat.operands)
    appends = len(parts) == 2 and parts[0] is past and spec_of(parts[1]).shape[axis] == 1
    return axis if appends and past.has_one_use() else None


def write_in_place(module: ModuleOp, past: nn.InputOp, present: SSAValue, axis: int) -> None:
    """`past` takes the shape of `present`, and each sequence's row goes to its fed position."""
    concat, spec = present.owner, spec_of(present)
    assert isinstance(concat, nn.ComputeOp)
    fed = (op for op in module.ops if isinstance(op, nn.InputOp) and op.record.name == POSITIONS)
    positions = next((op.result for op in fed), None)
    count = spec_of(positions).size if positions and spec_of(positions).dtype == "int32" else 0
    if positions is None or count not in (1, spec.shape[0] if axis else 1):
        raise Error(
            f"state: {past.record.name} grows by a row in each step, and the model has no input "
            f"{POSITIONS} with one position for each sequence. Export it with that input."
        )
    rows = nn.compute_op(isa.Reshape((count, *[1] * axis)), [positions], concat.layer)
    index = nn.compute_op(isa.Broadcast((*spec.shape[:axis], 1)), [rows.result], concat.layer)
    table = nn.InputOp(past.record, (), [spec])
    operands = [table.result, index.result, concat.operands[1]]
    Rewriter.insert_op(table, InsertPoint.before(past))
    Rewriter.replace_op(
        concat, [rows, index, nn.compute_op(isa.Scatter(axis, "set"), operands, concat.layer)]
    )
    Rewriter.erase_op(past)
