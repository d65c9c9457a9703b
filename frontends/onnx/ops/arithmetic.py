"""Elementwise arithmetic, comparison, logic and casts."""

import functools

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Node
from frontends.onnx.ops.common import one_of, reshape
from frontends.onnx.ops.reductions import log_sum_exp
from frontends.onnx.tensors import DType, Tensor, held_type, numpy_type
from frontends.refusals import Unsupported
from frontends.tensor_ops import where

ops = Family("Arithmetic")

_SAME_NAME = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1 Floor Log1p "
    "Mul Neg Not Or Round Sign Sin Sinh Sqrt Sub Tan Tanh Xor"
)
_FUNCTIONS = {op_type: op_type.lower() for op_type in _SAME_NAME.split()} | {
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
    "Sigmoid": "logistic",
    "Where": "select",
}


@ops.define(*_FUNCTIONS)
def function(node: Node, *operands: Value) -> Value:
    return node.b.map(_FUNCTIONS[node.proto.op_type], *operands)


@ops.define("Max", "Min")
def extreme(node: Node, *operands: Value) -> Value:
    return functools.reduce(functools.partial(node.b.map, node.proto.op_type.lower()), operands)


@ops.define("Sum", in_float32=True)
def sum_(node: Node, first: Value, *others: Value) -> Value:
    return sum(others, first)


@ops.define("Mean", in_float32=True)
def mean(node: Node, first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))


@ops.define("Log")
def log(node: Node, x: Value) -> Value:
    # A log-softmax written out op by op would round its small results to 0.
    reduce, summed = _before_float_cast(x).producer
    if isinstance(reduce, isa.Reduce) and reduce.combine == "add":
        inner, exponents = _before_float_cast(summed[0]).producer
        if inner == isa.Map("exp"):
            return log_sum_exp(exponents[0], reduce.axes)
    return node.b.map("log", x)


def _before_float_cast(x: Value) -> Value:
    operation, operands = x.producer
    return (
        operands[0] if isinstance(operation, isa.Convert) and operands[0].dtype in isa.FLOATS else x
    )


@ops.define("Reciprocal")
def reciprocal(node: Node, x: Value) -> Value:
    return 1 / x


@ops.define("Pow", in_float32=True)
def power(node: Node, x: Value, y: Value) -> Value:
    b = node.b
    # Exporters write a square as a power, which takes a PE 25 times as long.
    if y.rank <= x.rank and y.spec.size == 1 and y.constant is not None and y.constant.item() == 2:
        return x * x
    dtype = "float32" if y.dtype in isa.FLOATS else x.dtype
    return b.map("pow", b.convert(x, dtype), b.convert(y, dtype))


@ops.define("Mod")
def modulo(node: Node, x: Value, y: Value, *, fmod: int = 0) -> Value:
    b = node.b
    rest = b.map("rem", x, y)
    if fmod or x.dtype.startswith("uint"):
        return rest
    floored = where(b.map("xor", b.map("lt", rest, 0), b.map("lt", y, 0)), rest + y, rest)
    zero = where(b.map("lt", y, 0), b.scalar(-0.0, x.dtype), 0) if x.dtype in isa.FLOATS else 0
    return where(b.map("eq", rest, 0), zero, floored)


@ops.define("IsNaN")
def is_nan(node: Node, x: Value) -> Value:
    return node.b.map("ne", x, x)


@ops.define("IsInf")
def is_inf(node: Node, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return node.b.map("eq", node.b.map("abs", x), np.inf)
    return node.b.map(
        "eq", x, np.inf if detect_positive else -np.inf if detect_negative else np.nan
    )


def _needs_all_its_bits(node: Node, *dtypes: str) -> None:
    if node.declared(0) in dtypes:
        raise Unsupported(f"on {node.declared(0)} it needs all 64 bits, and PEs hold 32")


@ops.define("BitwiseNot", note="not uint64")
def bitwise_not(node: Node, x: Value) -> Value:
    _needs_all_its_bits(node, "uint64")
    return node.b.map("not", x)


@ops.define("BitShift", note="no left shift of 64-bit types")
def bit_shift(node: Node, x: Value, y: Value, *, direction: str) -> Value:
    if one_of("direction", direction, "LEFT", "RIGHT") == "LEFT":
        _needs_all_its_bits(node, "int64", "uint64")
        return node.b.map("shift_left", x, y)
    kind = "logical" if x.dtype.startswith("uint") else "arithmetic"
    return node.b.map(f"shift_right_{kind}", x, y)


@ops.define("BitCast", note="not 64-bit types")
def bit_cast(node: Node, x: Value, *, to: int) -> Tensor:
    _needs_all_its_bits(node, "int64", "uint64", "float64")
    b, dtype = node.b, numpy_type(to)
    x = b.convert(x, "uint8") if x.dtype == "bool" else x
    return b.tensor(b.apply(isa.Bitcast("uint8" if dtype.kind == "b" else b.held(dtype)), x), dtype)


def _cast(node: Node, x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    held_type(dtype)
    if x.is_constant and x.dtype.kind in "biuf":
        if x.constant is None:
            return Tensor(dtype, name=x.name, absent=x.shape)
        with np.errstate(all="ignore"):
            return Tensor.of(x.constant.astype(dtype), x.name)
    source = held_type(x.dtype)
    if (dtype.name, source) == ("int64", "uint32") or (dtype == np.uint64 and x.dtype.kind == "i"):
        raise Unsupported(f"{x.dtype} cast to {dtype} may need more than the 32 bits that PEs hold")
    with node.b.in_64_bits(dtype.name in ("int64", "uint64")):
        return node.b.tensor(node.b.value(x), dtype)


# The other attributes matter only to 8-bit floats, which PEs do not hold.
@ops.define(
    "Cast",
    note="floats saturate; not uint32 or uint64 to int64, nor signed to uint64",
)
def cast(node: Node, x: Tensor, *, to: int, **_: object) -> Tensor:
    return _cast(node, x, numpy_type(to))


@ops.define("CastLike")
def cast_like(node: Node, x: Tensor, like: Tensor, **_: object) -> Tensor:
    return _cast(node, x, like.dtype)


@ops.define("Clip")
def clip(
    node: Node, x: Value, low: Tensor | None = None, high: Tensor | None = None, **limits: float
) -> Value:
    # The bound comes first, so that a gradient passes at the bound itself (see jax/kinks.py).
    if node.opset < 11:
        most = float(np.finfo(np.float32).max)
        return node.b.map(
            "min", limits.get("max", most), node.b.map("max", limits.get("min", -most), x)
        )
    for name, bound in (("max", low), ("min", high)):
        if bound is not None and not _cannot_bind(bound, name, x.dtype):
            x = node.b.map(name, reshape(node.b.value(bound)), x)
    return x


def _cannot_bind(bound: Tensor, function: str, dtype: str) -> bool:
    """Exporters write an absent bound as the extreme of int64, which PEs cannot hold."""
    if bound.constant is None or dtype not in isa.INTEGERS:
        return False
    limits, number = np.iinfo(dtype), bound.constant.item()
    return number <= limits.min if function == "max" else number >= limits.max
