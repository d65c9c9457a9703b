"""Activations. Those that ONNX gives a short and accurate body are left to it."""

import math

from dialects.nn import Value
from frontends.onnx.definition import Family, Node
from frontends.onnx.ops.common import axis_in, clamp, one_of, positions, total
from frontends.onnx.ops.reductions import log_sum_exp_from_zero, position_of_extreme
from frontends.onnx.tensors import Tensor
from frontends.refusals import Unsupported
from frontends.tensor_ops import where

ops = Family("Activations")


@ops.define("Relu")
def relu(node: Node, x: Value) -> Value:
    return node.b.map("max", x, 0)


@ops.define("LeakyRelu")
def leaky_relu(node: Node, x: Value, *, alpha: float = 0.01) -> Value:
    return where(node.b.map("le", x, 0), x * alpha, x)


@ops.define("PRelu")
def parametric_relu(node: Node, x: Value, slope: Value) -> Value:
    return where(node.b.map("le", x, 0), x * slope, x)


@ops.define("ThresholdedRelu")
def thresholded_relu(node: Node, x: Value, *, alpha: float = 1.0) -> Value:
    return where(node.b.map("gt", x, alpha), x, 0)


@ops.define("Elu", in_float32=True)
def elu(node: Node, x: Value, *, alpha: float = 1.0) -> Value:
    # The clamp keeps the unused branch finite, which a gradient needs.
    return where(node.b.map("le", x, 0), node.b.map("expm1", node.b.map("min", x, 1)) * alpha, x)


@ops.define("Selu", in_float32=True)
def selu(node: Node, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return elu(node, x, alpha=alpha) * gamma


@ops.define("Celu", in_float32=True)
def celu(node: Node, x: Value, *, alpha: float = 1.0) -> Value:
    return elu(node, x / alpha) * alpha


@ops.define("HardSigmoid", in_float32=True)
def hard_sigmoid(node: Node, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clamp(x * alpha + beta, 0, 1)


@ops.define("Softplus", in_float32=True)
def softplus(node: Node, x: Value) -> Value:
    # With abs(x) for the difference, the gradient at 0 would be wrong.
    above, below = node.b.map("max", x, 0), node.b.map("min", 0, x)
    return above + node.b.map("log1p", node.b.map("exp", below - above))


@ops.define("Softsign", in_float32=True)
def softsign(node: Node, x: Value) -> Value:
    return x / (1 + node.b.map("abs", x))


@ops.define("Gelu", in_float32=True)
def gelu(node: Node, x: Value, *, approximate: str = "none") -> Value:
    if one_of("approximate", approximate, "none", "tanh") == "none":
        return x * 0.5 * node.b.map("erfc", x * -math.sqrt(0.5))
    return x * node.b.map("logistic", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _softmax_axes(node: Node, x: Value, axis: int | None) -> list[int]:
    """Before opset 13 these ops act on all the axes from `axis` on, taken together."""
    if node.opset < 13:
        return list(range(axis_in(x.rank, min(1, x.rank - 1) if axis is None else axis), x.rank))
    return [axis_in(x.rank, -1 if axis is None else axis)]


@ops.define("Softmax", "LogSoftmax", in_float32=True)
def softmax(node: Node, x: Value, *, axis: int | None = None) -> Value:
    b, axes = node.b, _softmax_axes(node, x, axis)
    shifted = x - b.reduce("max", x, axes, keepdims=True)
    if node.proto.op_type == "LogSoftmax":
        return shifted - log_sum_exp_from_zero(shifted, axes)
    powers = b.map("exp", shifted)
    return powers / total(powers, axes)


@ops.define("Hardmax")
def hardmax(node: Node, x: Value, *, axis: int | None = None) -> Value:
    b, axes = node.b, _softmax_axes(node, x, axis)
    first, after = axes[0], axes[-1] + 1
    rows = b.reshape(x, (*x.shape[:first], math.prod(x.shape[first:after]), *x.shape[after:]))
    best = position_of_extreme(rows, first, "max")
    return b.reshape(b.map("eq", positions(rows, first), best), x.shape)


@ops.define("Dropout", note="not in training mode, unless the ratio is 0")
def dropout(
    node: Node, x: Value, _: Value | None = None, training_mode: int = 0, **attributes: object
) -> tuple[Value, Value | None]:
    if training_mode:
        ratio = node.inputs[1]
        if not isinstance(ratio, Tensor) or node.b.known(ratio, "its input ratio") != 0:
            raise Unsupported(
                "in training mode it draws random numbers, for which PEs keep no state"
            )
    return x, node.b.broadcast(node.b.scalar(1, "bool"), x.shape) if node.wants(1) else None
