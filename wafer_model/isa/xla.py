"""The instruction set's operations on whole tensors, in differentiable JAX."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from wafer_model import isa
from wafer_model.isa.elementwise import threefry
from wafer_model.isa.halves import decode, encode
from wafer_model.isa.short_sums import patch_equation, short_sums

_EXACT = lax.Precision.HIGHEST
_WORTH_UNROLLING = 1 << 15


def _threefry(*words: Array) -> Sequence[Array]:
    # JAX's own is a loop on a CPU: quick to compile, but each round passes through memory.
    spread = jnp.broadcast_arrays(*words)
    return threefry(*spread) if spread[0].size >= _WORTH_UNROLLING else threefry2x32_p.bind(*spread)


def _power(x: Array, y: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.power(x, y)

    # jnp.power reads only six bits of an integer exponent.
    def take_bit(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, square, bits = state
        return jnp.where(bits & 1, power * square, power), square * square, bits >> 1

    x, y = jnp.broadcast_arrays(x, y)
    power, _, _ = lax.fori_loop(0, 8 * x.itemsize, take_bit, (jnp.ones_like(x), x, y))
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, power)


def _keeping_nans(extreme: Callable[..., Array]) -> Callable[..., Array]:
    """On a CPU, XLA hands large maxima and minima to a library that passes over a NaN."""

    def call(*operands: Array) -> Array:
        result = extreme(*operands)
        if result.dtype.name not in isa.FLOATS:
            return result
        return jnp.where(
            functools.reduce(jnp.logical_or, map(jnp.isnan, operands)), jnp.nan, result
        )

    return call


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "copy": lambda x: x,
    "pow": _power,
    "max": _keeping_nans(lax.max),
    "min": _keeping_nans(lax.min),
    "abs": jnp.abs,
    "round": jnp.rint,
    "not": lax.bitwise_not,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "select": jnp.where,
    "threefry0": lambda *words: _threefry(*words)[0],
    "threefry1": lambda *words: _threefry(*words)[1],
    "random_bits": lambda *words: lax.bitwise_xor(*_threefry(*words)),
}
_REDUCERS = {"add": jnp.sum, "mul": jnp.prod, "max": jnp.max, "min": jnp.min}
_COMBINERS = {"add": lax.add, "mul": lax.mul, "max": lax.max, "min": lax.min}
_SCANS = {"add": lax.cumsum, "mul": lax.cumprod, "max": lax.cummax, "min": lax.cummin}


def _map(op: isa.Map, *operands: Array) -> Array:
    function = _FUNCTIONS.get(op.function) or getattr(lax, op.function)
    return function(*operands)


def _convert(op: isa.Convert, x: Array) -> Array:
    dtype = isa.DTYPES[op.dtype]
    if x.dtype == bool and op.dtype in isa.FLOATS:
        # XLA would make a product with a converted mask a select, and so NaN * 0 would be 0.
        return jnp.where(x, jnp.ones((), dtype), jnp.zeros((), dtype))
    return x.astype(dtype)


def _pad(op: isa.Pad, x: Array) -> Array:
    value = op.value if x.dtype.name in isa.FLOATS else int(op.value)
    return lax.pad(x, jnp.array(value, x.dtype), list(zip(op.low, op.high, op.interior)))


def _sum_type(x: Array) -> Any:
    return jnp.float32 if x.dtype.name in isa.FLOATS else x.dtype


def _contract(op: isa.Contract, x: Array, y: Array) -> Array:
    # XLA copies operands to move even a dimension of size 1, so those are left out.
    sizes = dict(zip(op.terms[0] + op.terms[1], x.shape + y.shape))
    terms, joined = ["".join(c for c in term if sizes[c] != 1) for term in op.terms], dict(sizes)
    # It also copies a matrix whose rows span several dimensions, so those become one.
    for inner, outer in [x for term in terms for x in itertools.pairwise(term[::-1])]:
        pair = outer + inner
        if any(pair in t for t in terms) and all(pair in t or not {*pair} & {*t} for t in terms):
            terms = [term.replace(pair, outer) for term in terms]
            joined[outer] *= joined[inner]
    left, right, out = terms
    product = jnp.einsum(
        f"{left},{right}->{out}",
        x.reshape([joined[c] for c in left]),
        y.reshape([joined[c] for c in right]),
        precision=_EXACT,
        preferred_element_type=_sum_type(x),
    )
    return product.astype(x.dtype).reshape([sizes[c] for c in op.terms[2]])


def _conv(op: isa.Conv, x: Array, w: Array) -> Array:
    *taps, groups, channels, features = w.shape
    if math.prod(taps) == 1:
        # XLA's products are faster than its convolutions.
        x = lax.slice(x, [0] * x.ndim, x.shape, (1, *op.strides, 1, 1))
        rows, matrices = x.reshape(-1, groups, channels), w.reshape(groups, channels, features)
        product = _contract(isa.Contract("mgc,gck->mgk"), rows, matrices)
        return product.reshape(*x.shape[:-1], features)
    last = x.ndim - 2
    image = (0, last, *range(1, last))
    result = lax.conv_general_dilated(
        x.reshape(*x.shape[:-2], groups * channels).astype(_sum_type(x)),
        jnp.swapaxes(w, -3, -2).reshape(*taps, channels, groups * features).astype(_sum_type(x)),
        op.strides,
        "VALID",
        rhs_dilation=op.dilations,
        dimension_numbers=lax.ConvDimensionNumbers(
            image, (last, last - 1, *range(last - 1)), image
        ),
        feature_group_count=groups,
        precision=_EXACT,
    )
    return result.reshape(*result.shape[:-1], groups, features).astype(x.dtype)


def _fold(function: Callable[[Any, Any], Any], start: Array, arrays: Sequence[Array]) -> Array:
    return lax.scan(lambda carry, slices: (function(carry, slices), None), start, tuple(arrays))[0]


def _short_contract(op: isa.Contract, x: Array, y: Array) -> Array:
    assert op.half is not None
    return short_sums(op.equation, x, y, op.half, op.run, jnp, _fold)


def _short_conv(op: isa.Conv, x: Array, w: Array) -> Array:
    assert op.half is not None
    settings = ((1, *each, 1, 1) for each in (w.shape[:-3], op.strides, op.dilations))
    patches, taps = _patches(isa.Patches(*settings), x), w.reshape(-1, *w.shape[-3:])
    return short_sums(patch_equation(x.ndim), patches, taps, op.half, op.run, jnp, _fold)


def _merge_rank(op: isa.MergeRank, others: Array, own: Array) -> Array:
    flat = others.reshape(*others.shape[:-2], -1)
    return jnp.argsort(jnp.argsort(flat, stable=True)).astype(jnp.int32).reshape(own.shape)


def _pool(op: isa.Pool, x: Array) -> Array:
    wide = x.astype(_sum_type(x))
    start = wide.dtype.type(isa.identity(op.combine, wide.dtype.name))
    pooled = lax.reduce_window(
        wide, start, _COMBINERS[op.combine], op.window, op.strides, "VALID", None, op.dilations
    )
    return pooled.astype(x.dtype)


def _patches(op: isa.Patches, x: Array) -> Array:
    counts = op.infer(isa.TensorSpec(x.shape, x.dtype.name)).shape[:-1]
    taps = []
    for tap in itertools.product(*map(range, op.window)):
        starts = [position * gap for position, gap in zip(tap, op.dilations)]
        limits = [start + (n - 1) * step + 1 for start, n, step in zip(starts, counts, op.strides)]
        taps.append(lax.slice(x, starts, limits, op.strides))
    return jnp.stack(taps, -1)


def _cumulative(op: isa.Cumulative, x: Array) -> Array:
    wide = x.astype(jnp.int32 if x.dtype == bool else _sum_type(x))
    return _SCANS[op.combine](wide, op.axis).astype(x.dtype)


def _batched(function: Callable[..., Array], batch: int) -> Callable[..., Array]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(batch), function)


def _gather(op: isa.Gather, table: Array, indices: Array) -> Array:
    def rows(table: Array, indices: Array) -> Array:
        zero = table.dtype.type(0).item()
        return table.at[indices].get(mode="fill", fill_value=zero, wrap_negative_indices=False)

    return _batched(rows, op.batch)(table, indices)


def _scatter(op: isa.Scatter, table: Array, indices: Array, updates: Array) -> Array:
    def write(table: Array, indices: Array, updates: Array) -> Array:
        count = math.prod(indices.shape)
        indices, updates = indices.reshape(count), updates.reshape(count, *table.shape[1:])
        if op.combine == "set":
            # XLA leaves the order of writes open, so pick each row's last update first.
            order = jnp.arange(count)
            last = jnp.full(len(table), -1).at[indices].max(order, mode="drop")
            indices = jnp.where(last[indices] == order, indices, -1)
        method = getattr(table.at[indices], op.combine.replace("mul", "multiply"))
        return method(updates, mode="drop", wrap_negative_indices=False)

    indices = jnp.where(indices < 0, table.shape[op.batch], indices)
    return _batched(write, op.batch)(table, indices, updates)


LOWERINGS: dict[type, Callable[..., Array]] = {
    isa.Map: _map,
    isa.Convert: _convert,
    isa.Bitcast: lambda op, x: lax.bitcast_convert_type(x, isa.DTYPES[op.dtype]),
    isa.Reshape: lambda op, x: x.reshape(op.shape),
    isa.Transpose: lambda op, x: x.transpose(op.perm),
    isa.Slice: lambda op, x: lax.slice(x, op.starts, op.limits, op.strides),
    isa.Pad: _pad,
    isa.Reverse: lambda op, x: lax.rev(x, op.axes),
    isa.Broadcast: lambda op, x: jnp.broadcast_to(x, op.shape),
    isa.Contract: lambda op, *operands: (_short_contract if op.run else _contract)(
        op, *op.decoded(operands, jnp)
    ),
    isa.Conv: lambda op, *operands: (_short_conv if op.run else _conv)(
        op, *op.decoded(operands, jnp)
    ),
    isa.Narrow: lambda op, x: encode(x, op.half, jnp),
    isa.Widen: lambda op, x: decode(x, op.half, jnp),
    isa.Reduce: lambda op, x: _REDUCERS[op.combine](x, op.axes, keepdims=True).astype(x.dtype),
    isa.Pool: _pool,
    isa.Patches: _patches,
    isa.Cumulative: _cumulative,
    isa.Argsort: lambda op, x: jnp.argsort(x, op.axis, stable=True).astype(jnp.int32),
    isa.MergeRank: _merge_rank,
    isa.Iota: lambda op: lax.broadcasted_iota(isa.DTYPES[op.dtype], op.shape, op.axis),
    isa.Concat: lambda op, *operands: lax.concatenate(operands, op.axis),
    isa.Gather: _gather,
    isa.Scatter: _scatter,
}


def lower(operation: isa.Operation, *operands: Any) -> Array:
    lowering, arrays = LOWERINGS[type(operation)], list(map(jnp.asarray, operands))
    result = lowering(operation, *arrays)
    extreme = isinstance(operation, isa.Reduce | isa.Pool) and operation.combine in ("max", "min")
    if extreme and result.dtype.name in isa.FLOATS:  # See _keeping_nans.
        nans = lowering(dataclasses.replace(operation, combine="max"), jnp.isnan(arrays[0]))
        return jnp.where(nans, jnp.nan, result)
    return result
