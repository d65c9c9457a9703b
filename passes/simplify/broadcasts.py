"""Delays each broadcast until a consumer stretches its operand for free, or needs it whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.nn import Value, isa
from passes.simplify.axes import carry_stretch
from passes.simplify.contractions import contract_loosely
from passes.simplify.rewriter import Rewriter


@dataclass(frozen=True)
class SinkBroadcasts(ModulePass):
    """Moves broadcasts past elementwise ops, views, reductions and contractions."""

    name = "nn-sink-broadcasts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op).sweep(_sink)


def _unstretched(b: Rewriter, x: Value) -> Value:
    """The smallest known tensor that stretches to `x`."""
    operation, operands = x.producer
    if isinstance(operation, isa.Broadcast):
        return operands[0]
    if x.weight is None or not x.weight.repeats:
        return x
    limits = [1 if axis in x.weight.repeats else size for axis, size in enumerate(x.shape)]
    small = b.slice(x, [0] * x.rank, limits)
    return b.reshape(small, ()) if small.spec.size == 1 else small


def _sink(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
    smalls = [_unstretched(b, x) for x in operands]
    if all(small is x for small, x in zip(smalls, operands)):
        return None
    shape = operation.infer(*(x.spec for x in operands)).shape
    result = None
    if isinstance(operation, isa.Elementwise | isa.Broadcast):
        result = b.apply(operation, *smalls)
    elif isinstance(operation, isa.Contract):
        result = _contract(b, operation, operands, smalls)
    elif isinstance(operation, isa.Reduce):
        result = _reduce(b, operation, operands[0].shape, smalls[0])
    elif isinstance(operation, isa.View):
        result = _view(b, operation, operands[0].spec, smalls[0])
    return b.broadcast(_unstretched(b, result), shape) if result else None


def _with_rank(b: Rewriter, x: Value, rank: int) -> Value:
    return x if x.rank else b.reshape(x, (1,) * rank)


def _view(b: Rewriter, view: isa.View, whole: isa.TensorSpec, small: Value) -> Value | None:
    if small.spec.size == 1 and not isinstance(view, isa.Pad):
        return b.reshape(small, ())
    small = _with_rank(b, small, whole.rank)
    stretched = [have != want for have, want in zip(small.shape, whole.shape)]
    if isinstance(view, isa.Reshape):
        shape = carry_stretch(small.shape, whole.shape, view.shape)
        return None if shape is None else b.reshape(small, shape)
    if isinstance(view, isa.Slice):
        starts = tuple(0 if flat else start for flat, start in zip(stretched, view.starts))
        limits = tuple(1 if flat else limit for flat, limit in zip(stretched, view.limits))
        view = replace(view, starts=starts, limits=limits)
    if isinstance(view, isa.Pad) and any(stretched[axis] for axis in view.touched(whole)):
        return None
    return b.apply(view, small)


def _reduce(b: Rewriter, reduce: isa.Reduce, whole: isa.Shape, small: Value) -> Value | None:
    small = _with_rank(b, small, len(whole))
    repeats = math.prod(whole[axis] // small.shape[axis] for axis in reduce.axes)
    if repeats == 1 or reduce.combine in ("max", "min"):
        return b.apply(reduce, small)
    # A 16-bit float may be unable to hold the count.
    if reduce.combine == "mul" or small.dtype in ("float16", "bfloat16"):
        return None
    return b.apply(reduce, small) * repeats


def _contract(
    b: Rewriter, contract: isa.Contract, operands: Sequence[Value], smalls: Sequence[Value]
) -> Value | None:
    *terms, out = contract.terms
    values, kept_terms = [], []
    for term, x, small in zip(terms, operands, smalls):
        sizes = small.shape or (1,) * x.rank
        kept = [axis for axis in range(x.rank) if sizes[axis] == x.shape[axis]]
        values.append(b.reshape(small, [sizes[axis] for axis in kept]))
        kept_terms.append("".join(term[axis] for axis in kept))
    lost = set("".join(terms)) - set("".join(kept_terms)) - set(out)
    lone = (set(kept_terms[0]) ^ set(kept_terms[1])) - set(out)
    # A separate sum would be rounded to 16 bits before the product.
    if lost or (lone and operands[0].dtype in ("float16", "bfloat16")):
        return None
    return contract_loosely(b, values, kept_terms, out)
