"""Normalisation layers."""

from collections.abc import Sequence

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Node
from frontends.onnx.errors import require
from frontends.onnx.ops.common import (
    along,
    axes_in,
    axis_in,
    mean,
    p_th_power,
    p_th_root,
    pad_axis,
    reshape,
    total,
)
from frontends.onnx.tensors import numpy_type
from frontends.tensor_ops import replaced, where

ops = Family("Normalisation")


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    average = mean(x, axes)
    centred = x - average
    return average, centred, mean(centred * centred, axes)


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    _, centred, variance = _moments(x, axes)
    return centred * x.builder.map("rsqrt", variance + epsilon)


def _per_channel(parameter: Value, x: Value) -> Value:
    fits = parameter.rank and parameter.shape == x.shape[1 : 1 + parameter.rank]
    require(fits, f"a parameter {list(parameter.shape)} does not fit an input {list(x.shape)}")
    return reshape(parameter, *parameter.shape, *[1] * (x.rank - 1 - parameter.rank))


@ops.define("BatchNormalization", in_float32=True, note="training mode from opset 14")
def batch_normalization(
    node: Node,
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Value | tuple[Value, ...]:
    b = node.b
    scale, bias, average, variance = (_per_channel(parameter, x) for parameter in parameters)
    if not training_mode:
        factor = scale * b.map("rsqrt", variance + epsilon)
        return x * factor + (bias - average * factor)
    new_average, centred, new_variance = _moments(x, [0, *range(2, x.rank)])
    running = (
        reshape(old * momentum + new * (1 - momentum), x.shape[1])
        for old, new in ((average, new_average), (variance, new_variance))
    )
    return centred * (scale * b.map("rsqrt", new_variance + epsilon)) + bias, *running


@ops.define("InstanceNormalization", in_float32=True)
def instance_normalization(
    node: Node, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    y = _standardized(x, range(2, x.rank), epsilon)
    return y * _per_channel(scale, x) + _per_channel(bias, x)


@ops.define("GroupNormalization", in_float32=True)
def group_normalization(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    grouped = reshape(x, *replaced(x.shape, 1, num_groups, x.shape[1] // num_groups))
    y = _standardized(grouped, range(2, grouped.rank), epsilon)
    if node.opset < 21:
        return reshape(y * along(scale, 1, y.rank) + along(bias, 1, y.rank), *x.shape)
    return reshape(y, *x.shape) * _per_channel(scale, x) + _per_channel(bias, x)


@ops.define("LayerNormalization", in_float32=True)
def layer_normalization(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    b = node.b
    average, centred, variance = _moments(x, range(axis_in(x.rank, axis), x.rank))
    inverse = b.map("rsqrt", variance + epsilon)
    y = centred * inverse * scale
    stashed = b.held(numpy_type(stash_type))
    return y + bias if bias else y, b.convert(average, stashed), b.convert(inverse, stashed)


@ops.define("RMSNormalization", in_float32=True)
def rms_normalization(
    node: Node,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    squares = mean(x * x, range(axis_in(x.rank, axis), x.rank))
    return x * node.b.map("rsqrt", squares + epsilon) * scale


@ops.define("MeanVarianceNormalization", in_float32=True)
def mean_variance_normalization(
    node: Node, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    _, centred, variance = _moments(x, axes_in(x.rank, axes or range(x.rank)))
    return centred / (node.b.map("sqrt", variance) + epsilon)


@ops.define("LpNormalization", in_float32=True)
def lp_normalization(node: Node, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = p_th_root(total(p_th_power(x, p), [axis_in(x.rank, axis)]), p)
    return x / where(node.b.map("eq", norm, 0), 1, norm)


@ops.define("LRN", in_float32=True)
def local_response_normalization(
    node: Node, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    ones = (1,) * x.rank
    squares = pad_axis(x * x, 1, (size - 1) // 2, size // 2)
    sums = node.b.apply(isa.Pool(tuple(replaced(ones, 1, size)), ones, ones, "add"), squares)
    return x * node.b.map("pow", sums * (alpha / size) + bias, -beta)
