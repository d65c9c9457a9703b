"""Dead code, constants and common subexpressions."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import isa
from dialects.nn.builder import MOST_FOLDED_ELEMENTS
from passes.simplify.rewriter import Rewriter, erase_unused, no_rule

_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne"})


@dataclass(frozen=True)
class RemoveDeadCode(ModulePass):
    """Removes the computations and constants that no output, update or host op depends on."""

    name = "nn-remove-dead-code"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        erase_unused(list(op.ops))


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Computes what depends only on constants, and drops ops that return their operand."""

    name = "nn-fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op).sweep(no_rule)


@dataclass(frozen=True)
class ShareSubexpressions(ModulePass):
    """Computes each value once. Float constants stay apart even when they are equal."""

    name = "nn-share-subexpressions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        first: dict[Hashable, SSAValue] = {}
        for inner in list(op.ops):
            if (key := _identity(inner)) is None:
                continue
            (result,) = inner.results
            if (earlier := first.setdefault(key, result)) is not result:
                result.replace_all_uses_with(earlier)
                op.body.block.erase_op(inner)


def _identity(op: Operation) -> Hashable | None:
    if isinstance(op, nn.ComputeOp):
        operands = frozenset(op.operands) if op.record.name in _COMMUTATIVE else tuple(op.operands)
        # The text tells a padding of -0.0 from one of 0.0, which == does not.
        return repr(op.record), operands
    if isinstance(op, nn.ConstantOp) and op.weight.array is not None:
        spec = op.weight.spec
        if spec.dtype not in isa.FLOATS and spec.size <= MOST_FOLDED_ELEMENTS:
            return spec, op.weight.array.tobytes()
    return None
