"""Makes heads, samples and positions axes of their own throughout a step.

A reshape that cuts or joins axes sends a whole activation through the fabric. After this pass the
weights are reshaped instead, which the store does for nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.nn import Value
from dialects.nn.loops import Loops
from passes.partition.editing import fed_values, operation_of
from passes.partition.streaming.sides import optimizer_ops
from passes.simplify.cleanup import RemoveDeadCode, ShareSubexpressions
from passes.simplify.factoring import factor_axes
from passes.simplify.rewriter import Rewriter
from wafer_model import isa

# Rotary positions may turn only a part of each head.
_LEAST_BLOCK = 32

# Those of two layers.
_LEAST_PRODUCTS = 4


@dataclass(frozen=True)
class SeparateHeadsPass(ModulePass):
    """States keep their shapes, and so does all that the optimizer works on."""

    name = "separate-heads"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op).sweep(_join_pads)
        factor_axes(op, optimizer_ops(op), reshapes_states=False, least_block=_LEAST_BLOCK)
        ShareSubexpressions().apply(ctx, op)
        RemoveDeadCode().apply(ctx, op)


def has_attention_layers(module: ModuleOp) -> bool:
    """Whether several layers multiply activations for each sample and head."""
    loops, fed = Loops(module.ops), fed_values(module)
    products = sum(
        _LEAST_PRODUCTS if loops.varies[op] else len(shared) > 1
        for op in loops.ops
        if isinstance(product := operation_of(op), isa.Contract)
        and fed.issuperset(op.operands)
        and (shared := set(product.terms[0]).intersection(*product.terms))
    )
    return products >= _LEAST_PRODUCTS


def _join_pads(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
    """The gradient of two slices that make up a tensor, as rotary positions take them."""
    if operation != isa.Map("add") or operands[0].spec != operands[1].spec:
        return None
    shape = operands[0].shape
    for (one, firsts), (other, seconds) in (
        [x.producer for x in order] for order in (operands, operands[::-1])
    ):
        if not (isinstance(one, isa.Pad) and isinstance(other, isa.Pad)):
            return None
        for axis in range(len(shape)):
            lengths = firsts[0].shape[axis], seconds[0].shape[axis]
            low, high = (tuple(n * (a == axis) for a in range(len(shape))) for n in lengths)
            none = (0,) * len(shape)
            if (one, other) == (isa.Pad(none, high, none, 0), isa.Pad(low, none, none, 0)):
                return b.concat([firsts[0], seconds[0]], axis)
    return None
