"""Evaluates an nn module op by op: the NumPy reference, and the same walk in JAX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from dialects.diagnostics import Error, ValidationError
from dialects.nn import ops
from dialects.nn.regions import flat_ops, origin
from dialects.nn.types import spec_of
from wafer_model import isa

Apply = Callable[[ops.ComputeOp, Sequence[Any]], Any]


class Step(NamedTuple):
    outputs: dict[str, Any]
    state: dict[str, Any]


def apply_numpy(op: ops.ComputeOp, operands: Sequence[Any]) -> np.ndarray:
    return isa.evaluate(op.record, [np.asarray(x) for x in operands], spec_of(op.result))


def apply_jax(op: ops.ComputeOp, operands: Sequence[Any]) -> Any:
    """Differentiable, and traceable under `jax.jit`."""
    import jax

    from wafer_model.isa.xla import lower

    with jax.named_scope(op.layer or op.record.name):
        return lower(op.record, *operands)


def interpret(
    module: ModuleOp,
    inputs: Mapping[str, Any],
    state: Mapping[str, Any] | None = None,
    apply: Apply = apply_numpy,
) -> Step:
    """One step. Tensors have the types that PEs hold; a state left out has its initial value."""
    if problems := [op.record for op in module.ops if isinstance(op, ops.ProblemOp)]:
        raise ValidationError(problems)
    values: dict[SSAValue, Any] = {}
    step = Step({}, {})
    reads = {op: list(map(origin, op.operands)) for op in flat_ops(module)}
    last_use = {operand: op for op in reads for operand in reads[op]}
    for op in reads:
        operands = [values[operand] for operand in reads[op]]
        if isinstance(op, ops.ComputeOp):
            values[op.result] = apply(op, operands)
        elif isinstance(op, ops.InputOp):
            values[op.result] = inputs[op.record.name]
        elif isinstance(op, ops.ConstantOp):
            values[op.result] = op.weight.values()
        elif isinstance(op, ops.StateOp):
            name = op.record.name
            value = state[name] if state and name in state else op.weight.values()
            values[op.result] = step.state[name] = value
        elif isinstance(op, ops.UpdateOp):
            owner = reads[op][0].owner
            assert isinstance(owner, ops.StateOp)
            step.state[owner.record.name] = operands[1]
        elif isinstance(op, ops.OutputOp):
            step.outputs[op.record.name] = operands[0]
        elif isinstance(op, ops.HostOp):
            raise Error(f"{op.layer}: {op.record.reason}, so only a compiled program can run it.")
        for operand in reads[op]:
            if last_use[operand] is op:
                values.pop(operand, None)
    return step
