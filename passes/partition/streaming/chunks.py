"""Cuts a layer whose weights, or their gradient, would crowd the fabric into pieces that do not."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.nn import Value
from passes.partition.cutting import apply_part, axis_of, can_cut, sliced
from passes.partition.streaming.sides import is_layer_work, state_sizes, weight_ops
from passes.simplify.rewriter import Rewriter
from wafer_model import isa
from wafer_model.isa.operation import ceil_div
from wafer_model.program.kernel import WORD_BYTES
from wafer_model.target import Target

# The rest of the memory is for activations, and for the copies that tiling makes.
_SHARE_OF_FABRIC = 8


def most_elements(target: Target) -> int:
    return max(target.free_bytes // WORD_BYTES // _SHARE_OF_FABRIC, 1)


@dataclass(frozen=True)
class ChunkPass(ModulePass):
    name = "chunk-weights"
    most_elements: int = 1 << 20

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        weights, sizes = weight_ops(op), state_sizes(op)

        def rule(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
            picks = isinstance(operation, isa.Gather | isa.Scatter) and not operands[1].rank
            if picks or not is_layer_work(b.current):
                return None
            result = operation.infer(*(x.spec for x in operands))
            split = operation.rule([x.spec for x in operands], result)
            large = [
                (x.spec.size, a) for x, a in zip(operands, split.operands) if x.ssa.owner in weights
            ]
            large += [(result.size, split.result)] * (result.size in sizes)
            size, access = max(large, key=lambda entry: entry[0], default=(0, ()))
            count = ceil_div(size, self.most_elements)
            loops = [index.loop for index in access if index and can_cut(split, index.loop)]
            if count < 2 or not loops:
                return None
            # Pieces of a sum are added up as they come; other pieces must all wait to be joined.
            loop = max(
                loops,
                key=lambda n: (n in split.reduced and split.loops[n] >= count, split.loops[n]),
            )
            length, axis = split.loops[loop], axis_of(split.result, loop)
            step = ceil_div(length, count)

            def piece(start: int) -> Value:
                span = range(start, min(start + step, length))
                axes = (axis_of(access, loop) for access in split.operands)
                parts = [x if a is None else sliced(b, x, a, span) for x, a in zip(operands, axes)]
                return apply_part(b, operation, parts, axis, span)

            pieces = map(piece, range(0, length, step))
            if axis is None:
                return functools.reduce(functools.partial(b.map, split.combine), pieces)
            return b.concat(list(pieces), axis)

        Rewriter(op).sweep(rule)
