"""Mixed precision: products take 16-bit operands, and keep their sums in float32."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from dialects.nn import Value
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
                else:
                    known[x.ssa] = b.apply(isa.Narrow(self.half), x)
            return known[x.ssa]

        def rule(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
            if not isinstance(operation, isa.Product) or operands[0].dtype != "float32":
                return None
            return b.apply(self.halved(operation), *(narrowed(b, x) for x in operands))

        Rewriter(op).sweep(rule)
