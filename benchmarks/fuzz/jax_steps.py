"""The steps of which random JAX functions are made."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.fuzz.cases import MODULUS, Shape, resized
from benchmarks.fuzz.tapes import Draw, Entry, Tape


class Graph(Tape):
    def result_shape(self, function: Callable[..., Any], operands: Sequence[np.ndarray]) -> Shape:
        return jax.eval_shape(function, *operands).shape

    def apply(self, name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        with jax.named_scope(name):
            return function(*operands)


def tamed(x: Any) -> Any:
    return lax.rem(x, np.float32(MODULUS))


@jax.custom_vjp
def tamed_both_ways(x: Any) -> Any:
    """In a loop, a gradient would grow with every turn."""
    return tamed(x)


tamed_both_ways.defvjp(lambda x: (tamed(x), None), lambda _, slope: (tamed(slope),))


def _unary(g: Tape, shape: Shape, axis: int) -> Entry:
    return g.dice.pick((jax.nn.relu, jnp.abs, jnp.negative, lambda x: tamed(x * x))), ()


def _binary(g: Tape, shape: Shape, axis: int) -> Entry:
    op = g.dice.pick((jnp.add, jnp.subtract, jnp.multiply, lambda x, y: jnp.where(x < y, y, x)))
    return lambda x, y: tamed(op(x, y)), [g.partner(shape)]


def _iota(g: Tape, shape: Shape, axis: int) -> Entry:
    return lambda x: tamed(x + lax.broadcasted_iota(np.float32, shape, axis)), ()


def _narrow_type(g: Tape, shape: Shape, axis: int) -> Entry:
    dtype = g.dice.pick((jnp.int8, jnp.int16, jnp.float16, jnp.bfloat16, jnp.bool_))
    view, _ = g.dice.pick((_transpose, _reshape, _slice, _flip))(g, shape, axis)
    return lambda x: view(lax.stop_gradient(x).astype(dtype)).astype(np.float32) + view(x), ()


def _dropout(g: Tape, shape: Shape, axis: int) -> Entry:
    def drop(x: Any, seed: Any) -> Any:
        return jnp.where(jax.random.bernoulli(jax.random.key(seed), 0.75, shape), x, 0)

    return drop, [g.indices((), 0, 1000)]


def _transpose(g: Tape, shape: Shape, axis: int) -> Entry:
    return functools.partial(jnp.transpose, axes=g.dice.shuffled(range(len(shape)))), ()


def _reshape(g: Tape, shape: Shape, axis: int) -> Entry:
    return functools.partial(jnp.reshape, shape=g.dice.regrouped(shape)), ()


def _flip(g: Tape, shape: Shape, axis: int) -> Entry:
    if g.dice.chance():
        return functools.partial(jnp.flip, axis=g.dice.axes(len(shape))), ()
    return functools.partial(jnp.roll, shift=g.dice.between(-3, 3), axis=axis), ()


def _slice(g: Tape, shape: Shape, axis: int) -> Entry:
    starts = [g.dice.between(0, n // 3) for n in shape]
    stops = [n - g.dice.between(0, n // 3) for n in shape]
    strides = resized((1,) * len(shape), axis, g.dice.between(1, 3))
    return lambda x: lax.slice(x, starts, stops, strides), ()


def _pad(g: Tape, shape: Shape, axis: int) -> Entry:
    config = [(*g.dice.several(2, -(n > 2), 2), int(g.dice.chance(0.25))) for n in shape]
    value = np.float32(g.dice.pick((0, 3)))
    return lambda x: lax.pad(x, value, config), ()


def _concat(g: Tape, shape: Shape, axis: int) -> Entry:
    other = g.floats(resized(shape, axis, g.dice.between(1, 4)))
    return lambda x, y: jnp.concatenate([x, y, -x], axis), [other]


def _repeat(g: Tape, shape: Shape, axis: int) -> Entry:
    return functools.partial(jnp.repeat, repeats=g.dice.between(2, 3), axis=axis), ()


def _reduce(g: Tape, shape: Shape, axis: int) -> Entry:
    axes = tuple(g.dice.axes(len(shape)))
    if len(axes) < len(shape) and g.dice.chance(0.4):
        return lambda x: tamed(x.sum(axes)), ()
    # The gradient of a maximum is shared among ties, in fractions.
    op = g.dice.pick((jnp.sum, lambda x, *a, **k: jnp.max(lax.stop_gradient(x), *a, **k)))
    return lambda x: tamed(x - op(x, axes, keepdims=True)), ()


def _running_sum(g: Tape, shape: Shape, axis: int) -> Entry:
    reverse = g.dice.chance()
    return lambda x: tamed(lax.cumsum(x, axis, reverse)), ()


def _sort(g: Tape, shape: Shape, axis: int, top_k: Callable[..., Any] = lax.top_k) -> Entry:
    count = g.dice.between(1, shape[-1])

    def at_the_top(x: Any) -> Any:
        return jnp.take_along_axis(x, jnp.argmax(x, axis, keepdims=True), axis)

    # XLA's top_k ranks -0 below 0, and the sign of a zero sum depends on the order of summation.
    ways = at_the_top, lambda x: jnp.sort(x, axis), lambda x: top_k(x + 9, count)[0] - 9
    return g.dice.pick(ways), ()


def _sort_nans(g: Tape, shape: Shape, axis: int) -> Entry:
    """XLA's top_k also ranks a NaN by its sign, which each processor chooses for itself."""
    return _sort(g, shape, axis, lambda x, k: lax.top_k(jnp.where(jnp.isnan(x), jnp.nan, x), k))


