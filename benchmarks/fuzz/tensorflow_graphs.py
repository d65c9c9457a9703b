"""Random TensorFlow functions, some with their gradients. Eager TensorFlow is the oracle."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.fuzz.cases import MODULUS, Case, Dice, Shape, Step, peak_of, resized
from benchmarks.fuzz.tapes import Draw, Entry, Tape


def _tamed(x: Any) -> Any:
    return x - tf.stop_gradient(x - (x + 2) % MODULUS + 2)


class Graph(Tape):
    """`seen` collects each result before it is tamed."""

    seen: list[Any]

    def result_shape(self, function: Callable[..., Any], operands: Sequence[np.ndarray]) -> Shape:
        return tuple(function(*map(tf.constant, operands)).shape)

    def apply(self, name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        self.seen.append(result := function(*operands))
        return _tamed(result)


def _unary(g: Tape, shape: Shape, axis: int) -> Entry:
    ways = tf.nn.relu, tf.nn.relu6, tf.abs, tf.square, lambda x: tf.clip_by_value(x, -1, 1)
    return g.dice.pick((*ways, lambda x: x + tf.cast(tf.cast(x, tf.int32) // 2, tf.float32))), ()


def _binary(g: Tape, shape: Shape, axis: int) -> Entry:
    ways = tf.add, tf.multiply, tf.maximum, tf.math.squared_difference
    return g.dice.pick((*ways, lambda x, y: tf.where(x < y, y, -x))), [g.partner(shape)]


def _view(g: Tape, shape: Shape, axis: int) -> Entry:
    order, regrouped = g.dice.shuffled(range(len(shape))), g.dice.regrouped(shape)
    step, mode = g.dice.between(1, 3), g.dice.pick(("CONSTANT", "REFLECT", "SYMMETRIC"))
    pads = [g.dice.several(2, 0, min(n - 1, 2)) for n in shape]
    ways = (
        *(lambda x: tf.transpose(x, order), lambda x: tf.reshape(x, regrouped)),
        *(lambda x: tf.roll(x, step, axis), lambda x: tf.pad(x, pads, mode)),
        lambda x: x[(*[slice(None)] * axis, slice(None, None, -step))],
        lambda x: tf.tile(x, resized((1,) * len(shape), axis, step)),
        lambda x: tf.concat([x, tf.reverse(x, [axis])], axis),
        lambda x: tf.linalg.band_part(x[None], min(step, (1, *shape)[-2]), 0),
    )
    return g.dice.pick(ways), ()


def _reduce(g: Tape, shape: Shape, axis: int) -> Entry:
    axes, one, other = g.dice.axes(len(shape)), g.dice.chance(), g.dice.chance()
    ways = (
        lambda x: tf.reduce_sum(x, axes, one),
        lambda x: x - tf.stop_gradient(tf.reduce_max(x, axes, True)),
        lambda x: tf.cumsum(x, axis, one, other),
        lambda x: x + tf.one_hot(tf.argmax(x, axis), shape[axis], axis=axis),
    )
    return g.dice.pick(ways), ()


def _dense(g: Tape, shape: Shape, axis: int) -> Entry:
    width = g.dice.between(1, 50)
    operands = g.floats((shape[axis], width)), g.floats((width,))
    return lambda x, w, b: tf.tensordot(x, w, [[axis], [0]]) + b, operands


def _window(g: Tape, shape: Shape, axis: int) -> Entry:
    image = ((1,) * 4 + shape)[-4:] if len(shape) <= 4 else (shape[0] * shape[1], *shape[2:])
    taps, stride = [g.dice.between(1, min(n, 3)) for n in image[1:3]], g.dice.between(1, 2)
    strides, padding = [1, stride, stride, 1], g.dice.pick(("SAME", "VALID"))
    if g.dice.chance(0.3):
        return lambda x: tf.nn.max_pool2d(tf.reshape(x, image), taps, strides, padding), ()
    conv = g.dice.pick((tf.nn.conv2d, tf.nn.conv2d, tf.nn.depthwise_conv2d))
    w = g.floats((*taps, image[3], g.dice.between(1, 4)))
    return lambda x, w: conv(tf.reshape(x, image), w, strides, padding), [w]


def _lookup(g: Tape, shape: Shape, axis: int) -> Entry:
    count = g.dice.between(1, 6)
    if g.dice.chance():
        return lambda x, i: tf.gather(x, i, axis=axis), [g.indices((count,), 0, shape[axis] - 1)]
    places = g.indices(shape[:1], -1, count - 1)
    return lambda x, i: tf.math.unsorted_segment_sum(x, i, count), [places]


def _loop(g: Tape, shape: Shape, axis: int) -> Entry:
    turns = g.dice.between(3, 7)

    def function(x: Any, y: Any) -> Any:
        def turn(i: Any, v: Any) -> tuple[Any, Any]:
            return i + 1, _tamed(tf.reverse(v, [axis]) + tf.cast(i % 2, tf.float32) * y)

        return tf.while_loop(lambda i, _: i < turns, turn, (0, x), maximum_iterations=turns)[1]

    return function, [g.partner(shape)]


def _branch(g: Tape, shape: Shape, axis: int) -> Entry:
    return lambda x, i: tf.cond(i > 0, lambda: -x, lambda: tf.nn.relu(x)), [g.indices((), 0, 1)]


STEPS: tuple[Draw, ...] = (
    *(_unary, _lookup, _loop, _branch),
    *(_binary, _view, _reduce, _dense, _window) * 2,
)


def tensorflow_case(dice: Dice) -> Case:
    g, backward = Graph(dice, STEPS, dice.between(2, 6)), dice.chance(0.4)
    variables = {name: tf.Variable(x, name=name) for name, x in g.weights.items()}

    def function(**feeds: Any) -> dict[str, Any]:
        g.seen, given = [], feeds | {name: tf.identity(x) for name, x in variables.items()}
        if not backward:
            return {"y": g.evaluate(given)[g.last]}
        sources = {name: given[name] for name in ("x0", *variables)}
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = g.evaluate(given)[g.last]
        found = tape.gradient(y, (sources, g.seen), tf.sign(y), tf.UnconnectedGradients.ZERO)
        slopes, inner = tf.nest.map_structure(tf.convert_to_tensor, found)
        g.seen += [*inner, *slopes.values()]
        return {"y": y} | {f"slope_{name}": x for name, x in slopes.items()}

    steps, peak = [], 0.0
    for feeds in g.feeds, dice.mixed(g.feeds):
        found = function(**tf.nest.map_structure(tf.constant, feeds))
        peak = max(peak, peak_of(g.seen) + MODULUS)
        steps.append(Step(feeds, {name: x.numpy() for name, x in found.items()}, {}))
    ops, model = ["gradients of"] * backward + g.ops, tf.function(function, autograph=False)
    return Case(model, steps, peak, ops, keywords={"example_inputs": g.feeds})
