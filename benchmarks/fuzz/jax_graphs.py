"""Random JAX functions, and training steps through their gradients. Plain JAX is the oracle."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.fuzz.cases import MODULUS, Arrays, Case, Dice, Shape, is_workable, resized
from benchmarks.random_graphs import random_case
from frontends.jax.functions import lower_jax
from frontends.stablehlo import Signature, import_stablehlo

# A function of `x` and more operands, and the names of those.
Step = tuple[Callable[..., Any], Sequence[str]]


class Graph:
    """`tape` lists each value's name, function and operands."""

    def __init__(self, dice: Dice) -> None:
        self.dice = dice
        self.feeds: Arrays = {}
        self.weights: Arrays = {}
        self.shapes = {self.given(x := dice.floats(dice.shape()), fed=1): x.shape}
        self.tape: list[tuple[str, Callable[..., Any], Sequence[str]]] = []
        for _ in range(dice.between(2, 7)):
            self._grow(dice.recent(list(self.shapes)), dice.pick(STEPS))

    def given(self, array: np.ndarray, fed: float) -> str:
        table, letter = (self.feeds, "x") if self.dice.chance(fed) else (self.weights, "w")
        table[name := f"{letter}{len(table)}"] = array
        return name

    def floats(self, shape: Sequence[int]) -> str:
        return self.given(self.dice.floats(shape), fed=0.2)

    def indices(self, shape: Sequence[int], low: int, high: int) -> str:
        return self.given(self.dice.indices(shape, low, high, np.int32), fed=1)

    def partner(self, shape: Shape) -> str:
        alike = [name for name, other in self.shapes.items() if other == shape]
        if len(alike) > 1 and self.dice.chance(0.7):
            return self.dice.pick(alike)
        return self.floats(self.dice.stretchable(shape))

    def _grow(self, x: str, draw: Callable[["Graph", Shape, int], Step]) -> None:
        function, others = draw(self, self.shapes[x], self.dice.between(0, len(self.shapes[x]) - 1))
        known = {name: jax.ShapeDtypeStruct(s, np.float32) for name, s in self.shapes.items()}
        operands = map((known | self.feeds | self.weights).get, (x, *others))
        if is_workable(shape := jax.eval_shape(function, *operands).shape):
            self.shapes[name := f"{draw.__name__[1:]}{len(self.tape)}"] = shape
            self.tape.append((name, function, (x, *others)))

    def evaluate(self, given: dict[str, Any]) -> dict[str, Any]:
        values = dict(given)
        for name, function, operands in self.tape:
            with jax.named_scope(name):
                values[name] = function(*map(values.get, operands))
        return values


def _tamed(x: Any) -> Any:
    return lax.rem(x, np.float32(MODULUS))


@jax.custom_vjp
def _tamed_both_ways(x: Any) -> Any:
    """In a loop, a gradient would grow with every turn."""
    return _tamed(x)


_tamed_both_ways.defvjp(lambda x: (_tamed(x), None), lambda _, slope: (_tamed(slope),))


def _unary(g: Graph, shape: Shape, axis: int) -> Step:
    return g.dice.pick((jax.nn.relu, jnp.abs, jnp.negative, lambda x: _tamed(x * x))), ()


def _binary(g: Graph, shape: Shape, axis: int) -> Step:
    op = g.dice.pick((jnp.add, jnp.subtract, jnp.multiply, lambda x, y: jnp.where(x < y, y, x)))
    return lambda x, y: _tamed(op(x, y)), [g.partner(shape)]


def _iota(g: Graph, shape: Shape, axis: int) -> Step:
    return lambda x: _tamed(x + lax.broadcasted_iota(np.float32, shape, axis)), ()


def _narrow_type(g: Graph, shape: Shape, axis: int) -> Step:
    dtype = g.dice.pick((jnp.int8, jnp.int16, jnp.float16, jnp.bfloat16, jnp.bool_))
    view, _ = g.dice.pick((_transpose, _reshape, _slice, _flip))(g, shape, axis)
    return lambda x: view(lax.stop_gradient(x).astype(dtype)).astype(np.float32) + view(x), ()


def _dropout(g: Graph, shape: Shape, axis: int) -> Step:
    def drop(x: Any, seed: Any) -> Any:
        return jnp.where(jax.random.bernoulli(jax.random.key(seed), 0.75, shape), x, 0)

    return drop, [g.indices((), 0, 1000)]


