"""Constants and elementwise ops."""

import dataclasses
import functools

import numpy as np

from dialects.nn import Value, isa
from dialects.nn.builder import MOST_FOLDED_ELEMENTS
from frontends.refusals import Unsupported
from frontends.stablehlo.reader import Op
from frontends.stablehlo.tensors import Context, Handler, Tensor, held_type
from frontends.tensor_ops import lazy_iota

_RENAMED = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "remainder": "rem", "power": "pow",
    "maximum": "max", "minimum": "min", "negate": "neg", "exponential": "exp",
    "exponential_minus_one": "expm1", "log_plus_one": "log1p", "sine": "sin", "cosine": "cos",
    "round_nearest_even": "round",
}  # fmt: skip
_SAME_NAME = (
    "add", "atan2", "abs", "sign", "floor", "ceil", "sqrt", "rsqrt", "cbrt", "log", "logistic",
    "erf", "erfc", "erf_inv", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh",
    "acosh", "atanh", "is_finite", "not", "and", "or", "xor", "shift_left",
    "shift_right_logical", "shift_right_arithmetic",
)  # fmt: skip
FUNCTION_OF = _RENAMED | {name: name for name in _SAME_NAME}
_ON_BOOL = {"add": "or", "mul": "and"}


def _shape(*operands: Tensor) -> isa.Shape:
    # Not the op's own type: a reducer's scalar body also runs on whole tensors.
    return max((x.shape for x in operands), key=len)


def _constant(context: Context, op: Op) -> Tensor:
    builder, array, dtype = context.builder, op["value"], held_type(op)
    # A weight takes its full size even if its values happen to be equal.
    repeats = array.size <= MOST_FOLDED_ELEMENTS and dtype not in isa.FLOATS
    if array.size == 1 or (array.size and repeats and not any(array.strides)):
        array = np.asarray(array.flat[0])
    if array.dtype.name == "int64":
        # Frameworks write "no limit" as the largest integer.
        limits = np.iinfo(np.int32)
        unlimited = np.abs(array.astype(np.float64)) > 2.0**62
        if np.any(((array < limits.min) | (array > limits.max)) & ~unlimited):
            raise Unsupported("a constant needs more than 32 bits", "Keep integers below 2**31")
        array = np.clip(array, limits.min, limits.max)
    with np.errstate(over="ignore"):
        held = np.asarray(array.astype(isa.DTYPES[dtype], order="C"))
    if held.ndim == 0 and dtype in isa.FLOATS:
        return Tensor(builder, held, op.shape)
    tensor = Tensor.of(builder.constant(held), op.shape)
    if array.dtype.name == "uint64" and np.any(upper := array >> np.uint64(32)):
        high = Tensor.of(builder.constant(upper.astype(np.uint32)), op.shape)
        return dataclasses.replace(tensor, high=high)
    return tensor


def _iota(context: Context, op: Op) -> Tensor:
    positions = lazy_iota(context.builder, op.shape, op["iota_dimension"], held_type(op))
    return Tensor.of(positions, op.shape)


def _map(function: str, context: Context, op: Op, *operands: Tensor) -> Tensor:
    if operands[0].dtype == "bool":
        function = _ON_BOOL.get(function, function)
        # This is how a loop's counter overrules the rest of its condition.
        for x in operands if function in ("and", "or") else ():
            if x.number is (function == "or"):
                return x.resized(_shape(*operands))
    values = [x.compact for x in operands]
    if function == "xor" and (block := _threefry_block(*values)):
        function, values = "random_bits", block
    return Tensor.of(context.builder.map(function, *values), _shape(*operands))


def _threefry_block(x: Value, y: Value) -> list[Value] | None:
    """The operands of the Threefry block whose two words these are."""
    (first, words), (second, others) = x.producer, y.producer
    paired = (first, second) == (isa.Map("threefry0"), isa.Map("threefry1"))
    return words if paired and [w.ssa for w in words] == [w.ssa for w in others] else None


def _compare(context: Context, op: Op, x: Tensor, y: Tensor) -> Tensor:
    values = [x.compact, y.compact]
    if op.attributes.get("compare_type") == "TOTALORDER" and x.dtype in isa.FLOATS:
        values = list(map(_ordered_bits, values))
    result = context.builder.map(op["comparison_direction"].lower(), *values)
    return Tensor.of(result, _shape(x, y))


def _ordered_bits(x: Value) -> Value:
    """Integers that order as IEEE 754's total order does."""
    builder = x.builder
    bits = builder.apply(isa.Bitcast("int32"), builder.convert(x, "float32"))
    flipped = builder.map("xor", bits, 0x7FFFFFFF)
    return builder.map("select", builder.map("lt", bits, 0), flipped, bits)


def select(context: Context, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    shape = _shape(condition, x, y)
    return Tensor.of(context.builder.map("select", condition.compact, x.compact, y.compact), shape)


def _clamp(context: Context, op: Op, low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    raised = context.builder.map("max", x.compact, low.compact)
    return Tensor.of(context.builder.map("min", raised, high.compact), _shape(low, x, high))


def _convert(context: Context, op: Op, x: Tensor) -> Tensor:
    dtype = held_type(op)
    if isinstance(x.held, np.ndarray) and dtype in isa.FLOATS:
        return Tensor(context.builder, x.held.astype(isa.DTYPES[dtype]), x.shape)
    return Tensor.of(context.builder.convert(x.compact, dtype), x.shape)


def _bitcast(context: Context, op: Op, x: Tensor) -> Tensor:
    return Tensor.of(context.builder.apply(isa.Bitcast(held_type(op)), x.compact), x.shape)


def _square(context: Context, op: Op, x: Tensor) -> Tensor:
    value = x.compact
    return Tensor.of(value * value, x.shape)


def _round_away(context: Context, op: Op, x: Tensor) -> Tensor:
    builder, value = context.builder, x.compact
    size = builder.map("abs", value)
    whole = builder.map("floor", size)
    rounded = builder.map("select", builder.map("ge", size - whole, 0.5), whole + 1, whole)
    return Tensor.of(rounded * builder.map("sign", value), x.shape)


def _reduce_precision(context: Context, op: Op, x: Tensor) -> Tensor:
    formats = {(8, 23): "float32", (8, 7): "bfloat16", (5, 10): "float16"}
    bits = op["exponent_bits"], op["mantissa_bits"]
    if bits not in formats:
        cause = f"PEs have no float with {bits[0]} exponent and {bits[1]} mantissa bits"
        raise Unsupported(cause, "Round to float16 or bfloat16")
    rounded = context.builder.convert(x.compact, formats[bits])
    return Tensor.of(context.builder.convert(rounded, x.dtype), x.shape)


HANDLERS: dict[str, Handler] = {
    **{name: functools.partial(_map, function) for name, function in FUNCTION_OF.items()},
    "constant": _constant,
    "iota": _iota,
    "compare": _compare,
    "select": lambda context, op, *operands: select(context, *operands),
    "clamp": _clamp,
    "convert": _convert,
    "bitcast_convert": _bitcast,
    "square": _square,
    "round_nearest_afz": _round_away,
    "reduce_precision": _reduce_precision,
}
