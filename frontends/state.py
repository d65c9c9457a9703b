"""Turns an input and an output of an imported function into state that the program keeps."""

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from dialects import nn


def keep_as_state(module: ModuleOp, source: str, result: str, first: np.ndarray) -> None:
    """The input `source` starts as `first`, and after each step is the output `result`."""
    inputs = {op.record.name: op for op in module.ops if isinstance(op, nn.InputOp)}
    outputs = {op.record.name: op for op in module.ops if isinstance(op, nn.OutputOp)}
    if source not in inputs or result not in outputs:
        return  # The import has refused an op, and the module says which.
    builder = nn.Builder()
    builder.module = module
    state, (new,) = builder.state(source, first), outputs[result].operands
    builder.update(state, nn.Value(builder, new, nn.spec_of(new)))
    Rewriter.erase_op(outputs[result])
    made = state.ssa.owner
    assert isinstance(made, nn.StateOp)
    made.detach()
    Rewriter.replace_op(inputs[source], made)
