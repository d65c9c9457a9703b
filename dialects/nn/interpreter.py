"""Evaluates an nn module op by op: the NumPy reference, and the same walk in JAX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects.diagnostics import Error, ValidationError
from dialects.nn import ops
from dialects.nn.loops import Body, Loops, flattened
from dialects.nn.regions import flat_ops, origin
from dialects.nn.types import spec_of
from wafer_model import isa
from wafer_model.runtime.checks import passed

Apply = Callable[[ops.ComputeOp, Sequence[Any]], Any]
# From a turn's number and its carried values to those of the next, and what runs so many turns.
Turn = Callable[[Any, list[Any]], list[Any]]
Repeat = Callable[[int, Turn, list[Any]], list[Any]]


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


def _each_turn(count: int, turn: Turn, carried: list[Any]) -> list[Any]:
    for number in range(count):
        carried = turn(np.int32(number), carried)
    return carried


def _traced_turns(count: int, turn: Turn, carried: list[Any]) -> list[Any]:
    import jax

    numbers = np.arange(count, dtype=np.int32)
    return jax.lax.scan(lambda old, number: (turn(number, old), None), carried, numbers)[0]


class Stacks:
    """In a phase, the host feeds a loop from a stack, and stacks what it gives back."""

    def item(self, stack: Any, turns: Sequence[Any]) -> Any:
        return stack[tuple(turns)]

    def stacked(self, items: Sequence[Any], counts: Sequence[int]) -> Any:
        return np.reshape(items, (*counts, *np.shape(items[0])))


def run_ops(
    module: ModuleOp,
    inputs: Mapping[str, Any],
    state: Mapping[str, Any],
    apply: Apply,
    load: Callable[[ops.DataOp, Any], Any] = _as_it_is,
    on_host: Callable[[ops.HostOp, Sequence[Any]], Sequence[Any]] = _refuse,
    repeat: Repeat | None = None,
    stacks: Stacks | None = None,
) -> tuple[dict[str, Any], dict[ops.StateOp, Any]]:
    """The outputs, and each state op's next value. The callbacks decide what a value is."""
    values: dict[SSAValue, Any] = {}
    outputs, states = {}, {}
    loops = Loops(flat_ops(module))
    tree = loops.tree() if loops.scans else loops.ops
    reads = {op: list(map(origin, op.operands)) for op in flattened(tree)}
    last_use = {operand: op for op in reads for operand in reads[op]}
    repeat = repeat or (_traced_turns if apply is apply_jax else _each_turn)
    stacks, returned = stacks or Stacks(), dict[ops.OutputOp, list[Any]]()

    def filled(carry: Any) -> Any:
        first, spec = values[reads[carry][1]], spec_of(carry.result)
        if spec_of(carry.first) == spec:
            return first
        fill = ops.compute_op(isa.Broadcast(spec.shape), [carry.first], carry.layer)
        value = apply(fill, [first])
        fill.drop_all_references()
        return value

    def run_loop(body: Body) -> None:
        lasts = [op for op in body.members if isinstance(op, ops.LastOp)]
        carries = [reads[op][0] for op in lasts]

        def turn(number: Any, carried: list[Any]) -> list[Any]:
            values.update(zip([body.scan.result, *carries], [number, *carried]))
            run(body.members)
            return [values[reads[op][1]] for op in lasts]

        first = [filled(carry.owner) for carry in carries]
        values.update(zip((op.result for op in lasts), repeat(body.scan.record.count, turn, first)))

    def run(members: Sequence[Operation | Body]) -> None:
        for op in members:
            if isinstance(op, Body):
                run_loop(op)
            elif not isinstance(op, ops.CarryOp | ops.LastOp):
                run_op(op, [values[operand] for operand in reads[op]])
                for operand in () if loops.varies[op] else reads[op]:
                    if last_use[operand] is op:
                        values.pop(operand, None)

    def run_op(op: Operation, operands: list[Any]) -> None:
        if isinstance(op, ops.ComputeOp):
            values[op.result] = apply(op, operands)
        elif isinstance(op, ops.HostOp):
            values.update(zip(op.results, on_host(op, operands)))
        elif isinstance(op, ops.InputOp):
            fed = inputs[op.record.name]
            values[op.result] = stacks.item(fed, operands) if operands else fed
        elif isinstance(op, ops.ConstantOp):
            values[op.result] = load(op, op.weight.values())
        elif isinstance(op, ops.StateOp):
            start = state[op.record.name] if op.record.name in state else op.weight.values()
            values[op.result] = states[op] = load(op, start)
        elif isinstance(op, ops.UpdateOp):
            states[reads[op][0].owner] = operands[1]
        elif isinstance(op, ops.OutputOp) and loops.varies[op]:
            returned.setdefault(op, []).append(operands[0])
        elif isinstance(op, ops.OutputOp):
            outputs[op.record.name] = operands[0]

    run(tree)
    for op, items in returned.items():
        outputs[op.record.name] = stacks.stacked(items, [x.record.count for x in loops.nest(op)])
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
