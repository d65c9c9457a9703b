"""Products of one activation with several weights become one, whose sums are reduced together."""

import math
import string
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Value, isa, spec_of
from passes.simplify.rewriter import Rewriter


class _Product(NamedTuple):
    """x times a weight, whose `own` axes end the result."""

    op: nn.ComputeOp
    own: isa.Shape
    # The weight's own axes, and then the summed ones in the order of x.
    perm: list[int]


def _siblings(module: ModuleOp) -> list[list[_Product]]:
    found = defaultdict(list)
    for op in module.ops:
        if not isinstance(op, nn.ComputeOp) or not isinstance(op.record, isa.Contract):
            continue
        (x, weight), (left, right, out) = op.operands, op.record.terms
        kept, summed = ([c for c in left if (c in out) == keep] for keep in (True, False))
        own = out[len(kept) :]
        plain = list(out[: len(kept)]) == kept and sorted(right) == sorted([*own, *summed])
        constant = isinstance(weight.owner, nn.ConstantOp) and weight.has_one_use()
        if plain and constant and own and not op.record.half:
            product = _Product(
                op, spec_of(op.result).shape[len(kept) :], [*map(right.index, (*own, *summed))]
            )
            found[x, tuple(map(left.index, summed))].append(product)
    return [products for products in found.values() if len(products) > 1]


def _stacking(products: list[_Product]) -> tuple[isa.Shape, int, list[_Product]]:
    """A shape, the place in it for a new axis, and the products that can be stacked along that.

    Grouped queries have such an axis already, and keys and values each make it one longer.
    """
    base = min((p.own for p in products), key=lambda own: (math.prod(own), -len(own)))

    def fitting(axis: int) -> list[_Product]:
        alike = [p for p in products if math.prod(p.own) == math.prod(base)]
        return [p for p in products if p in alike or p.own[:axis] + p.own[axis + 1 :] == base]

    axis = max(range(len(base) + 1), key=lambda axis: len(fitting(axis)))
    return base, axis, fitting(axis)


@dataclass(frozen=True)
class FuseSiblings(ModulePass):
    """They are stacked along a short axis, which can stay whole on each PE."""

    name = "nn-fuse-siblings"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        stacks = [stack for stack in map(_stacking, _siblings(op)) if len(stack[2]) > 1]
        leaders = {products[0].op: (base, axis, products) for base, axis, products in stacks}
        made: dict[Operation, tuple[Value, int, int]] = {}

        def rule(b: Rewriter, _: isa.Operation, operands: Sequence[Value]) -> Value | None:
            assert isinstance(b.current, nn.ComputeOp)
            if b.current in leaders:
                made.update(_fused(b, operands[0], *leaders[b.current]))
            if b.current not in made:
                return None
            (whole, axis, start), spec = made[b.current], spec_of(b.current.result)
            starts, limits = [0] * whole.rank, list(whole.shape)
            starts[axis], limits[axis] = start, start + spec.size * limits[axis] // whole.spec.size
            return b.reshape(b.slice(whole, starts, limits), spec.shape)

        Rewriter(op).sweep(rule)


def _fused(
    b: Rewriter, x: Value, base: isa.Shape, axis: int, products: list[_Product]
) -> dict[Operation, tuple[Value, int, int]]:
    """For each product: the stacked result, the axis of the stack, and its place on that."""
    weights, starts = [], [0]
    for op, own, perm in products:
        constant, count = op.operands[1].owner, math.prod(own) // math.prod(base)
        assert isinstance(constant, nn.ConstantOp)
        # A later product's constant may not be defined yet.
        weight = b.transpose(b.constant(constant.weight, constant.record.name), perm)
        shape = *base[:axis], count, *base[axis:], *weight.shape[len(own) :]
        weights.append(b.reshape(weight, shape))
        starts.append(starts[-1] + count)
    first = products[0].op.record
    assert isinstance(first, isa.Contract)
    left, _, out = first.terms
    kept, summed = ("".join(c for c in left if (c in out) == keep) for keep in (True, False))
    new = "".join(c for c in string.ascii_letters if c not in left)[: len(base) + 1]
    whole = b.contract(f"{left},{new}{summed}->{kept}{new}", x, b.concat(weights, axis))
    return {p.op: (whole, len(kept) + axis, start) for p, start in zip(products, starts)}
