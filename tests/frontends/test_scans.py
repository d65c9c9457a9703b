"""JAX's loops as nn loops, and the same unrolled, against JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import waferc
from dialects import nn
from dialects.nn.loops import Loops
from frontends.functions import import_function
from passes.partition.unroll import UnrollPass
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY

RANDOM = np.random.default_rng(0)
XS, W = (RANDOM.standard_normal(shape, np.float32) / 2 for shape in [(7, 2, 3), (3, 3)])


def rnn(xs, w, reverse=False):
    def turn(h, x):
        return (h := jnp.tanh(h @ w + x)), 2 * h

    return lax.scan(turn, jnp.zeros(xs.shape[1:]), xs, reverse=reverse)


def nested(xs, w):
    def turn(h, x):
        return lax.fori_loop(0, 5, lambda i, y: jnp.sin(y @ w + x * i), h), h.sum()

    return lax.scan(turn, xs[0], xs)


def stops_early(xs, w):
    def turn(state):
        i, y, rows = state
        return i + 2, y / 2, rows.at[i // 2].set(y)

    def go_on(state):
        return (state[0] < 13) & (jnp.abs(state[1]).max() > 0.1)

    return lax.while_loop(go_on, turn, (1, xs[0], xs))


def swaps_late(xs, w):
    """The second value does not change in the first turn, and the third only seems to count."""

    def turn(i, state):
        a, b, n = state
        return a @ w, lax.cond(i > 2, lambda: a, lambda: b), n + i + 1

    return lax.fori_loop(0, 6, turn, (xs[0], xs[1], 0))


def triangle(xs, w):
    return lax.fori_loop(0, 7, lambda i, y: lax.fori_loop(0, i, lambda _, z: z @ w, y), xs[0])


def past_the_end(xs, w):
    return lax.fori_loop(-2, 10, lambda i, y: y @ w + lax.dynamic_index_in_dim(xs, i), xs[:1])


CASES = {
    "forward": (rnn, [7]),
    "reversed": (lambda xs, w: rnn(xs, w, True), [7]),
    "gradient": (jax.grad(lambda xs, w: (rnn(xs, w)[1] ** 2).sum(), (0, 1)), [7, 7]),
    "nested": (nested, [7, 5]),
    "nested gradient": (jax.grad(lambda xs, w: nested(xs, w)[0].sum(), 1), [7, 5, 7, 5]),
    "stops early": (stops_early, [6]),
    "never starts": (lambda xs, w: stops_early(xs / 99, w), [6]),
    "never stops": (lambda xs, w: stops_early(xs * 99, w), [6]),
    "swaps late": (swaps_late, [6]),
    "past the end": (past_the_end, [12]),
    "bound by a turn": (triangle, [5, 6]),
    "short": (lambda xs, w: rnn(xs[:4], w), []),
    "constant": (lambda xs, w: w * lax.fori_loop(0, 9, lambda i, y: y * 1.5 - i, 1.0), []),
}


def simplified(function):
    module = import_function(lambda xs, w: function(xs, w), (XS, W))
    run_passes(SIMPLIFY, module)
    module.verify()
    return module


def counts(module):
    return [scan.record.count for scan in Loops(module.ops).scans]


def assert_gives(found, wanted):
    for x, y in zip(found.values(), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(x, y, 0, 1e-5 * np.abs(y).max())


@pytest.mark.parametrize("name", CASES)
def test_a_loop_stays_a_loop_and_unrolls_to_the_same(name):
    function, turns = CASES[name]
    module, wanted = simplified(function), jax.jit(function)(XS, W)
    assert counts(module) == turns
    assert_gives(nn.interpret(module, {"xs": XS, "w": W}).outputs, wanted)
    run_passes([UnrollPass()], module)
    module.verify()
    assert not counts(module)
    assert_gives(nn.interpret(module, {"xs": XS, "w": W}).outputs, wanted)


def test_a_scan_carries_only_what_changes_and_indexes_by_its_turn():
    ops = list(simplified(rnn).ops)
    (scan,) = [op for op in ops if isinstance(op, nn.ScanOp)]
    carried = [nn.spec_of(op.result).shape for op in ops if isinstance(op, nn.CarryOp)]
    assert sorted(carried) == [(2, 3), (7, 2, 3)]
    lookups = [op for op in ops if op.name in ("nn.gather", "nn.scatter")]
    assert [op.operands[1] for op in lookups] == [scan.result] * 2


@pytest.mark.parametrize("name", ["stops early", "gradient"])
def test_loops_on_the_wafer(name):
    function = CASES[name][0]
    program = waferc.compile(lambda xs, w: function(xs, w), "6x6", example_inputs=(XS, W))
    assert_gives(program.run({"xs": XS, "w": W}), jax.jit(function)(XS, W))


def test_replicas_take_a_loop():
    def model(x):
        return rnn(x.swapaxes(0, 1), W)[0]

    x = XS.swapaxes(0, 1)
    program = waferc.compile(model, "8x8", example_inputs=(x,), replicas=2)
    assert_gives(program.run({"x": x}), model(x))
