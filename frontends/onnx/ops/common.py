"""NumPy-like steps that several families of ops share."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from dialects.nn import Operand, Value, isa
from frontends.onnx.errors import require
from frontends.tensor_ops import move_axes, replaced, take

T = TypeVar("T")


def one_of(what: str, value: T, *choices: T) -> T:
    require(value in choices, f"its {what} is {value!r}, not one of {list(choices)}")
    return value


def axis_in(rank: int, axis: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def axes_in(rank: int, axes: Sequence[int]) -> list[int]:
    found = [axis_in(rank, axis) for axis in axes]
    require(len(set(found)) == len(found), f"the axes {list(axes)} repeat")
    return found


def reshape(x: Value, *shape: int) -> Value:
    return x.builder.reshape(x, shape)


def unsqueeze(x: Value, axis: int) -> Value:
    return reshape(x, *x.shape[:axis], 1, *x.shape[axis:])


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector shaped to stretch over every other axis."""
    return reshape(vector, *replaced([1] * rank, axis, vector.spec.size))


def positions(x: Value, axis: int) -> Value:
    """Each element's position on an axis, in a shape that stretches to that of `x`."""
    return x.builder.iota(replaced([1] * x.rank, axis, x.shape[axis]), axis)


def channels_last(x: Value) -> Value:
    return move_axes(x, [1], x.rank - 1)


def channels_first(x: Value) -> Value:
    return move_axes(x, [x.rank - 1], 1)


def reverse(x: Value, *axes: int) -> Value:
    return x.builder.apply(isa.Reverse(tuple(sorted(axes))), x)


def cut(x: Value, axis: int, start: int, limit: int, step: int = 1) -> Value:
    starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
    return x.builder.slice(x, starts, replaced(x.shape, axis, limit), steps)


def pick(x: Value, axis: int, index: int) -> Value:
    return reshape(cut(x, axis, index, index + 1), *replaced(x.shape, axis))


def pad_axis(x: Value, axis: int, low: int, high: int, value: float = 0) -> Value:
    lows, highs = (replaced([0] * x.rank, axis, amount) for amount in (low, high))
    return x.builder.pad(x, lows, highs, value=value)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return parts[0].builder.concat([unsqueeze(part, axis) for part in parts], axis)


def repeat(x: Value, axis: int, times: int) -> Value:
    """Repeats each element in place."""
    spread = x.builder.broadcast(
        unsqueeze(x, axis + 1), replaced(x.shape, axis, x.shape[axis], times)
    )
    return reshape(spread, *replaced(x.shape, axis, x.shape[axis] * times))


def take_known(x: Value, indices: np.ndarray, axis: int) -> Value:
    """Like `take`, but a slice or a repeat where the indices allow it."""
    flat, size = indices.ravel(), x.shape[axis]
    steps = np.unique(np.diff(flat)) if flat.size > 1 else np.array([1])
    if flat.size and len(steps) == 1 and steps[0] > 0:
        found = cut(x, axis, flat[0], flat[-1] + 1, steps[0])
    elif flat.size > size and np.array_equal(flat, np.arange(size).repeat(flat.size // size)):
        found = repeat(x, axis, flat.size // size)
    else:
        return take(x, x.builder.constant(indices.astype(np.int32)), axis)
    return reshape(found, *replaced(x.shape, axis, *indices.shape))


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return x.builder.map("min", x.builder.map("max", x, low), high)


def total(x: Value, axes: Sequence[int]) -> Value:
    return x.builder.reduce("add", x, axes, keepdims=True)


def mean(x: Value, axes: Sequence[int]) -> Value:
    return total(x, axes) / math.prod(x.shape[axis] for axis in axes)


def p_th_power(x: Value, p: float) -> Value:
    b = x.builder
    return x * x if p == 2 else b.map("abs", x) if p == 1 else b.map("pow", b.map("abs", x), p)


def p_th_root(x: Value, p: float) -> Value:
    return x if p == 1 else x.builder.map("sqrt", x) if p == 2 else x.builder.map("pow", x, 1 / p)
