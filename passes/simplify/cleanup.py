"""Dead code, constants and common subexpressions."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.traits import Commutative
from xdsl.transforms.dead_code_elimination import DeadCodeElimination

from dialects import nn
from passes.simplify.rewriter import Rewriter, no_rule


@dataclass(frozen=True)
class RemoveDeadCode(DeadCodeElimination):
    """xDSL's `dce`, and before it the carried values that only serve one another."""

    name = "nn-remove-dead-code"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lasts = {x.carry.owner: x for x in op.ops if isinstance(x, nn.LastOp)}
        if any(isinstance(x, nn.ScanOp) for x in op.ops):
            removable = nn.ComputeOp | nn.ConstantOp | nn.ScanOp | nn.CarryOp | nn.LastOp
            live: set[object] = set()
            waiting: list[object] = [x for x in op.ops if not isinstance(x, removable)]
            while waiting:
                if isinstance(found := waiting.pop(), Operation) and found not in live:
                    live.add(found)
                    waiting += [*(x.owner for x in found.operands), lasts.get(found)]
            for dead in [x for x in reversed(op.ops) if x not in live]:
                op.body.block.erase_op(dead)
        super().apply(ctx, op)


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Computes what depends only on constants, and drops ops that return their operand."""

    name = "nn-fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op).sweep(no_rule)


@dataclass(frozen=True)
class ShareSubexpressions(ModulePass):
    """Computes each value once. Float constants stay apart even when they are equal.

    Beyond xDSL's `cse`, it knows that `a + b` is `b + a`, and disregards the names of constants.
    """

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
        operands = frozenset(op.operands) if op.has_trait(Commutative) else tuple(op.operands)
        return op.name, frozenset(op.properties.items()), operands
    if isinstance(op, nn.ConstantOp) and op.weight.spec.dtype not in nn.isa.FLOATS:
        return op.data
    return None
