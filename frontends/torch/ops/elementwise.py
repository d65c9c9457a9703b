"""Ops on each element alone, with PyTorch's promotion of types."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from dialects.nn import Value, isa
from frontends.refusals import Unsupported
from frontends.tensor_ops import where
from frontends.torch.ops.call import Call, Handler, compare
from frontends.torch.tensors import dtype_of, held_type

_SAME_NAME = (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "erfc",
    "exp", "expm1", "log", "log1p", "neg", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_RENAMED = {
    "sigmoid": "logistic", "erfinv": "erf_inv", "maximum": "max", "minimum": "min", "fmod": "rem",
    "clamp_min": "max", "clamp_max": "min", "sym_max": "max", "sym_min": "min", "truediv": "div",
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "not",
    "bitwise_left_shift": "shift_left", "__lshift__": "shift_left",
}  # fmt: skip
_MOST_MULTIPLIED_POWER = 4


def _mapped(function: str) -> Handler:
    return lambda op, *operands: op.builder.map(function, *map(op.wide, operands))


def _computed(formula: Callable[..., Value]) -> Handler:
    return lambda op, *operands: formula(*map(op.wide, operands))


def _comparison(function: str) -> Handler:
    def handler(op: Call, x: Any, y: Any) -> Value:
        examples = [op.operand(0), op.operand(1)]
        sides: list[Any] = [
            torch.empty((0,) * side.dim(), dtype=side.dtype) if torch.is_tensor(side)
            else torch.zeros((), dtype=dtype_of(side)).item()
            for side in examples
        ]  # fmt: skip
        dtype = held_type(torch.result_type(*sides))
        return compare(function, op.cast(x, dtype), op.cast(y, dtype))

    return handler


def _logical(function: str) -> Handler:
    return lambda op, *operands: op.builder.map(function, *(op.cast(x, "bool") for x in operands))


def _rounding(function: str) -> Handler:
    return lambda op, x: op.builder.map(function, x) if x.dtype in isa.FLOATS else x


def scaled(op: Call, x: Any, factor: Any) -> Value:
    return op.wide(x) if factor == 1 else _multiply(op, x, factor)


def _add(op: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    return op.builder.map("or" if op.dtype == "bool" else "add", op.wide(x), scaled(op, y, alpha))


def _multiply(op: Call, x: Any, y: Any) -> Value:
    return op.builder.map("and" if op.dtype == "bool" else "mul", op.wide(x), op.wide(y))


def _truncate(x: Value) -> Value:
    if x.dtype not in isa.FLOATS:
        return x
    return where(compare("lt", x, 0), x.builder.map("ceil", x), x.builder.map("floor", x))


def _needs_floor_fixup(rest: Value, divisor: Value) -> Value:
    """Where a truncated division's remainder has the wrong sign for a floored one."""
    opposed = compare("ne", compare("lt", rest, 0), compare("lt", divisor, 0))
    return compare("and", compare("ne", rest, 0), opposed)


def _remainder(x: Value, y: Value) -> Value:
    rest = x.builder.map("rem", x, y)
    return where(_needs_floor_fixup(rest, y), rest + y, rest)


