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
from wafer_model.runtime.checks import passed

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


def _as_it_is(op: ops.DataOp, array: Any) -> Any:
    return array


def _refuse(op: ops.HostOp, operands: Sequence[Any]) -> Sequence[Any]:
    raise Error(f"{op.layer}: {op.record.reason}, so only a compiled program can run it.")


def run_ops(
    module: ModuleOp,
    inputs: Mapping[str, Any],
    state: Mapping[str, Any],
    apply: Apply,
    load: Callable[[ops.DataOp, Any], Any] = _as_it_is,
    on_host: Callable[[ops.HostOp, Sequence[Any]], Sequence[Any]] = _refuse,
) -> tuple[dict[str, Any], dict[ops.StateOp, Any]]:
    """The outputs, and each state op's next value. The callbacks decide what a value is."""
    values: dict[SSAValue, Any] = {}
    outputs, states = {}, {}
    reads = {op: list(map(origin, op.operands)) for op in flat_ops(module)}
    last_use = {operand: op for op in reads for operand in reads[op]}
    for op, read in reads.items():
        operands = [values[operand] for operand in read]
        if isinstance(op, ops.ComputeOp):
            values[op.result] = apply(op, operands)
        elif isinstance(op, ops.HostOp):
            values |= zip(op.results, on_host(op, operands))
        elif isinstance(op, ops.InputOp):
            values[op.result] = inputs[op.record.name]
        elif isinstance(op, ops.ConstantOp):
            values[op.result] = load(op, op.weight.values())
        elif isinstance(op, ops.StateOp):
            start = state[op.record.name] if op.record.name in state else op.weight.values()
            values[op.result] = states[op] = load(op, start)
        elif isinstance(op, ops.UpdateOp):
            states[read[0].owner] = operands[1]
        elif isinstance(op, ops.OutputOp):
            outputs[op.record.name] = operands[0]
        for operand in read:
            if last_use[operand] is op:
                values.pop(operand, None)
    return outputs, states


def interpret(
    module: ModuleOp,
    inputs: Mapping[str, Any],
    state: Mapping[str, Any] | None = None,
    apply: Apply = apply_numpy,
) -> Step:
    """One step. Tensors have the types that PEs hold; a state left out has its initial value."""
    if problems := [op.record for op in module.ops if isinstance(op, ops.ProblemOp)]:
        raise ValidationError(problems)
    outputs, states = run_ops(module, inputs, state or {}, apply)
    # A traced check has no value to test.
    outputs = passed(outputs) if apply is apply_numpy else outputs
    return Step(outputs, {op.record.name: value for op, value in states.items()})
