"""Keeps stacks of gradients off the wafer."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from dialects import nn
from dialects.nn import isa


def gradient_rows(module: ModuleOp, hosted: set[Operation]) -> set[Operation]:
    """The slices that take each layer's gradient from a loop's stack, for the store's optimizer."""
    return {
        op
        for op in module.ops
        if isinstance(op, nn.ComputeOp)
        and isinstance(op.record, isa.Slice)
        and isinstance(op.operands[0].owner, nn.LastOp)
        and hosted.issuperset(use.operation for use in op.result.uses)
    }