def _transpose(g: Graph, shape: Shape, axis: int) -> Step:
    return functools.partial(jnp.transpose, axes=g.dice.shuffled(range(len(shape)))), ()


def _reshape(g: Graph, shape: Shape, axis: int) -> Step:
    return functools.partial(jnp.reshape, shape=g.dice.regrouped(shape)), ()


def _flip(g: Graph, shape: Shape, axis: int) -> Step:
    if g.dice.chance():
        return functools.partial(jnp.flip, axis=g.dice.axes(len(shape))), ()
    return functools.partial(jnp.roll, shift=g.dice.between(-3, 3), axis=axis), ()


def _slice(g: Graph, shape: Shape, axis: int) -> Step:
    starts = [g.dice.between(0, n // 3) for n in shape]
    stops = [n - g.dice.between(0, n // 3) for n in shape]
    strides = resized((1,) * len(shape), axis, g.dice.between(1, 3))
    return lambda x: lax.slice(x, starts, stops, strides), ()


def _pad(g: Graph, shape: Shape, axis: int) -> Step:
    config = [(*g.dice.several(2, -(n > 2), 2), int(g.dice.chance(0.25))) for n in shape]
    value = np.float32(g.dice.pick((0, 3)))
    return lambda x: lax.pad(x, value, config), ()


def _concat(g: Graph, shape: Shape, axis: int) -> Step:
    other = g.floats(resized(shape, axis, g.dice.between(1, 4)))
    return lambda x, y: jnp.concatenate([x, y, -x], axis), [other]


def _repeat(g: Graph, shape: Shape, axis: int) -> Step:
    return functools.partial(jnp.repeat, repeats=g.dice.between(2, 3), axis=axis), ()


def _reduce(g: Graph, shape: Shape, axis: int) -> Step:
    axes = tuple(g.dice.axes(len(shape)))
    if len(axes) < len(shape) and g.dice.chance(0.4):
        return lambda x: _tamed(x.sum(axes)), ()
    # The gradient of a maximum is shared among ties, in fractions.
    op = g.dice.pick((jnp.sum, lambda x, *a, **k: jnp.max(lax.stop_gradient(x), *a, **k)))
    return lambda x: _tamed(x - op(x, axes, keepdims=True)), ()


def _running_sum(g: Graph, shape: Shape, axis: int) -> Step:
    reverse = g.dice.chance()
    return lambda x: _tamed(lax.cumsum(x, axis, reverse)), ()


def _sort(g: Graph, shape: Shape, axis: int) -> Step:
    count = g.dice.between(1, shape[-1])

    def at_the_top(x: Any) -> Any:
        return jnp.take_along_axis(x, jnp.argmax(x, axis, keepdims=True), axis)

    # XLA's top_k ranks -0 below 0, and the sign of a zero sum depends on the order of summation.
    ways = at_the_top, lambda x: jnp.sort(x, axis), lambda x: lax.top_k(x + 9, count)[0] - 9
    return g.dice.pick(ways), ()


def _dense(g: Graph, shape: Shape, axis: int) -> Step:
    width = g.dice.between(1, 50)
    operands = g.floats((shape[-1], width)), g.floats((width,))
    return lambda x, w, b: _tamed(x @ w + b), operands


def _tied(g: Graph, shape: Shape, axis: int) -> Step:
    w = g.floats((shape[-1], g.dice.size()))
    return lambda x, w: _tamed(_tamed(x @ w) @ w.T + x), [w]


def _einsum(g: Graph, shape: Shape, axis: int) -> Step:
    sizes = dict(zip(string.ascii_lowercase, shape)) | {"z": g.dice.size()}
    left = "".join(sizes)[:-1]
    kept = "".join(g.dice.shuffled([c for c in sizes if c != left[axis]]))
    if len(shape) > 1 and g.dice.chance(0.3):
        equation = f"{left},{left.replace(left[axis - 1], 'z')}->{kept}"
        return lambda x: _tamed(jnp.einsum(equation, x, jax.nn.relu(x))), ()
    right = "".join(g.dice.shuffled([*(left[a] for a in g.dice.axes(len(shape))), "z"]))
    w = g.floats([sizes[c] for c in right])
    return lambda x, w: _tamed(jnp.einsum(f"{left},{right}->{kept}", x, w)), [w]


def _conv(g: Graph, shape: Shape, axis: int) -> Step:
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
    return lambda x, w: _tamed(conv(x.reshape(shape), w)), [w]


def _pool(g: Graph, shape: Shape, axis: int) -> Step:
    axes = g.dice.axes(len(shape))
    taps = [g.dice.between(1, min(n, 3)) if a in axes else 1 for a, n in enumerate(shape)]
    strides = [g.dice.between(1, 3) if a in axes else 1 for a in range(len(shape))]
    start, combine = g.dice.pick(((0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)))
    padding = g.dice.pick(("SAME", "VALID"))
    return lambda x: _tamed(lax.reduce_window(x, start, combine, taps, strides, padding)), ()


def _gather(g: Graph, shape: Shape, axis: int) -> Step:
    size = shape[axis]
    if g.dice.chance(0.3):
        places = g.indices(resized(shape, axis, g.dice.size()), 0, size - 1)
        return lambda x, i: jnp.take_along_axis(x, i, axis), [places]
    places = g.indices(g.dice.several(g.dice.between(1, 2), 1, 6), -size, size + 1)
    mode = g.dice.pick(("clip", "fill"))
    return lambda x, i: jnp.take(x, i, axis, mode=mode, fill_value=1), [places]


def _embedding(g: Graph, shape: Shape, axis: int) -> Step:
    rows = g.dice.between(2, 60)
    operands = g.floats((rows, shape[-1])), g.indices(shape[:-1], 0, rows - 1)
    return lambda x, table, i: _tamed(x + table[i]), operands


def _scatter(g: Graph, shape: Shape, axis: int) -> Step:
    count = g.dice.between(1, 5)
    operands = g.indices((count,), -1, shape[axis]), g.floats(resized(shape, axis, count))
    return lambda x, i, y: _tamed(x.at[(*[slice(None)] * axis, i)].add(y, mode="drop")), operands


def _dynamic_slice(g: Graph, shape: Shape, axis: int) -> Step:
    size, start = g.dice.between(1, shape[axis]), g.indices((), 0, shape[axis])
    if g.dice.chance():
        return lambda x, i: lax.dynamic_slice_in_dim(x, i, size, axis), [start]
    update = g.floats(resized(shape, axis, size))
    return lambda x, y, i: lax.dynamic_update_slice_in_dim(x, y, i, axis), [update, start]


def _scan(g: Graph, shape: Shape, axis: int) -> Step:
    def turn(x: Any, y: Any) -> tuple[Any, None]:
        return _tamed(x * y + 1), None

    each = g.floats((g.dice.between(1, 3), *g.dice.stretchable(shape)))
    return lambda x, ys: lax.scan(turn, x, ys)[0], [each]


def _long_scan(g: Graph, shape: Shape, axis: int) -> Step:
    """Layers in turn, forwards or backwards, perhaps around an inner loop and with rows stacked."""
    turns, inner = g.dice.between(5, 7), g.dice.pick((0, 0, 0, 2, 5))
    backwards, stacks, width = g.dice.chance(0.4), g.dice.chance(), shape[-1]
    multiplies = width <= 31 and g.dice.chance()
    each = g.floats((turns, *((width, width) if multiplies else g.dice.stretchable(shape))))

    def function(x: Any, ys: Any, z: Any) -> Any:
        def turn(carried: tuple[Any, Any], y: Any) -> tuple[tuple[Any, Any], Any]:
            new, old = (
                _tamed_both_ways(carried[0] @ y if multiplies else carried[0] * y + 1),
                carried[0],
            )
            new = lax.fori_loop(
                0, inner, lambda i, v: _tamed_both_ways(jnp.flip(v, axis) + i * z), new
            )
            return (_tamed_both_ways(new + carried[1]), old), new

        (last, _), rows = lax.scan(turn, (_tamed(x), 0 * x), ys, reverse=backwards)
        return rows if stacks else last

    return function, [each, g.partner(shape)]


def _along(g: Graph, shape: Shape, axis: int) -> Step:
    """A recurrence along one of the operand's own axes."""
    backwards = g.dice.chance(0.4)

    def function(x: Any) -> Any:
        rows = jnp.moveaxis(x, axis, 0)
        found = lax.scan(
            lambda h, row: (_tamed_both_ways(row - h),) * 2, rows[0], rows, reverse=backwards
        )
        return jnp.moveaxis(found[1], 0, axis)

    return function, ()


def _branch(g: Graph, shape: Shape, axis: int) -> Step:
    ways = jnp.negative, jax.nn.relu, functools.partial(jnp.flip, axis=axis)
    return lambda x, i: lax.switch(i, ways, x), [g.indices((), -1, 3)]


STEPS: tuple[Callable[[Graph, Shape, int], Step], ...] = (
    *(_unary, _iota, _narrow_type, _dropout, _flip, _slice, _pad, _concat, _repeat, _running_sum),
    *(_sort, _tied, _gather, _embedding, _scatter, _dynamic_slice, _scan, _branch),
    *(_long_scan, _along),
    *(_binary, _transpose, _reshape, _reduce, _dense, _einsum, _conv, _pool) * 2,
)


def _oracle(function: Callable[..., list[Any]], arguments: Sequence[Any]) -> Callable[..., Any]:
    """The function in plain JAX. After its results comes the largest float met on the way."""
    traced = jax.make_jaxpr(function)(*arguments)
    made = [x for step in traced.eqns for x in step.outvars if str(x) != "_"]
    floats = [x for x in made if x.aval.dtype == np.float32 and x.aval.size]
    unnamed = traced.jaxpr.debug_info.with_unknown_names()
    opened = traced.jaxpr.replace(outvars=[*traced.jaxpr.outvars, *floats], debug_info=unnamed)
    run = jax.jit(functools.partial(jax.core.eval_jaxpr, opened, traced.consts))

    def results(*values: Any) -> tuple[list[np.ndarray], float]:
        arrays = [np.asarray(x) for x in run(*values)]
        peak = max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in arrays)
        return arrays[: len(traced.out_avals)], peak

    return results


def function_case(dice: Dice) -> Case:
    g = Graph(dice)
    names = sorted({list(g.shapes)[-1], dice.pick(list(g.shapes))})

    def function(feeds: dict[str, Any]) -> dict[str, Any]:
        values = g.evaluate(feeds | {name: jnp.asarray(w) for name, w in g.weights.items()})
        return {name: values[name] for name in names}

    def flat(*arrays: Any) -> list[Any]:
        return list(function(dict(zip(g.feeds, arrays))).values())

    results, peak = _oracle(flat, list(g.feeds.values()))(*g.feeds.values())
    feeds = {f"feeds/{name}": x for name, x in g.feeds.items()}
    steps, keywords = [(dict(zip(names, results)), {})] * 2, {"example_inputs": (g.feeds,)}
    return Case(function, feeds, steps, peak, list(g.shapes)[1:], keywords=keywords)


def training_case(dice: Dice) -> Case:
    g = Graph(dice)
    last = list(g.shapes)[-1]
    gain = g.given(dice.floats(g.shapes["x0"][-1:]), fed=0)
    labels = g.given(dice.indices(g.shapes[last], -1, 1, np.float32), fed=1)

    def step(*arguments: Any) -> list[Any]:
        given = dict(zip([*g.feeds, *g.weights], arguments))

        def loss(weights: dict[str, Any]) -> tuple[Any, Any]:
            y = g.evaluate(given | weights | {"x0": _tamed(given["x0"] + weights[gain])})[last]
            return (y * given[labels]).sum(), y

        slopes, y = jax.grad(loss, has_aux=True)({name: given[name] for name in g.weights})
        return [y, *(_tamed(given[name] - slopes[name]) for name in g.weights)]

    arguments, state, steps, peak = [*g.feeds.values(), *g.weights.values()], g.weights, [], 0.0
    oracle = _oracle(step, arguments)
    for _ in range(2):
        (y, *updated), largest = oracle(*g.feeds.values(), *state.values())
        state, peak = dict(zip(state, updated)), max(peak, largest)
        steps.append(({"y": y}, state))
    signature = Signature(list(g.feeds), ["y"], g.weights, list(state), list(state))
    module = import_stablehlo(lower_jax(step, arguments), signature)
    return Case(module, g.feeds, steps, peak, list(g.shapes)[1:])


def network_case(dice: Dice) -> Case:
    """Layers as models have them, with real weights and smooth activations."""
    case = random_case(dice.between(0, 2**30), scale=5)
    steps = [case.expected(n) for n in (1, 2)]
    rounded = frozenset(("y", *steps[0][1]))
    return Case(case.module, case.feeds, steps, np.inf, [case.kind], rounded)
