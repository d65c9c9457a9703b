"""JAX functions through the StableHLO importer, against JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import waferc
from dialects import nn
from dialects.diagnostics import Error
from frontends.functions import import_function

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(low, high, *shape):
    return RANDOM.integers(low, high, shape).astype(np.int32)


def ties(*shape):
    return ints(0, 3, *shape).astype(np.float32)


def gradient(function):
    def loss(*arguments):
        y = function(*arguments)
        return (y * jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape)).sum()

    def gradients(*arguments):
        real = [at for at, x in enumerate(arguments) if x.dtype == np.float32]
        return function(*arguments), jax.grad(loss, real)(*arguments)

    return gradients


def conv(layout=("NHWC", "HWIO", "NHWC"), strides=(1, 1), padding="SAME", **options):
    return gradient(
        lambda x, w: lax.conv_general_dilated(
            x, w, strides, padding, dimension_numbers=layout, **options
        )
    )


def pool(window, strides, padding="VALID", start=-np.inf, combine=lax.max):
    return gradient(
        lambda x: lax.reduce_window(x, start, combine, (1, *window, 1), (1, *strides, 1), padding)
    )


def recurrent(xs, w):
    def turn(h, x):
        h = jnp.tanh(h @ w + x)
        return h, 2 * h

    return lax.scan(turn, jnp.zeros(xs.shape[1:]), xs)[1]


def key(words):
    return jax.random.fold_in(jax.random.wrap_key_data(words), 7)


WORDS = np.array([3, 4_000_000_000], np.uint32)
WITH_NAN = np.array([[1, np.nan, 3, np.nan], [2, 5, 5, -0.0], [0.0, -0.0, -1, -np.inf]], "f")
CASES = {
    "activations": (
        gradient(lambda x: jax.nn.gelu(x, False) + jax.nn.softplus(x) * jax.nn.elu(x) + x**3),
        floats(3, 5),
    ),
    "rounding": (
        lambda x: (lax.round(x), jnp.round(x), jnp.clip(x, -1, 1), x // 0.75, x % 0.75),
        np.array([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.25], "f"),
    ),
    "integers": (lambda x, y: (x // y, x % y, x << 2, x >> 1, x**2), ints(-9, 9, 7), ints(1, 4, 7)),
    "bool": (lambda x: ((x > 0).any(0), (x > 0).all(1), (x > 0) + (x < 1)), floats(3, 5)),
    "bfloat16": (
        lambda x: x.astype(jnp.bfloat16) * np.array([1, -np.inf, 0.5], jnp.bfloat16),
        floats(2, 3),
    ),
    "large bfloat16": (lambda x: jnp.take(np.arange(200).astype(jnp.bfloat16), x), ints(0, 9)),
    "broadcasts": (
        lambda x: (
            jnp.broadcast_to(x[:, None], (3, 4, 5)).transpose(2, 0, 1)[1:4:2, :, 1:],
            jnp.tile(x, (2, 1))[::-1],
            jnp.ones((2, 3)),
            x,
        ),
        floats(3, 5),
    ),
    "empty": (lambda x: (jnp.concatenate([x[:0], x]), x[:0].sum(0), x[:0] + 1), floats(3, 2)),
    "pad": (gradient(lambda x, v: lax.pad(x, v, [(1, -1, 1), (-1, 2, 0)])), floats(3, 4), floats()),
    "einsum": (
        gradient(lambda x, y: jnp.einsum("bthd,bshd->hbts", x, y)),
        floats(2, 3, 4, 5),
        floats(2, 7, 4, 5),
    ),
    "cross entropy": (
        gradient(optax.softmax_cross_entropy_with_integer_labels),
        floats(13, 7),
        ints(0, 7, 13),
    ),
    "conv": (conv(strides=(2, 1)), floats(2, 9, 7, 3), floats(3, 2, 3, 5)),
    "conv, NCHW, dilated": (
        conv(("NCHW", "OIHW", "CNHW"), (1, 2), [(2, -1), (0, 3)], rhs_dilation=(2, 1)),
        floats(2, 3, 9, 7),
        floats(5, 3, 3, 2),
    ),
    "conv, grouped": (conv(feature_group_count=3), floats(2, 5, 4, 6), floats(3, 3, 2, 9)),
    "conv, transposed": (
        gradient(lambda x, w: lax.conv_transpose(x, w, (2,), "SAME")),
        floats(2, 5, 3),
        floats(3, 3, 4),
    ),
    "max pool, overlapping": (pool((3, 2), (2, 2)), floats(1, 9, 9, 4)),
    "max pool, ties": (pool((2, 2), (2, 2)), ties(2, 7, 6, 3)),
    "max pool, gaps": (pool((2, 1), (3, 2), "SAME"), floats(2, 7, 6, 3)),
    "min pool, padded": (pool((3, 3), (2, 1), "SAME", np.inf, lax.min), ties(1, 5, 4, 2)),
    "sum pool": (pool((3, 2), (2, 1), "SAME", 0.0, lax.add), floats(2, 7, 6, 3)),
    "max pool tangent": (
        lambda x, t: jax.jvp(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 3), (2, 1), "VALID"), (x,), (t,)
        ),
        floats(5, 6),
        floats(5, 6),
    ),
    "scans": (
        lambda x: (jnp.cumsum(x, 1), lax.cummax(x, 0, reverse=True), jnp.cumprod(x, 0)),
        floats(4, 37),
    ),
    "argmax": (lambda x: (jnp.argmax(x, 1), jnp.argmin(x, 0), jnp.argmax(x > 2)), WITH_NAN),
    "own reducer": (lambda x: lax.reduce(x, 5, lax.bitwise_xor, (0, 2)), ints(0, 99, 7, 2, 3)),
    "reduce from a start": (lambda x: jnp.max(x, 1, initial=0.5), floats(7, 2)),
    "embedding": (gradient(lambda table, i: table[i]), floats(11, 3), ints(-11, 11, 2, 9)),
    "indices out of range": (
        lambda x, i: (x[i], x.at[i].add(1.0), x.at[i].get(mode="fill", fill_value=9)),
        floats(4, 3),
        np.array([-9, 0, 4, 3], np.int32),
    ),
    "take_along_axis": (
        gradient(lambda x, i: jnp.take_along_axis(x, i, 1)),
        floats(2, 3),
        ints(0, 3, 2, 5),
    ),
    "take_along_axis, first": (
        gradient(lambda x, i: jnp.take_along_axis(x, i, 0)),
        floats(4, 3, 2),
        ints(0, 4, 5, 3, 2),
    ),
    "two index arrays": (
        gradient(lambda x, i, j: x[i, 1:, j]),
        floats(4, 3, 5),
        ints(0, 4, 2, 1),
        ints(0, 5, 3),
    ),
    "windows of a gather": (
        gradient(jax.vmap(lambda x, i: lax.dynamic_slice(x, (i[0], i[1]), (2, 3)))),
        floats(3, 5, 6),
        ints(0, 8, 3, 2),
    ),
    "gather of a whole axis": (lambda x, i: x[i], floats(1, 3), ints(0, 1, 4)),
    "scatters whose windows cover an indexed axis": (
        lambda x, starts, u: [
            lax.scatter(x, starts, rows, lax.ScatterDimensionNumbers((1, 2), (), (0, 1)))
            for rows in (u[:, :1], u[:, :2], u)
        ],
        np.arange(12, dtype=np.float32).reshape(4, 3),
        np.int32([[0, 1], [0, 0], [2, -1], [3, 0]]),
        -np.arange(48, dtype=np.float32).reshape(4, 4, 3),
    ),
    "scatters": (
        lambda x, i, u: (
            x.at[:, i].set(u),
            x.at[:, i].max(u),
            x.at[:, i].subtract(u),
            x.at[1:3, 0].mul(2.0),
            x.at[:2, i].add(1.0),
        ),
        floats(4, 5),
        np.array([4, 0, 7], np.int32),
        floats(4, 3),
    ),
    "dynamic slices": (
        gradient(
            lambda x, u, i: (
                lax.dynamic_update_slice(x, u, (i, 1))
                + lax.dynamic_update_slice(x, u, (1, 9))
                + lax.dynamic_slice(x, (i, i), (2, 1)).sum()
            )
        ),
        floats(5, 6),
        floats(2, 3),
        np.int32(4),
    ),
    "sort": (
        lambda x: (jnp.sort(x, 0), jnp.argsort(x), jnp.argsort(x, descending=True)),
        WITH_NAN,
    ),
    "sort by two keys": (
        lambda *xs: lax.sort(xs, num_keys=2),
        ties(2, 9),
        ints(0, 3, 2, 9),
        floats(2, 9),
    ),
    "top k": (lambda x: lax.top_k(x, 3), ties(4, 9)),
    "top k gradient": (gradient(lambda x: lax.top_k(x, 3)[0]), floats(4, 9)),
    "scan": (gradient(recurrent), floats(5, 2, 3), floats(3, 3)),
    "branches": (
        lambda x, i: (
            lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
            lax.switch(i, [jnp.sin, jnp.abs, jnp.exp], x),
        ),
        floats(3),
        np.int32(1),
    ),
    "random": (
        lambda words: (
            jax.random.bernoulli(key(words), 0.8, (37, 41)),
            jax.random.normal(jax.random.split(key(words))[1], (3, 5)),
            jax.random.randint(key(words), (7,), 0, 10),
            jax.random.permutation(key(words), 9),
        ),
        WORDS,
    ),
    "checkpointed": (gradient(jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)))), floats(3)),
}


def records(module, kind):
    return [op.record for op in module.ops if isinstance(op, kind)]


@pytest.mark.parametrize("case", CASES)
def test_computes_what_jax_does(case):
    function, *inputs = CASES[case]
    module = import_function(lambda *xs: jax.tree.leaves(function(*xs)), tuple(inputs))
    module.verify()
    found = nn.interpret(module, {f"xs/{at}": np.asarray(x) for at, x in enumerate(inputs)})
    expected = jax.tree.leaves(jax.jit(function)(*inputs))
    for value, wanted in zip(found.outputs.values(), expected, strict=True):
        assert (value.shape, value.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(value.astype("d"), np.asarray(wanted, "d"), 1e-5, 1e-5)


def test_inputs_and_outputs_are_named():
    def model(x, extra):
        return {"sum": x + extra["bias"], "parts": [x, x]}

    module = import_function(model, (np.zeros(3, np.int64), {"bias": ints(0, 2, 3)}))
    assert records(module, nn.InputOp) == [nn.Boundary("x", "int64"), nn.Boundary("extra/bias")]
    assert [r.name for r in records(module, nn.OutputOp)] == ["parts/0", "parts/1", "sum"]


def test_ops_carry_their_layer():
    def loss(w, x):
        with jax.named_scope("block"), jax.named_scope("dense"):
            y = jax.nn.relu(x @ w)
        return jax.nn.log_softmax(y).sum()

    module = import_function(jax.grad(loss), (floats(3, 4), floats(2, 3)))
    layers = {(op.record.name, op.layer) for op in module.ops if isinstance(op, nn.ComputeOp)}
    assert {layer for name, layer in layers if name == "contract"} == {"block/dense"}
    assert ("exp", "log_softmax") in layers


def test_random_bits_are_one_op():
    module = import_function(lambda words: jax.random.uniform(key(words), (40, 50)), (WORDS,))
    names = [record.name for record in records(module, nn.ComputeOp)]
    assert names.count("random_bits") == 1 and "shift_left" not in names


def test_equal_scalars_do_not_change_the_structure():
    def structure(first, second):
        module = import_function(lambda x: (x * first + 0.9) * second, (floats(5),))
        number = {op: at for at, op in enumerate(module.ops)}
        return [(op.name, [number[x.owner] for x in op.operands]) for op in module.ops]

    assert structure(0.9, 0.9) == structure(0.5, 0.25) == structure(1.0, 0.0)


def test_every_problem_is_reported_with_its_place():
    def model(x):
        with jax.named_scope("solver"):
            y = lax.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, x)
        with jax.named_scope("spectrum"):
            z = jnp.fft.rfft(x).real
        return lax.population_count(y.astype(jnp.int32)), z

    problems = records(import_function(model, (floats(4),)), nn.ProblemOp)
    text = "\n".join(map(str, problems))
    assert len(problems) == 3, text
    assert "solver (test_stablehlo.py:" in text and "depends on data" in text
    assert "spectrum" in text and "fft" in text and "popcnt" in text


@pytest.mark.parametrize(
    ("model", "examples", "message"),
    [
        (lambda x: x, None, "example_inputs"),
        (lambda x, y: x, (floats(2),), "missing a required argument: 'y'"),
        (lambda x: x @ x, (floats(2, 3),), "cannot trace it on x: float32"),
        (lambda x: x if x.sum() > 0 else -x, (floats(2),), "cannot trace"),
        (lambda x: x, ("text",), "no array of numbers"),
        (lambda x: None, (floats(2),), "returns no arrays"),
        (3, None, "no model"),
    ],
)
def test_bad_input_is_explained(model, examples, message):
    with pytest.raises(Error, match=message):
        import_function(model, examples)


def test_many_random_bits_on_the_fast_engine_are_jaxs():
    def bits(key):
        return jax.random.bits(key, (257, 301))

    key = np.array([7, 2**32 - 9], np.uint32)
    program = waferc.compile(bits, "8x8", example_inputs=(key,))
    np.testing.assert_array_equal(program.run({"key": key})["output"], bits(key))


@pytest.mark.parametrize("scale", [0.1, 3, 1000])
def test_a_bounded_loop_stops_where_its_data_says(scale):
    def halved(x):
        def go_on(state):
            return ~((state[0] <= 0) | (jnp.abs(state[1]).max() < 0.5))

        return lax.while_loop(go_on, lambda s: (s[0] - 1, s[1] / 2), (6, x))

    x = np.float32([1, -0.3]) * np.float32(scale)
    found = nn.interpret(import_function(halved, (x,)), {"x": x}).outputs
    np.testing.assert_equal(list(found.values()), jax.device_get(list(halved(x))))
