"""Mixed precision: products take 16-bit operands, and keep their sums in float32."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Value
from passes.partition.editing import (
    Inserter,
    fed_values,
    is_item,
    operation_of,
    replace_values,
    stacked_by,
)
from passes.simplify.rewriter import Rewriter
from wafer_model import isa
from wafer_model.isa.halves import encode
from wafer_model.isa.short_sums import run_letter


def narrowed_view(view: isa.View, half: isa.Half) -> isa.View:
    """The view that does to 16-bit floats' bits what this one does to their values."""
    if not isinstance(view, isa.Pad):
        return view
    with np.errstate(over="ignore"):
        return dataclasses.replace(
            view, value=float(encode(np.array([view.value], np.float32), half)[0])
        )


@dataclass(frozen=True)
class MixedPrecisionPass(ModulePass):
    """A constant is stored narrow. A state stays a float32 master copy, narrowed at each step.

    With a `run`, products sum that many terms at a time in 16 bits.
    """

    name = "mixed-precision"
    half: isa.Half = "fp16"
    run: int = 0

    def halved(self, product: isa.Product) -> isa.Product:
        sums = not isinstance(product, isa.Contract) or run_letter(product.terms)
        return dataclasses.replace(product, half=self.half, run=self.run if sums else 0)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        known: dict[SSAValue, Value] = {}

        def narrowed(b: Rewriter, x: Value) -> Value:
            # Narrowing comes before the views, so that it is done once and the flow is narrow.
            if x.ssa not in known or known[x.ssa].ssa.owner.parent is None:
                view, operands = x.producer
                if isinstance(view, isa.View):
                    known[x.ssa] = b.apply(narrowed_view(view, self.half), narrowed(b, operands[0]))
                elif view == isa.Widen(self.half):
                    known[x.ssa] = operands[0]
                else:
                    known[x.ssa] = b.apply(isa.Narrow(self.half), x)
            return known[x.ssa]

        def rule(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
            if not isinstance(operation, isa.Product) or operands[0].dtype != "float32":
                return None
            return b.apply(self.halved(operation), *(narrowed(b, x) for x in operands))

        Rewriter(op).sweep(rule)
        while any(isinstance(x, nn.ScanOp) for x in op.ops) and _Stacks(op, self.half).narrow():
            pass


def _only_narrowed(value: SSAValue) -> bool:
    def narrows(op: Operation) -> bool:
        passes_on = is_item(op) or isinstance(operation_of(op), isa.View)
        return _only_narrowed(op.results[0]) if passes_on else op.name == "nn.narrow"

    return all(narrows(use.operation) for use in value.uses)


class _Stacks:
    """Narrows stacks rather than their items, so that they are stored and moved in 16 bits."""

    def __init__(self, module: ModuleOp, half: isa.Half) -> None:
        self.module, self.narrowing, self.fed = module, isa.Narrow(half), fed_values(module)
        self.known: dict[SSAValue, Value] = {}

    def narrow(self) -> bool:
        """Whether there was anything to do. Then there may be more, around what has changed."""
        narrows = [op for op in self.module.ops if operation_of(op) == self.narrowing]
        moved = [op for op in narrows if self._moves(op.operands[0])]
        for op in narrows:
            if op not in moved:
                self.known[op.operands[0]] = Inserter(op).of(op.results[0])
        found: dict[SSAValue, SSAValue] = {
            op.results[0]: self._narrowed(op.operands[0]).ssa for op in moved
        }
        if found:
            replace_values(self.module, found)
        return bool(found)

    def _moves(self, value: SSAValue) -> bool:
        op = value.owner
        if isinstance(op, nn.ComputeOp) and is_item(op):
            source = table = op.operands[0]
            while isinstance(operation_of(source.owner), isa.View):
                source = source.owner.operands[0]  # pyright: ignore
            weights = table not in self.fed and not isinstance(source.owner, nn.CarryOp)
            # The host sends an input's items as they are.
            return weights or (_only_narrowed(source) and not isinstance(source.owner, nn.InputOp))
        return bool(stacked_by(op)) and _only_narrowed(value)

    def _narrowed(self, value: SSAValue) -> Value:
        if value in self.known:
            return self.known[value]
        op = value.owner
        assert isinstance(op, nn.NnOp)
        assert op.next_op is not None
        b, operation = Inserter(op.next_op), operation_of(op)
        b.layer, half = op.layer, self.narrowing.half
        if isinstance(operation, isa.View):
            found = b.apply(narrowed_view(operation, half), self._narrowed(op.operands[0]))
        elif isinstance(operation, isa.Broadcast):
            found = b.apply(operation, self._narrowed(op.operands[0]))
        elif not self._moves(value):
            found = b.apply(self.narrowing, b.of(value))
        elif write := stacked_by(op):
            carry, index, item = write.operands
            assert isinstance(carry.owner, nn.CarryOp)
            b.place = write
            new = b.carry(b.of(carry.owner.turn), self._narrowed(carry.owner.first))
            found = b.last(new, b.apply(write.record, new, b.of(index), self._narrowed(item)))
        else:
            found = b.item(self._narrowed(op.operands[0]), b.of(op.operands[1]))
        self.known[value] = found
        return found