def _dense(g: Tape, shape: Shape, axis: int) -> Entry:
    width = g.dice.between(1, 50)
    operands = g.floats((shape[-1], width)), g.floats((width,))
    return lambda x, w, b: tamed(x @ w + b), operands


def _tied(g: Tape, shape: Shape, axis: int) -> Entry:
    w = g.floats((shape[-1], g.dice.size()))
    return lambda x, w: tamed(tamed(x @ w) @ w.T + x), [w]


def _einsum(g: Tape, shape: Shape, axis: int) -> Entry:
    sizes = dict(zip(string.ascii_lowercase, shape)) | {"z": g.dice.size()}
    left = "".join(sizes)[:-1]
    kept = "".join(g.dice.shuffled([c for c in sizes if c != left[axis]]))
    if len(shape) > 1 and g.dice.chance(0.3):
        equation = f"{left},{left.replace(left[axis - 1], 'z')}->{kept}"
        return lambda x: tamed(jnp.einsum(equation, x, jax.nn.relu(x))), ()
    right = "".join(g.dice.shuffled([*(left[a] for a in g.dice.axes(len(shape))), "z"]))
    w = g.floats([sizes[c] for c in right])
    return lambda x, w: tamed(jnp.einsum(f"{left},{right}->{kept}", x, w)), [w]


