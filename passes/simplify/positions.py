"""Computes what follows from a position beside each user, in place of a flow to every layer."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.transforms.dead_code_elimination import dce

from dialects import nn
from dialects.nn import isa, spec_of
from passes.analysis.graph import MOST_REPEATED_ELEMENTS

_MOST_OPS = 32
_CHEAP = (isa.Elementwise, isa.View, isa.Broadcast, isa.Iota, isa.Concat)


def _is_tiny(op: nn.NnOp) -> bool:
    return spec_of(op.result).size <= MOST_REPEATED_ELEMENTS


def has_cache(module: ModuleOp) -> bool:
    """Whether a step overwrites some rows of a state, and keeps the rest."""
    writes = ((op.state, op.value.owner) for op in module.ops if isinstance(op, nn.UpdateOp))
    return any(
        isinstance(writer, nn.ComputeOp)
        and getattr(writer.record, "combine", None) == "set"
        and writer.operands[0] is state
        for state, writer in writes
    )


@dataclass(frozen=True)
class RecomputePositions(ModulePass):
    """Masks, sines and cosines come from tiny state, of which every kernel has a copy."""

    name = "nn-recompute-positions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # For each such value, the ops that a user repeats. Kernels repeat tiny ones by themselves.
        recipes: dict[object, dict[Operation, None]] = {}
        twins: dict[SSAValue, SSAValue] = {}
        for inner in list(op.ops):
            sources = [recipes.get(x.owner) for x in inner.operands]
            recipe = {step: None for source in sources for step in source or ()}
            if isinstance(inner, nn.StateOp) and _is_tiny(inner):
                recipes[inner] = {}
            elif isinstance(inner, nn.ConstantOp):
                recipes[inner] = {} if _is_tiny(inner) else {inner: None}
            elif isinstance(inner, nn.ComputeOp):
                cheap = isinstance(inner.record, _CHEAP) and len(recipe) < _MOST_OPS
                if cheap and None not in sources:
                    recipes[inner] = recipe | {inner: None} if recipe or not _is_tiny(inner) else {}
                elif any(isinstance(step, nn.ComputeOp) for step in recipe):
                    _repeat(op, recipe, inner, twins)
                # Users with no product between them will share a kernel.
                if isinstance(inner.record, isa.Product):
                    twins.clear()
        dce(op)


def _repeat(
    module: ModuleOp, recipe: Iterable[Operation], user: Operation, twins: dict[SSAValue, SSAValue]
) -> None:
    for step in (step for step in recipe if step.results[0] not in twins):
        module.body.block.insert_op_before(twin := step.clone(twins), user)
        if isinstance(twin, nn.NnOp) and isinstance(user, nn.NnOp):
            twin.layer = user.layer
    user.operands = [twins.get(x, x) for x in user.operands]
