"""Random numbers. They follow PyTorch's distributions, from another generator."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from dialects.nn import Builder, Value, isa
from frontends.tensor_ops import lazy_iota, where
from frontends.torch.ops.call import Call, Handler, RandomBits, compare

# The digits of a fraction that each type holds exactly, so that none rounds up to 1.
_DIGITS = {"float32": 24, "float16": 11, "bfloat16": 8}


def counter_bits(key: Sequence[Value]) -> RandomBits:
    """Threefry of a key of two words, an element's position and the number of the draw."""
    draws = itertools.count()

    def bits(builder: Builder, shape: Sequence[int]) -> Value:
        steps = [
            lazy_iota(builder, shape, axis, "uint32") * (math.prod(shape[axis + 1 :]) % 2**32)
            for axis in range(len(shape))
        ]
        position = functools.reduce(Value.__add__, steps) if steps else 0
        return builder.map("random_bits", *key, position, next(draws))

    return bits


def _fraction(op: Call, digits: int = 24, offset: float = 0) -> Value:
    """Uniform from 0 up to, but not including, 1."""
    whole = op.builder.map("shift_right_logical", op.bits(op.builder, op.shape), 32 - digits)
    whole = op.cast(whole, "float32")
    return (whole + offset if offset else whole) * 2.0**-digits


def _open_fraction(op: Call) -> Value:
    return _fraction(op, 23, 0.5)


def _uniform(op: Call, x: Any, low: float = 0, high: float = 1, **_: Any) -> Value:
    return _fraction(op, _DIGITS[op.dtype]) * (high - low) + low


def _normal(op: Call, mean: Any = 0, std: Any = 1, *_: Any, **__: Any) -> Value:
    standard = op.builder.map("erf_inv", _open_fraction(op) * 2 - 1) * math.sqrt(2)
    return standard * op.wide(std) + op.wide(mean)


def _bernoulli(op: Call, x: Value, p: Any = None, **_: Any) -> Value:
    return compare("lt", _fraction(op), op.cast(x if p is None else p, "float32"))


def _dropout(op: Call, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, op.cast(True, "bool")
    kept = _bernoulli(op, x, 1 - p)
    return where(kept, op.wide(x) * (0 if p == 1 else 1 / (1 - p)), 0), kept


def _integers(op: Call, low: int, high: int) -> Value:
    op.cast(high - 1, "int32")
    rest = op.builder.map("rem", op.bits(op.builder, op.shape), high - low)
    return op.cast(rest, "int32") + op.cast(low, "int32")


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("rand", "rand_like"), lambda op, *_, **__: _fraction(op, _DIGITS[op.dtype])),
    **dict.fromkeys(("randn", "randn_like"), lambda op, *_, **__: _normal(op)),
    "uniform": _uniform,
    "normal": _normal,
    "normal_functional": lambda op, x, *moments, **_: _normal(op, *moments),
    "exponential": lambda op, x, lambd=1, **_: op.builder.map("log", _open_fraction(op)) / -lambd,
    "bernoulli": _bernoulli,
    "native_dropout": _dropout,
    "randint.default": lambda op, high, size, **_: _integers(op, 0, high),
    "randint.low": lambda op, low, high, size, **_: _integers(op, low, high),
    "randint_like.default": lambda op, x, high, **_: _integers(op, 0, high),
    "randint_like.low_dtype": lambda op, x, low, high, **_: _integers(op, low, high),
    "randperm": lambda op, n, **_: op.builder.apply(isa.Argsort(0), op.bits(op.builder, [n])),
}
