"""Keeps the stacked weights of resident layers, and their gradients, with one flat row for a layer.

A stack lies as the product that reads it wants. Where a PE has only a few elements of each layer,
that layout is mostly padding: 1,024 rows on 992 PEs take the room of 1,984. A flat row spreads
evenly, and a flow then gives each turn its matrix.
"""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Value
from dialects.nn.loops import Loops
from passes.partition.editing import Inserter, is_item, is_zeros, replace_values, stacked_by
from passes.partition.streaming.sides import optimizer_ops, weight_ops


@dataclass(frozen=True)
class FlattenStacksPass(ModulePass):
    """It takes the stacks whose items have from `least` to `most` elements. States keep their
    shapes."""

    name = "flatten-stacks"
    least: int = 1
    most: int = 1 << 30

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        loops, weights, optimizer = Loops(op.ops), weight_ops(op), optimizer_ops(op)
        tables: dict[SSAValue, Value] = {}
        found: dict[SSAValue, SSAValue] = {}
        for inner in loops.ops:
            if isinstance(inner, nn.ComputeOp) and is_item(inner) and loops.varies[inner]:
                table, index = inner.operands
                if table.owner in weights and self._takes(table):
                    b = _before(inner)
                    rows = tables[table] = tables.get(table) or _rows(b, b.of(table))
                    item = b.item(rows, b.of(index))
                    found[inner.result] = b.reshape(item, nn.spec_of(inner.result).shape).ssa
            elif isinstance(inner, nn.LastOp) and self._takes(inner.result):
                is_gradient = optimizer.issuperset(use.operation for use in inner.result.uses)
                if is_gradient and (stack := _restacked(inner)):
                    found[inner.result] = stack.ssa
        if found:
            replace_values(op, found)

    def _takes(self, stack: SSAValue) -> bool:
        item = nn.spec_of(stack).shape[1:]
        return sum(n > 1 for n in item) > 1 and self.least <= math.prod(item) <= self.most


def _before(op: nn.NnOp) -> Inserter:
    b = Inserter(op)
    b.layer = op.layer
    return b


def _rows(b: Inserter, stack: Value) -> Value:
    return b.reshape(stack, (stack.shape[0], math.prod(stack.shape[1:])))


def _restacked(last: nn.LastOp) -> Value | None:
    write, carry, spec = stacked_by(last), last.carry.owner, nn.spec_of(last.result)
    assert isinstance(carry, nn.CarryOp)
    if not (write and is_zeros(carry.first)):
        return None
    b = _before(write)
    index, item = map(b.of, write.operands[1:])
    if index.rank:
        return None
    zeros = b.filled(0, nn.TensorSpec((spec.shape[0], item.spec.size), spec.dtype))
    rows = b.carry(b.of(carry.turn), zeros)
    written = b.apply(write.record, rows, index, b.reshape(item, (item.spec.size,)))
    return b.reshape(b.last(rows, written), spec.shape)
