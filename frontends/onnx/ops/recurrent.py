"""RNN, GRU and LSTM, as loops over their steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dialects.diagnostics import limits
from dialects.nn import Value
from frontends.loops import FEW_TURNS
from frontends.onnx.definition import Family, Node
from frontends.onnx.errors import require
from frontends.onnx.ops import activations
from frontends.onnx.ops.common import clamp, one_of, pick, reshape, stack
from frontends.refusals import Unsupported
from frontends.tensor_ops import move_axes, where

ops = Family("Recurrent")
Activation = Callable[[Value], Value]

# Each takes the node, x, and the attributes named here, in the order of the node's lists.
ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "relu": (activations.relu, ()),
    "tanh": (lambda node, x: node.b.map("tanh", x), ()),
    "sigmoid": (lambda node, x: node.b.map("logistic", x), ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "elu": (activations.elu, ("alpha",)),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "affine": (lambda node, x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "scaledtanh": (
        lambda node, x, alpha=1.0, beta=1.0: node.b.map("tanh", x * beta) * alpha,
        ("alpha", "beta"),
    ),
}


@dataclass(frozen=True)
class Cell:
    """One direction's parameters; each list has an entry for each gate."""

    recurrent: list[Value]
    recurrent_bias: list[Value]
    peepholes: list[Value]
    activations: list[Activation]
    attributes: dict[str, Any]

    def recur(self, gate: int, hidden: Value) -> Value:
        return hidden.builder.contract("bh,kh->bk", hidden, self.recurrent[gate])

    def fire(self, activation: int, x: Value) -> Value:
        limit = self.attributes.get("clip")
        return self.activations[activation](x if limit is None else clamp(x, -limit, limit))


def _rnn_step(cell: Cell, inputs: list[Value], hidden: Value) -> list[Value]:
    return [cell.fire(0, inputs[0] + cell.recur(0, hidden))]


def _gru_step(cell: Cell, inputs: list[Value], hidden: Value) -> list[Value]:
    keep, reset = (cell.fire(0, inputs[gate] + cell.recur(gate, hidden)) for gate in (0, 1))
    if cell.attributes.get("linear_before_reset"):
        memory = reset * (cell.recur(2, hidden) + cell.recurrent_bias[2])
    else:
        memory = cell.recur(2, reset * hidden)
    return [(1 - keep) * cell.fire(1, inputs[2] + memory) + keep * hidden]


def _lstm_step(cell: Cell, inputs: list[Value], hidden: Value, memory: Value) -> list[Value]:
    def gate(index: int, seen: Value) -> Value:
        drive = inputs[index] + cell.recur(index, hidden)
        return cell.fire(0, drive + cell.peepholes[index] * seen if cell.peepholes else drive)

    admit = gate(0, memory)
    keep = 1 - admit if cell.attributes.get("input_forget") else gate(2, memory)
    memory = keep * memory + admit * cell.fire(1, inputs[3] + cell.recur(3, hidden))
    return [gate(1, memory) * cell.activations[2](memory), memory]


_KINDS: dict[str, tuple[Callable[..., list[Value]], int, list[str]]] = {
    "RNN": (_rnn_step, 1, ["Tanh"]),
    "GRU": (_gru_step, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm_step, 4, ["Sigmoid", "Tanh", "Tanh"]),
}


def _activations(node: Node, names: Sequence[str], attributes: dict[str, Any]) -> list[Activation]:
    unused = {key: list(attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    found: list[Activation] = []
    for name in names:
        function, keys = ACTIVATIONS[one_of("activation", name.lower(), *ACTIVATIONS)]
        given = {key: unused[key].pop(0) for key in keys if unused[key]}
        found.append(functools.partial(function, node, **given))
    return found


def _parts(x: Value, direction: int, count: int, size: int) -> list[Value]:
    fits = x.rank > 1 and x.shape[1] == count * size
    require(fits, f"a parameter {list(x.shape)} does not fit a hidden size of {size}")
    parts = reshape(pick(x, 0, direction), count, size, *x.shape[2:])
    return [pick(parts, 0, index) for index in range(count)]


def _over_time(
    step: Callable[..., list[Value]],
    drives: list[Value],
    state: list[Value],
    times: range,
    lengths: Value | None,
) -> list[Value]:
    """Every step's hidden state, and then the last state. Past its length a sample rests."""
    b = state[0].builder

    def advance(time: Value | int, state: list[Value]) -> list[Value]:
        inputs = [b.item(x, time) if isinstance(time, Value) else pick(x, 0, time) for x in drives]
        new = step(inputs, *state)
        if not lengths:
            return [new[0], *new]
        running = b.map("gt", lengths, time)
        return [where(running, *pair) for pair in [(new[0], 0), *zip(new, state)]]

    if len(times) <= FEW_TURNS:
        outputs = {}
        for time in times:
            outputs[time], *state = advance(time, state)
        return [stack([outputs[time] for time in sorted(times)], 0), *state]
    turn = b.scan(len(times))
    time, carries = (
        turn if times.step > 0 else times.start - turn,
        [b.carry(turn, x) for x in state],
    )
    output, *state = advance(time, carries)
    return [b.stack(turn, output, time), *map(b.last, carries, state)]


@ops.define(*_KINDS, in_float32=True)
def recurrent(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    b, (step, gates, defaults) = node.b, _KINDS[node.proto.op_type]
    signs = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
    directions = signs[one_of("direction", direction, *signs)]
    x = move_axes(x, [layout], 0)
    (steps, batch, _), size = x.shape, r.shape[-1]
    if steps > limits.MOST_TURNS:
        cause = f"its {steps:,} steps are past the limit of {limits.MOST_TURNS:,}"
        raise Unsupported(cause, "Run fewer steps in each call, and feed the state back")
    functions = _activations(node, attributes.get("activations", defaults * 2), attributes)
    zeros = b.broadcast(b.scalar(0, x.dtype), (batch, size))
    starts = [hidden, memory] if gates == 4 else [hidden]
    results = []
    for index, sign in enumerate(directions):
        biases = (
            _parts(bias, index, 2 * gates, size) if bias else [b.scalar(0, x.dtype)] * 2 * gates
        )
        cell = Cell(
            _parts(r, index, gates, size),
            biases[gates:],
            _parts(peepholes, index, 3, size) if peepholes else [],
            functions[index * len(defaults) :],
            attributes,
        )
        drives = []
        for gate, weight in enumerate(_parts(w, index, gates, size)):
            waits = gate == 2 and attributes.get("linear_before_reset")
            shift = biases[gate] if waits else biases[gate] + biases[gates + gate]
            drives.append(b.contract("tbi,ki->tbk", x, weight) + shift)
        state = [pick(start, layout, index) if start else zeros for start in starts]
        times, column = range(steps)[::sign], lengths and reshape(lengths, batch, 1)
        results.append(_over_time(functools.partial(step, cell), drives, state, times, column))
    history, *finals = zip(*results)
    return move_axes(stack(history, 1), [2 * layout], 0), *(stack(last, layout) for last in finals)
