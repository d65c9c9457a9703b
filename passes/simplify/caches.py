"""In mixed precision, products read a cache in 16 bits, so it may as well be kept in those."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from dialects import nn
from dialects.nn import isa, spec_of
from wafer_model.isa.halves import encode


def _multiplies(op: Operation) -> bool:
    if isinstance(op, nn.ComputeOp) and isinstance(op.record, isa.View):
        return all(_multiplies(use.operation) for use in op.result.uses)
    return isinstance(op, nn.ComputeOp) and isinstance(op.record, isa.Product)


@dataclass(frozen=True)
class NarrowCaches(ModulePass):
    """The state becomes the bits of 16-bit floats. No product's result changes."""

    name = "nn-narrow-caches"
    half: isa.Half = "fp16"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for update in [inner for inner in op.ops if isinstance(inner, nn.UpdateOp)]:
            state, write = update.state.owner, update.value.owner
            if not (isinstance(state, nn.StateOp) and isinstance(write, nn.ComputeOp)):
                continue
            sets = isinstance(write.record, isa.Scatter) and write.record.combine == "set"
            alone = {use.operation for use in state.result.uses} == {write, update}
            readers = {use.operation for use in write.result.uses} - {update}
            plain = write.operands[0] is state.result and state.weight.spec.dtype == "float32"
            if sets and alone and plain and all(map(_multiplies, readers)):
                self._narrow(state, write, update)

    def _narrow(self, state: nn.StateOp, write: nn.ComputeOp, update: nn.UpdateOp) -> None:
        spec, values = isa.TensorSpec(spec_of(state.result).shape, "uint16"), state.weight.array
        bits = None if values is None else np.asarray(encode(values, self.half))
        table = nn.StateOp(
            state.record, (), [spec], state.layer, nn.Weight(spec, bits, opaque=True)
        )
        row = nn.compute_op(isa.Narrow(self.half), [write.operands[2]], write.layer)
        written = nn.compute_op(
            write.record, [table.result, write.operands[1], row.result], write.layer
        )
        wide = nn.compute_op(isa.Widen(self.half), [written.result], write.layer)
        Rewriter.replace_op(update, nn.UpdateOp(update.record, [table.result, written.result]))
        Rewriter.replace_op(write, [row, written, wide])
        Rewriter.replace_op(state, table)
