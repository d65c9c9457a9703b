import jax
import jax.numpy as jnp
import numpy as np
import pytest

import waferc
from benchmarks.random_graphs import random_case, relative_error
from frontends.jax.functions import lower_jax
from frontends.stablehlo import Signature, import_stablehlo

RNG = np.random.default_rng(0)
IDS = RNG.integers(0, 500, (12, 5)).astype(np.int32)
WEIGHTS = {
    name: RNG.standard_normal(shape).astype(np.float32) / 3
    for name, shape in {"table": (500, 11), "w": (11, 19), "mean": (19,)}.items()
}


def step(ids, table, w, mean):
    """An embedding, a merged batch and time axis, batch norm, dropout and a sort over the batch."""

    def loss_of(table, w):
        h = table[ids].reshape(-1, 11) @ w
        normal = (h - h.mean(0)) * jax.lax.rsqrt(h.var(0) + 1e-3)
        kept = jax.random.bernoulli(jax.random.key(ids[0, 0]), 0.8, h.shape)
        return (jnp.tanh(normal + 0.3) * kept).mean(), h

    (loss, h), slopes = jax.value_and_grad(loss_of, (0, 1), has_aux=True)(table, w)
    new = [table - 5 * slopes[0], w - 5 * slopes[1], 0.9 * mean + 0.1 * h.mean(0)]
    return [loss, h, jnp.sort(h[:, 0]), *new]


def module():
    names = list(WEIGHTS)
    signature = Signature(["ids"], ["loss", "h", "sorted"], WEIGHTS, names, names)
    return import_stablehlo(lower_jax(step, [IDS, *WEIGHTS.values()]), signature)


@pytest.mark.parametrize("count", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_replicas_train_as_one_does(count):
    program, weights = waferc.compile(module(), "40x40", replicas=count), list(WEIGHTS.values())
    for engine in ("fast", "tiles", "fast"):
        found = program.run({"ids": IDS}, engine)
        results = step(IDS, *weights)
        weights = results[3:]
        assert all(relative_error(*pair) < 1e-4 for pair in zip(found.values(), results))
    assert all(relative_error(program.get_state()[n], x) < 1e-4 for n, x in zip(WEIGHTS, weights))
    homes = {k for (k, _), b in program.phases[0].phase.buffers("state") if b.source == "w"}
    assert len(homes) == program.report["replicas"] == count


def test_the_compiler_picks_a_count_that_gains():
    case = random_case(3, "residual", copies=32)
    one, many = (waferc.compile(case.module, "128x128", replicas=n).report for n in (1, "auto"))
    assert many["replicas"] > 1
    assert many["samples_per_second"] > 1.05 * one["samples_per_second"]


@pytest.mark.slow
def test_the_compiler_keeps_one_copy_where_two_gain_nothing():
    case = random_case(3, "attention", copies=32)
    two, picked = (waferc.compile(case.module, "128x128", replicas=n).report for n in (2, "auto"))
    assert picked["replicas"] == 1
    assert two["cycles_per_step"] > 0.95 * picked["cycles_per_step"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicas": 5}, "replicas: 5 replicas cannot share a batch of 12"),
        ({"replicas": 0}, "replicas: 0 is no count"),
        ({"replicas": 2, "mode": "streaming"}, "replicas: a streamed model"),
        ({"precision": "mixed", "half": "fp8"}, "half: 'fp8' is unknown"),
    ],
)
def test_an_impossible_setting_is_refused_by_its_key(settings, message):
    with pytest.raises(waferc.Error, match=message):
        waferc.compile(module(), "8x8", **settings)
