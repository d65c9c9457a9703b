"""Runs one Threefry block where JAX's random bits would run it twice."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.nn import Value, isa
from passes.simplify.rewriter import Rewriter


@dataclass(frozen=True)
class FuseRandomBits(ModulePass):
    """Turns the xor of one block's two words into `random_bits`."""

    name = "nn-fuse-random-bits"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op).sweep(_fuse)


def _fuse(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
    if operation.name != "xor":
        return None
    (first, words), (second, other_words) = (x.producer for x in operands)
    if {first, second} != {isa.Map("threefry0"), isa.Map("threefry1")}:
        return None
    same_block = [x.ssa for x in words] == [x.ssa for x in other_words]
    return b.map("random_bits", *words) if same_block else None
