"""Reductions, and the normalizations that are built on them."""

import math
from collections.abc import Sequence
from typing import Any

from dialects.nn import Value, isa
from frontends.tensor_ops import lazy_iota, where
from frontends.torch.ops.call import Call, Handler, axes_of, axis_of, compare, wide_type
from frontends.torch.ops.elementwise import power

Dims = int | Sequence[int] | None


def _reduce(combine: isa.Combine, x: Value, dims: Dims) -> Value:
    """The reduced axes stay; the importer drops them if the op does."""
    if x.dtype == "bool":
        combine = "max" if combine in ("add", "max") else "min"
    return x.builder.reduce(combine, x, axes_of(x, dims), keepdims=True)


def _count(x: Value, dims: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dims))


def _mean(x: Value, dims: Dims) -> Value:
    return _reduce("add", x, dims) / _count(x, dims)


def _reduction(combine: isa.Combine) -> Handler:
    return lambda op, x, dim=None, keepdim=False, dtype=None: _reduce(combine, op.wide(x), dim)


def _truth(combine: isa.Combine) -> Handler:
    def handler(op: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        x = op.cast(x, "bool")
        return x if dim == [] else _reduce(combine, x, dim)

    return handler


def matches(x: Value, extreme: Value) -> Value:
    """Where `x` has its largest or smallest value. A NaN is both."""
    found = compare("eq", x, extreme)
    return compare("or", found, compare("ne", x, x)) if x.dtype in isa.FLOATS else found


def _extreme(combine: isa.Combine) -> Handler:
    def handler(op: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None or not x.rank:
            x, dim = op.builder.reshape(x, [x.spec.size]), 0
        axis, best = axis_of(x, dim), _reduce(combine, x, dim)
        positions = where(matches(x, best), lazy_iota(op.builder, x.shape, axis), x.shape[axis])
        return best, _reduce("min", positions, axis)

    return handler


def _position(combine: isa.Combine) -> Handler:
    return lambda *arguments, **options: _extreme(combine)(*arguments, **options)[1]


def _running(combine: isa.Combine) -> Handler:
    def handler(op: Call, x: Value, dim: int, dtype: Any = None) -> Value:
        scan = isa.Cumulative(axis_of(x, dim), combine)
        return op.builder.apply(scan, op.wide(x)) if x.rank else x

    return handler


def _running_extreme(combine: isa.Combine) -> Handler:
    def handler(op: Call, x: Value, dim: int) -> tuple[Value, Value]:
        x = x if x.rank else op.builder.reshape(x, [1])
        axis = axis_of(x, dim)
        best = op.builder.apply(isa.Cumulative(axis, combine), x)
        positions = where(matches(x, best), lazy_iota(op.builder, x.shape, axis), 0)
        return best, op.builder.apply(isa.Cumulative(axis, "max"), positions)

    return handler


def _variance_and_mean(
    op: Call, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    mean = _mean(x := op.wide(x), dim)
    centred, freedom = x - mean, _count(x, dim) - (1 if correction is None else correction)
    return _reduce("add", centred * centred, dim) / max(freedom, 0), mean


def _norm(
    op: Call, x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x = op.wide(x)
    if ord == 0:
        return _reduce("add", op.wide(compare("ne", x, 0)), dim)
    size = x if ord == 2 else op.builder.map("abs", x)
    if math.isinf(ord):
        return _reduce("max" if ord > 0 else "min", size, dim)
    return power(op, _reduce("add", power(op, size, ord), dim), 1 / ord)


def _softmax(op: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    x = op.wide(x)
    weights = op.builder.map("exp", x - _reduce("max", x, dim))
    return weights / _reduce("add", weights, dim)


def _safe_softmax(op: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row that is wholly masked gives zeros."""
    largest = _reduce("max", x := op.wide(x), dim)
    masked = compare("eq", largest, -math.inf)
    weights = op.builder.map("exp", x - where(masked, 0, largest))
    return weights / where(masked, 1, _reduce("add", weights, dim))


def _log_softmax(op: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    x = op.wide(x)
    x = x - _reduce("max", x, dim)
    return x - op.builder.map("log", _reduce("add", op.builder.map("exp", x), dim))


def _layer_norm(
    op: Call, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Value, Value, Value]:
    dims, x = range(x.rank - len(shape), x.rank), op.cast(x, wide_type(x.dtype))
    mean = _mean(x, dims)
    centred = x - mean
    scale = op.builder.map("rsqrt", _mean(centred * centred, dims) + eps)
    y = centred * scale
    y = y if weight is None else y * op.wide(weight)
    return y if bias is None else y + op.wide(bias), mean, scale


HANDLERS: dict[str, Handler] = {
    "sum": _reduction("add"),
    "prod": _reduction("mul"),
    **dict.fromkeys(("amax", "max.default"), _reduction("max")),
    **dict.fromkeys(("amin", "min.default"), _reduction("min")),
    "mean": lambda op, x, dim=None, keepdim=False, dtype=None: _mean(op.wide(x), dim),
    "any": _truth("max"),
    "all": _truth("min"),
    "max.dim": _extreme("max"),
    "min.dim": _extreme("min"),
    "argmax": _position("max"),
    "argmin": _position("min"),
    "cumsum": _running("add"),
    "cumprod": _running("mul"),
    "cummax": _running_extreme("max"),
    "cummin": _running_extreme("min"),
    "var_mean.correction": _variance_and_mean,
    "var.correction": lambda *arguments, **options: _variance_and_mean(*arguments, **options)[0],
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_safe_softmax": _safe_softmax,
    "_log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
}
