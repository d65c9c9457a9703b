"""The quarter turn of rotary positions, written so that it keeps its operand's layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.nn import Value, isa
from passes.simplify.rewriter import Rewriter


@dataclass(frozen=True)
class SwapHalves(ModulePass):
    """With the halves along an axis of two, concat(-second, first) is [-1, 1] * reverse."""

    name = "nn-swap-halves"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op).sweep(_swap)


def _swap(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
    if not isinstance(operation, isa.Concat) or len(operands) != 2:
        return None
    axis, (negation, negated) = operation.axis, operands[0].producer
    if negation is None or negation.name != "neg" or negated[0].dtype not in isa.FLOATS:
        return None
    (first, ones), (second, others) = operands[1].producer, negated[0].producer
    if not isinstance(first, isa.Slice) or first.strides[axis] != 1:
        return None
    shape = operands[1].shape

    def moved(bounds: isa.Shape) -> isa.Shape:
        return (*bounds[:axis], bounds[axis] + shape[axis], *bounds[axis + 1 :])

    both = replace(first, limits=moved(first.limits))
    if second != replace(both, starts=moved(first.starts)) or ones[0].ssa is not others[0].ssa:
        return None
    whole = b.apply(both, ones[0])
    pairs = b.reshape(whole, (*shape[:axis], 2, *shape[axis:]))
    signs = np.array([-1, 1], isa.DTYPES[whole.dtype]).reshape(2, *[1] * (whole.rank - axis))
    return b.reshape(b.apply(isa.Reverse((axis,)), pairs) * b.constant(signs), whole.shape)
