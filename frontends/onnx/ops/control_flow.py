"""Loops, which stay loops or else unroll, and branches, of which a run-time one runs both ways."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto, ValueInfoProto

from dialects.diagnostics import Problem, limits
from dialects.nn import Value
from frontends.loops import FEW_TURNS, MustUnroll, Turn, roll
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import NotConstant, check_steps, require
from frontends.onnx.ops.common import axis_in, pick, reshape, reverse, stack
from frontends.onnx.tensors import DType, Item, Tensor, numpy_type
from frontends.refusals import AlreadyReported, Refusal, Unsupported
from frontends.tensor_ops import move_axes, take, where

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


def _rolled(
    node: Node,
    most: int | None,
    entered: Tensor,
    initial: Sequence[Item],
    run: Callable[[Tensor, list[Item]], list[Item]],
) -> list[Item] | None:
    """The last state and the stacked scan outputs, or None for a loop that must be unrolled.

    `run` takes the turn and the state to whether to go on, the next state and the scan outputs.
    """
    b, first = node.b, [Tensor.of(np.int64(0)), *initial]
    row_types: list[DType] = []

    def with_changes(changes: dict[int, Value]) -> list[Item]:
        return [
            b.tensor(changes[at], _tensor(x).dtype) if at in changes else x
            for at, x in enumerate(first)
        ]

    def turn(changes: dict[int, Value]) -> Turn:
        try:
            index, *state = with_changes(changes)
            going, *results = run(_tensor(index), state)
            new = {0: b.value(_tensor(index)) + 1}
            for at, (old, result) in enumerate(zip(state, results), 1):
                if result is not old:
                    if _tensor(old).dtype != _tensor(result).dtype:
                        raise MustUnroll
                    new[at] = b.value(_tensor(result))
            again = reshape(b.value(_tensor(going)))
            if most is not None and most <= limits.MOST_TURNS:
                again = b.map("and", again, b.map("lt", new[0], most))
            rows = list(map(_tensor, results[len(state) :]))
            row_types[:] = [row.dtype for row in rows]
            return Turn(new, again, list(map(b.value, rows)))
        except (Refusal, AlreadyReported):
            raise MustUnroll from None

    if most is not None and most <= FEW_TURNS:
        return None
    try:
        looped = roll(b, reshape(b.value(entered)), lambda at: b.value(_tensor(first[at])), turn)
    except Refusal:
        return None
    return looped and [*with_changes(looped.changes)[1:], *map(b.tensor, looped.stacks, row_types)]


@ops.define("Loop", note="a run-time condition needs a most count and no scan outputs")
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

    def run(index: Tensor, state: list[Item]) -> list[Item]:
        going, *results = node.run(body, [index, true, *state])
        return [true if condition is None else going, *results]

    if (looped := _rolled(node, trip_count, running, initial, run)) is not None:
        return tuple(looped)
    # A while loop is exported with the largest count, and ends by its condition alone.
    counted = trip_count is not None and trip_count <= limits.MOST_LOOP_TURNS
    if condition is None and trip_count is not None:
        check_steps(trip_count)
    for index in itertools.count() if trip_count is None else range(trip_count):
        unsure = counted and not scanned and running.constant is None
        if not unsure and not _truth(node, running):
            break
        check_steps(index + 1)
        going, *results = run(Tensor.of(np.int64(index)), state)
        for steps, result in zip(scanned, results[len(state) :]):
            steps.append(result)
        if unsure:
            results = [_choose(node, running, new, old) for new, old in zip(results, state)]
            both = (reshape(node.b.value(_tensor(item))) for item in (running, going))
            going = node.b.tensor(node.b.map("and", *both))
        state, running = results[: len(state)], _tensor(going)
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
    declared = body.output[len(state) :]
    output_axes, reversals = (
        given or [0] * len(declared) for given in (scan_output_axes, scan_output_directions)
    )
    b = node.b

    def run(index: Tensor, state: list[Item]) -> list[Item]:
        turn, parts = b.value(index), []
        for x, axis, back in zip(series, axes, backwards):
            part = take(b.value(x), count - 1 - turn if back else turn, axis_in(len(x.shape), axis))
            parts.append(b.tensor(part, x.dtype))
        return [Tensor.of(True), *node.run(body, [*state, *parts])]

    if (looped := _rolled(node, count, Tensor.of(True), state, run)) is not None:
        state, stacks = looped[: len(state)], map(_tensor, looped[len(state) :])
        for x, axis, back in zip(stacks, output_axes, reversals, strict=True):
            rows = reverse(b.value(x), 0) if back else b.value(x)
            state.append(b.tensor(move_axes(rows, [0], axis_in(rows.rank, axis)), x.dtype))
        return state
    check_steps(count)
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
    for steps, axis, back, value in zip(scanned, output_axes, reversals, declared, strict=True):
        state.append(_stacked(node, steps[::-1] if back else steps, axis, value))
    return state


@ops.define("Scan", note="in opset 8, without sequence_lens")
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