def _conv(g: Tape, shape: Shape, axis: int) -> Entry:
    dice, shape = g.dice, (1,) * (3 - len(shape)) + shape
    sides, channels = shape[1:-1], shape[-1]
    taps = [dice.between(1, min(n, 3)) for n in sides]
    groups = dice.pick([1, 1, *(n for n in range(1, 9) if channels % n == 0)])
    letters = "DHW"[: len(sides)]
    conv = functools.partial(
        lax.conv_general_dilated,
        window_strides=[dice.pick((1, 1, 2, 3)) for _ in sides],
        padding=[tuple(dice.several(2, 0, k - 1)) for k in taps],
        lhs_dilation=[dice.pick((1, 1, 1, 2)) for _ in sides],
        rhs_dilation=[dice.between(1, 1 + (2 * k <= n)) for k, n in zip(taps, sides)],
        dimension_numbers=(f"N{letters}C", f"{letters}IO", f"N{letters}C"),
        feature_group_count=groups,
    )
    w = g.floats((*taps, channels // groups, groups * dice.between(1, 8 // groups)))
    return lambda x, w: tamed(conv(x.reshape(shape), w)), [w]


def _pool(g: Tape, shape: Shape, axis: int) -> Entry:
    axes = g.dice.axes(len(shape))
    taps = [g.dice.between(1, min(n, 3)) if a in axes else 1 for a, n in enumerate(shape)]
    strides = [g.dice.between(1, 3) if a in axes else 1 for a in range(len(shape))]
    start, combine = g.dice.pick(((0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)))
    padding = g.dice.pick(("SAME", "VALID"))
    return lambda x: tamed(lax.reduce_window(x, start, combine, taps, strides, padding)), ()


def _gather(g: Tape, shape: Shape, axis: int) -> Entry:
    size = shape[axis]
    if g.dice.chance(0.3):
        places = g.indices(resized(shape, axis, g.dice.size()), 0, size - 1)
        return lambda x, i: jnp.take_along_axis(x, i, axis), [places]
    places = g.indices(g.dice.several(g.dice.between(1, 2), 1, 6), -size, size + 1)
    mode = g.dice.pick(("clip", "fill"))
    return lambda x, i: jnp.take(x, i, axis, mode=mode, fill_value=1), [places]


def _embedding(g: Tape, shape: Shape, axis: int) -> Entry:
    rows = g.dice.between(2, 60)
    operands = g.floats((rows, shape[-1])), g.indices(shape[:-1], 0, rows - 1)
    return lambda x, table, i: tamed(x + table[i]), operands


def _scatter(g: Tape, shape: Shape, axis: int) -> Entry:
    count = g.dice.between(1, 5)
    operands = g.indices((count,), -1, shape[axis]), g.floats(resized(shape, axis, count))
    return lambda x, i, y: tamed(x.at[(*[slice(None)] * axis, i)].add(y, mode="drop")), operands


def _dynamic_slice(g: Tape, shape: Shape, axis: int) -> Entry:
    size, start = g.dice.between(1, shape[axis]), g.indices((), 0, shape[axis])
    if g.dice.chance():
        return lambda x, i: lax.dynamic_slice_in_dim(x, i, size, axis), [start]
    update = g.floats(resized(shape, axis, size))
    return lambda x, y, i: lax.dynamic_update_slice_in_dim(x, y, i, axis), [update, start]


def _scan(g: Tape, shape: Shape, axis: int) -> Entry:
    def turn(x: Any, y: Any) -> tuple[Any, None]:
        return tamed(x * y + 1), None

    each = g.floats((g.dice.between(1, 3), *g.dice.stretchable(shape)))
    return lambda x, ys: lax.scan(turn, x, ys)[0], [each]


def _long_scan(g: Tape, shape: Shape, axis: int) -> Entry:
    """Layers in turn, forwards or backwards, perhaps around an inner loop and with rows stacked."""
    turns, inner = g.dice.between(5, 7), g.dice.pick((0, 0, 0, 2, 5))
    backwards, stacks, width = g.dice.chance(0.4), g.dice.chance(), shape[-1]
    multiplies = width <= 31 and g.dice.chance()
    each = g.floats((turns, *((width, width) if multiplies else g.dice.stretchable(shape))))

    def function(x: Any, ys: Any, z: Any) -> Any:
        def turn(carried: tuple[Any, Any], y: Any) -> tuple[tuple[Any, Any], Any]:
            new, old = (
                tamed_both_ways(carried[0] @ y if multiplies else carried[0] * y + 1),
                carried[0],
            )
            new = lax.fori_loop(
                0, inner, lambda i, v: tamed_both_ways(jnp.flip(v, axis) + i * z), new
            )
            return (tamed_both_ways(new + carried[1]), old), new

        (last, _), rows = lax.scan(turn, (tamed(x), 0 * x), ys, reverse=backwards)
        return rows if stacks else last

    return function, [each, g.partner(shape)]


def _along(g: Tape, shape: Shape, axis: int) -> Entry:
    """A recurrence along one of the operand's own axes."""
    backwards = g.dice.chance(0.4)

    def function(x: Any) -> Any:
        rows = jnp.moveaxis(x, axis, 0)
        found = lax.scan(
            lambda h, row: (tamed_both_ways(row - h),) * 2, rows[0], rows, reverse=backwards
        )
        return jnp.moveaxis(found[1], 0, axis)

    return function, ()


def _attention(g: Tape, shape: Shape, axis: int) -> Entry:
    """Scores that dwarf their operands, which a compile may compute in chunks."""
    keys = g.floats((*shape[:-2], g.dice.between(8, 24), shape[-1]))
    causal, centered = g.dice.chance(), g.dice.chance()

    def function(x: Any, keys: Any) -> Any:
        scores = tamed_both_ways(jnp.atleast_2d(x) @ keys.swapaxes(-1, -2))
        scores = jnp.tril(scores) if causal else scores
        if centered:
            scores -= lax.stop_gradient(scores).max(-1, keepdims=True)
        return tamed_both_ways(scores @ keys).reshape(shape)

    return function, [keys]


def _while(g: Tape, shape: Shape, axis: int) -> Entry:
    """A loop that data ends. JAX has no gradient for one."""
    most = g.dice.between(3, 8)

    def function(x: Any, turns: Any) -> Any:
        _, last = lax.while_loop(
            lambda c: (c[0] < most) & (c[1].ravel()[0] + c[0] != turns),
            lambda c: (c[0] + 1, tamed(jnp.roll(c[1], 1, axis) - c[1] + c[0])),
            (0, lax.stop_gradient(x)),
        )
        return tamed(x + last)

    return function, [g.indices((), 0, 6)]


def _extremes(g: Tape, shape: Shape, axis: int) -> Entry:
    """Ops that tell NaN and the infinities apart, and keep them."""
    ways = (
        lambda x, y: jnp.maximum(x, y),
        lambda x, y: jnp.minimum(x, y),
        lambda x, y: jnp.nan_to_num(x * y, nan=1, posinf=2, neginf=3),
        lambda x, y: jnp.where(y > 0, x, -np.inf),
        lambda x, y: jnp.sign(x) + jnp.clip(y, -1, 1),
        lambda x, y: jnp.isfinite(x - x) + (x != x) + 1.0 * (x <= y),
        lambda x, y: lax.cummax(x + y, axis),
        lambda x, y: jnp.argmin(x, axis, keepdims=True) % MODULUS + 0 * x,
        lambda x, y: jnp.clip(x.min(axis, keepdims=True) + y, -4, 4),
        lambda x, y: jnp.clip((x * y).sum(axis, keepdims=True), -4, 4),
        lambda x, y: jnp.clip(x @ jnp.broadcast_to(y, shape).reshape(-1, shape[-1])[:3].T, -4, 4),
    )
    return g.dice.pick(ways), [g.partner(shape)]


def _branch(g: Tape, shape: Shape, axis: int) -> Entry:
    ways = jnp.negative, jax.nn.relu, functools.partial(jnp.flip, axis=axis)
    return lambda x, i: lax.switch(i, ways, x), [g.indices((), -1, 3)]


STEPS: tuple[Draw, ...] = (
    *(_unary, _iota, _narrow_type, _dropout, _flip, _slice, _pad, _concat, _repeat, _running_sum),
    *(_sort, _tied, _gather, _embedding, _scatter, _dynamic_slice, _scan, _branch),
    *(_long_scan, _along, _attention, _while),
    *(_binary, _transpose, _reshape, _reduce, _dense, _einsum, _conv, _pool) * 2,
)
# Where each sample ends a loop for itself, it has a counter of its own, which bounds nothing.
SAMPLE_STEPS = tuple(x for x in STEPS if x is not _while)
# No standard says what a NaN is as an integer, or whether a convolution multiplies its padding.
NON_FINITE_STEPS = (
    *(_sort_nans if x is _sort else x for x in STEPS if x not in (_narrow_type, _conv)),
    *[_extremes] * 12,
)
