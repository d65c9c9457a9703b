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
    """xDSL's `dce`, under the name that this stage has in snapshots and plugins."""

    name = "nn-remove-dead-code"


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
