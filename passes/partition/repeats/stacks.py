"""Keeps stacks of weights and of gradients off the wafer, or at least small."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Value, isa
from dialects.nn.loops import Loops
from passes.partition.repeats.inserting import Inserter
from passes.simplify.cleanup import RemoveDeadCode


def has_loops(module: ModuleOp) -> bool:
    return any(isinstance(op, nn.ScanOp) for op in module.ops)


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


@dataclass(frozen=True)
class NarrowStacksPass(ModulePass):
    """Narrows a stack of weights as a whole, so that it is stored and sent in 16 bits."""

    name = "narrow-stacks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        b, loops = Inserter(op), Loops(op.ops)
        narrowed: dict[SSAValue, Value] = {}
        for narrow in loops.ops:
            if not (isinstance(narrow, nn.ComputeOp) and isinstance(narrow.record, isa.Narrow)):
                continue
            operation, operands = b.value(narrow.operands[0]).producer
            if operation != isa.Gather(0) or operands[1].rank or not loops.varies[narrow]:
                continue
            stack, index = operands
            if isinstance(owner := stack.ssa.owner, nn.NnOp) and _is_stack_of_weights(stack):
                if stack.ssa not in narrowed:
                    with b.after(owner), b.in_layer(owner.layer):
                        narrowed[stack.ssa] = b.apply(narrow.record, stack)
                with b.after(narrow), b.in_layer(narrow.layer):
                    narrow.result.replace_all_uses_with(b.item(narrowed[stack.ssa], index).ssa)
        RemoveDeadCode().apply(ctx, op)


def _is_stack_of_weights(stack: Value) -> bool:
    operation, parts = stack.producer
    if isinstance(operation, isa.View | isa.Concat | isa.Map):
        return all(map(_is_stack_of_weights, parts))
    return isinstance(stack.ssa.owner, nn.DataOp)
