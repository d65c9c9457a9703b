"""Folds a constant scale and shift, such as batch norm, into the product before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.nn import Value, isa
from passes.simplify.axes import rename
from passes.simplify.rewriter import Rewriter, has_one_user, layer_of


@dataclass(frozen=True)
class FoldScales(ModulePass):
    """Leaves a float32 convolution or contraction with scaled weights and at most one bias."""

    name = "nn-fold-scales"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op).sweep(_fold)


def _split(operation: isa.Operation | None, operands: Sequence[Value]) -> list[Value] | None:
    """The tensor and the constant of `x + c`, `x - c`, `x * c` or `x / c`, if x dies there."""
    if operation is None or operation.name not in ("add", "sub", "mul", "div"):
        return None
    x, constant = operands
    if operation.name in ("add", "mul") and x.weight is not None:
        x, constant = constant, x
    if constant.weight is None or x.dtype != "float32" or not has_one_user(x):
        return None
    return [x, constant] if operation.infer(x.spec, constant.spec) == x.spec else None


def _fold(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
    if (outer := _split(operation, operands)) is None:
        return None
    product, constant = outer
    shift, bias = product.producer[0], None
    if shift and shift.name in ("add", "sub") and (inner := _split(*product.producer)):
        product, bias = inner[0], inner[1] if shift.name == "add" else -inner[1]
    if not isinstance(product.producer[0], isa.Conv | isa.Contract):
        return None
    if bias and (bias := b.apply(operation, bias, constant)).weight is None:
        return None
    if operation.name in ("add", "sub"):
        return product + bias if bias else None
    scaled = _scale_weight(b, product, operation, constant)
    return scaled + bias if scaled and bias else scaled


def _scale_weight(b: Rewriter, product: Value, scale: isa.Operation, by: Value) -> Value | None:
    operation, factors = product.producer
    assert operation is not None
    for side in (1, 0):
        weight = factors[side]
        if weight.weight is None or not has_one_user(weight):
            continue
        axes = _result_axes(operation, side, weight.rank)
        if all(size == 1 or axis in axes for axis, size in enumerate(by.shape)):
            with b.in_layer(layer_of(product)):
                factors[side] = b.apply(scale, weight, rename(b, by, axes) if by.rank else by)
                return b.apply(operation, *factors)
    return None


def _result_axes(product: isa.Operation, side: int, rank: int) -> tuple[int | None, ...]:
    """For each axis of one factor, the result's axis that it becomes."""
    if isinstance(product, isa.Contract):
        out = product.terms[2]
        return tuple(out.index(letter) if letter in out else None for letter in product.terms[side])
    if side == 0:
        return (None,) * rank
    return (*[None] * (rank - 3), rank - 2, None, rank - 1)
