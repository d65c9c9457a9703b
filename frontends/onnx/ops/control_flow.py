"""Branches and loops, flattened: a loop is unrolled, and a run-time branch runs both ways."""

import itertools
from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, ValueInfoProto

from dialects.diagnostics import Problem, limits
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import (
    NotConstant,
    Refusal,
    Unsupported,
    check_steps,
    require,
)
from frontends.onnx.ops.common import axis_in, pick, reshape, stack, where
from frontends.onnx.tensors import Item, Tensor, numpy_type

ops = Family("Control flow")


def _tensor(item: Item) -> Tensor:
    if not isinstance(item, Tensor):
        raise Refusal("it needs a tensor where it has a sequence or nothing")
    return item


def _truth(node: Node, condition: Tensor) -> bool:
    return bool(node.b.known(condition, "its condition").item())


def _choose(node: Node, condition: Tensor, if_true: Item, if_false: Item) -> Item:
    """Results that differ in type or shape can be chosen between only at compile time."""
    if if_true is if_false:
        return if_true
    b = node.b
    if isinstance(if_true, Tensor) and isinstance(if_false, Tensor):  # noqa: SIM102
        if (if_true.shape, if_true.dtype) == (if_false.shape, if_false.dtype):
            chosen = where(reshape(b.value(condition)), b.value(if_true), b.value(if_false))
            return b.tensor(chosen, if_true.dtype)
    return if_true if _truth(node, condition) else if_false


@ops.define("If", note="a run-time condition needs branches of one shape, and runs both")
def if_(
    node: Node, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto
) -> tuple[Item, ...]:
    try:
        return tuple(node.run(then_branch if _truth(node, condition) else else_branch, []))
    except NotConstant as unknown:
        before = node.b.problem_count
        try:
            pairs = zip(node.run(then_branch, []), node.run(else_branch, []), strict=True)
        finally:
            if node.b.problem_count > before:
                cause = "its condition is fed, so both of its branches must compile"
                remedy = f"Choose one with --bind {unknown.sources[0]}=VALUE"
                node.b.problem(Problem(f"{node.b.layer} (If)", cause, remedy))
        return tuple(_choose(node, condition, *pair) for pair in pairs)


def _stacked(node: Node, steps: Sequence[Item], axis: int, declared: ValueInfoProto) -> Tensor:
    if steps:
        values = [node.b.value(_tensor(step)) for step in steps]
        return node.b.tensor(
            stack(values, axis_in(values[0].rank + 1, axis)), _tensor(steps[0]).dtype
        )
    tensor_type = declared.type.tensor_type
    shape = [dim.dim_value for dim in tensor_type.shape.dim]
    shape.insert(axis_in(len(shape) + 1, axis), 0)
    return Tensor.of(np.zeros(shape, numpy_type(tensor_type.elem_type)))


@ops.define("Loop", note="unrolled; a run-time condition needs a trip count and no scan outputs")
def loop(
    node: Node,
    trip_count: int | None = None,
    condition: Tensor | None = None,
    *initial: Item,
    body: GraphProto,
) -> tuple[Item, ...]:
    state, true = list(initial), Tensor.of(True)
    scanned: list[list[Item]] = [[] for _ in body.output[1 + len(state) :]]
    running = condition or true
    # A while loop is exported with the largest count, and ends by its condition alone.
    counted = trip_count is not None and trip_count <= limits.MOST_LOOP_TURNS
    if condition is None and trip_count is not None:
        check_steps(trip_count)
    for index in itertools.count() if trip_count is None else range(trip_count):
        unsure = counted and not scanned and running.constant is None
        if not unsure and not _truth(node, running):
            break
        check_steps(index + 1)
        going, *results = node.run(body, [Tensor.of(np.int64(index)), true, *state])
        for steps, result in zip(scanned, results[len(state) :]):
            steps.append(result)
        if unsure:
            results = [_choose(node, running, new, old) for new, old in zip(results, state)]
            both = (reshape(node.b.value(_tensor(item))) for item in (running, going))
            going = node.b.tensor(node.b.map("and", *both))
        state, running = results[: len(state)], true if condition is None else _tensor(going)
    declared = body.output[1 + len(state) :]
    return *state, *(_stacked(node, steps, 0, value) for steps, value in zip(scanned, declared))


def _part(node: Node, x: Tensor, axis: int, index: int) -> Tensor:
    value = node.b.value(x)
    return node.b.tensor(pick(value, axis_in(value.rank, axis), index), x.dtype)


def _scan(
    node: Node,
    inputs: Sequence[Item],
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> list[Item]:
    state, series = list(inputs[:-num_scan_inputs]), list(map(_tensor, inputs[-num_scan_inputs:]))
    axes, backwards = (
        given or [0] * len(series) for given in (scan_input_axes, scan_input_directions)
    )
    counts = {x.shape[axis] for x, axis in zip(series, axes)}
    require(len(counts) == 1, f"its scan inputs have the lengths {sorted(counts)}")
    (count,) = counts
    check_steps(count)
    declared = body.output[len(state) :]
    scanned: list[list[Item]] = [[] for _ in declared]
    for index in range(count):
        parts = [
            _part(node, x, axis, count - 1 - index if back else index)
            for x, axis, back in zip(series, axes, backwards)
        ]
        results = node.run(body, [*state, *parts])
        state = results[: len(state)]
        for steps, result in zip(scanned, results[len(state) :]):
            steps.append(result)
    axes, backwards = (
        given or [0] * len(scanned) for given in (scan_output_axes, scan_output_directions)
    )
    for steps, axis, back, value in zip(scanned, axes, backwards, declared, strict=True):
        state.append(_stacked(node, steps[::-1] if back else steps, axis, value))
    return state


@ops.define("Scan", note="unrolled; in opset 8, without sequence_lens")
def scan(
    node: Node,
    *inputs: Item,
    body: GraphProto,
    num_scan_inputs: int,
    directions: Ints | None = None,
    **layout: Ints,
) -> tuple[Item, ...]:
    if node.opset > 8:
        return tuple(_scan(node, inputs, body, num_scan_inputs, **layout))
    if inputs[0] is not None:
        raise Unsupported("its sequence_lens give each sample its own count of steps")
    batched = list(map(_tensor, inputs[1:]))
    samples = [
        _scan(
            node,
            [_part(node, x, 0, index) for x in batched],
            body,
            num_scan_inputs,
            None,
            directions,
        )
        for index in range(batched[0].shape[0])
    ]
    return tuple(
        _stacked(node, parts, 0, value) for parts, value in zip(zip(*samples), body.output)
    )