def _divide(op: Call, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    x, y = op.wide(x), op.wide(y)
    if rounding_mode != "floor":
        return _truncate(x / y) if rounding_mode else x / y
    rest = op.builder.map("rem", x, y)
    whole = (x - rest) / y - op.wide(_needs_floor_fixup(rest, y))
    if x.dtype not in isa.FLOATS:
        return whole
    # floor(x / y) would be one too high where the quotient rounds up to a whole number.
    return where(compare("eq", y, 0), x / y, op.builder.map("round", whole))


def power(op: Call, x: Any, exponent: Any) -> Value:
    x = op.wide(x)
    if exponent in range(1, _MOST_MULTIPLIED_POWER + 1):
        return functools.reduce(Value.__mul__, [x] * int(exponent))
    if exponent in (0.5, -0.5):
        return op.builder.map("sqrt" if exponent > 0 else "rsqrt", x)
    return op.builder.map("pow", x, op.wide(exponent))


def _clamp(op: Call, x: Value, min: Any = None, max: Any = None) -> Value:
    x = op.wide(x)
    for function, bound in (("max", min), ("min", max)):
        x = x if bound is None else op.builder.map(function, x, op.wide(bound))
    return x


def _sign(op: Call, x: Value) -> Value:
    if x.dtype == "bool":
        return x
    return op.wide(compare("gt", x, 0)) - op.wide(compare("lt", x, 0))


def _gelu(op: Call, x: Value, approximate: str = "none") -> Value:
    x = op.wide(x)
    if approximate == "tanh":
        inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
        return x * 0.5 * (op.builder.map("tanh", inner) + 1)
    return x * 0.5 * (op.builder.map("erf", x * math.sqrt(0.5)) + 1)


def _shift_right(op: Call, x: Any, y: Any) -> Value:
    kind = "logical" if op.dtype.startswith("u") else "arithmetic"
    return op.builder.map(f"shift_right_{kind}", op.wide(x), op.wide(y))


def _nan(x: Value) -> Value:
    return compare("ne", x, x)


def _is_negative(x: Value) -> Value:
    if x.dtype in isa.FLOATS:
        x = x.builder.apply(isa.Bitcast("int32"), x.builder.convert(x, "float32"))
    return compare("lt", x, 0)


def _where(op: Call, condition: Value, x: Any, y: Any) -> Value:
    return where(op.cast(condition, "bool"), op.cast(x), op.cast(y))


def _reinterpret(op: Call, x: Value, dtype: torch.dtype) -> Value:
    if not dtype.itemsize == op.operand(0).dtype.itemsize <= 4:
        raise Unsupported(
            "a view as a type of another width or of 64 bits", "Convert it with .to()"
        )
    return op.builder.apply(isa.Bitcast(op.dtype), x)


HANDLERS: dict[str, Handler] = {
    **{space + name: _mapped(name) for name in _SAME_NAME for space in ("", "prims.")},
    **{name: _mapped(function) for name, function in _RENAMED.items()},
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **{name: _rounding(name) for name in ("floor", "ceil")},
    "round.default": _rounding("round"),
    "round.decimals": lambda op, x, decimals: (
        op.builder.map("round", op.wide(x) * 10.0**decimals) / 10.0**decimals
    ),
    "trunc": lambda op, x: _truncate(x),
    "add": _add,
    "sub": lambda op, x, y, alpha=1: op.wide(x) - scaled(op, y, alpha),
    "mul": _multiply,
    "div": _divide,
    **dict.fromkeys(("floor_divide", "floordiv"), lambda op, x, y: _divide(op, x, y, "floor")),
    **dict.fromkeys(("remainder", "mod"), _computed(_remainder)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift_right),
    "pow": power,
    "reciprocal": _computed(lambda x: 1 / x),
    "log2": _computed(lambda x: x.builder.map("log", x) / math.log(2)),
    "log10": _computed(lambda x: x.builder.map("log", x) / math.log(10)),
    "exp2": _computed(lambda x: x.builder.map("pow", 2, x)),
    "hypot": _computed(lambda x, y: x.builder.map("sqrt", x * x + y * y)),
    "fmax": _computed(lambda x, y: where(compare("or", compare("gt", x, y), _nan(y)), x, y)),
    "fmin": _computed(lambda x, y: where(compare("or", compare("lt", x, y), _nan(y)), x, y)),
    "relu": lambda op, x: op.builder.map("max", x, 0),
    "gelu": _gelu,
    "clamp": _clamp,
    "sign": _sign,
    **dict.fromkeys(("signbit", "prims.signbit"), lambda op, x: _is_negative(x)),
    "isnan": lambda op, x: _nan(x),
    "isinf": lambda op, x: compare("eq", op.builder.map("abs", op.cast(x, "float32")), math.inf),
    **dict.fromkeys(("where", "prims.where"), _where),
    "view.dtype": _reinterpret,
}
