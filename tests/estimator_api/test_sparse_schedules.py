"""Schedules, filters and the choice of masks, without a model."""

import math

import numpy as np
import pytest

from estimator_api import Error, sparse
from estimator_api.capture.steps import Variable


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        (0.25, [0.25, 0.25, 0.25]),
        ("1e-1", [0.1, 0.1, 0.1]),
        ({"type": "CONSTANT", "value": 0.5}, [0.5, 0.5, 0.5]),
        ({"type": "linear", "init": 0.1, "slope": "1e-2"}, [0.1, 0.2, 0.3]),
        ({"type": "Exp", "init": 0.2, "gamma": -math.log(2) / 10}, [0.2, 0.6, 0.8]),
        ({"type": "exp", "init": 0, "gamma": -math.log(2) / 10, "final": 0.8}, [0, 0.4, 0.6]),
        ({"type": "power", "init": 0.8, "beta": 0.5**0.1}, [0.8, 0.4, 0.2]),
        ({"type": "cosine", "init": 0.5, "half_period": 20}, [0.5, 0.25, 0]),
        ({"type": "cosine", "init": 0.5, "half_period": 10, "minimum": 0.1}, [0.5, 0.1, 0.5]),
        ([0.3, 0.6], [0.3, 0.6, 0.3]),
        (lambda step: step / 40, [0, 0.25, 0.5]),
        (sparse.Linear(1, -0.05), [1, 0.5, 0]),
    ],
)
def test_values_at_three_updates_ten_steps_apart(setting, values):
    schedule = sparse.make_hyperparam_schedule(setting)
    assert [schedule(10 * n, n) for n in range(3)] == pytest.approx(values)
    assert sparse.make_hyperparam_schedule(schedule) is schedule


@pytest.mark.parametrize(
    ("setting", "steps"),
    [
        (None, list(range(12))),
        ({"freq": 5}, [0, 5, 10]),
        ({"freq": 3, "start": 2, "stop": 8}, [2, 5]),
        ({"steps": [7, 3]}, [3, 7]),
        ({"steps": 4}, [4]),
    ],
)
def test_update_schedules(setting, steps):
    assert list(filter(sparse.make_update_schedule(setting), range(12))) == steps


def test_the_default_filter():
    dense = [
        "params/Embed_0/embedding", "block/LayerNorm/scale", "lm_head.weight", "logits/kernel",
        "transformer.wte.weight", "output/kernel", "classifier.weight",
    ]  # fmt: skip
    pruned = ["hidden1/kernel", "multi_head_attention/query/kernel", "layer.0.output.dense.weight"]
    matrix = Variable((3, 4), np.dtype("float32"), True)
    assert [name for name in dense + pruned if sparse.default_filter(name, matrix)] == pruned
    assert not sparse.default_filter("hidden1/bias", Variable((4,), matrix.dtype, True))


def weight(active, step=1):
    random = np.random.default_rng(3)
    mask = random.permutation(np.arange(91) < active).reshape(7, 13)
    values, gradient = random.standard_normal((2, 7, 13))
    return sparse.MaskedWeight(values * mask, mask, gradient, step, 1, random)


def best(scores, among, count):
    return set(sorted(np.flatnonzero(among), key=lambda at: -abs(scores.flat[at]))[:count])


def test_gmp_keeps_the_largest():
    w = weight(60)
    assert set(np.flatnonzero(sparse.GMP(0.8).next_mask(w))) == best(w.values, w.mask, 18)


def test_rigl_drops_the_smallest_and_regrows_the_steepest():
    w = weight(40)
    expected = best(w.values, w.mask, 28) | best(w.gradient, ~w.mask, 12)
    assert set(np.flatnonzero(sparse.RigL(51 / 91).next_mask(w))) == expected


def test_set_drops_the_smallest_and_regrows_at_random():
    w = weight(40)
    first, second = (sparse.SET(51 / 91).next_mask(w) for _ in range(2))
    assert set(np.flatnonzero(first & w.mask)) == best(w.values, w.mask, 28)
    assert (first & ~w.mask).sum() == 12
    assert (first != second).any()


@pytest.mark.parametrize("kind", [sparse.GMP, sparse.SET, sparse.RigL])
@pytest.mark.parametrize("active", [0, 5, 85, 91])
@pytest.mark.parametrize("zeros", [0, 3, 45, 91])
def test_the_count_is_exact_from_any_mask_and_with_ties(kind, active, zeros):
    w = weight(active)
    w.values[w.mask], w.gradient[:] = 1, 0
    assert (~kind(zeros / 91).next_mask(w)).sum() == zeros


def test_first_masks():
    w = weight(60)
    first = {
        method: sparse.Static(0.5, init_method=method).first_mask(w)
        for method in ("topk", "Random", "from_zeros")
    }
    assert set(np.flatnonzero(first["topk"])) == best(w.values, w.mask, 45)
    assert first["Random"].sum() == 45 and (first["Random"] != first["topk"]).any()
    np.testing.assert_array_equal(first["from_zeros"], w.mask)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sparsity": 1.2}, "sparsity is 1.2. Give a fraction from 0 to 1"),
        ({"sparsity": [0.5, -0.1]}, "sparsity is -0.1"),
        ({"sparsity": "half"}, "sparsity is 'half'. Give a number"),
        ({"sparsity": []}, "sparsity: values is"),
        ({"sparsity": None}, "'sparsity' is missing"),
        ({"sparsity": {"type": "linaer"}}, "sparsity: type: 'linaer' is unknown. Did you mean"),
        ({"sparsity": {"type": "linear", "init": 0}}, "sparsity: 'slope' is missing"),
        ({"sparsity": {"init": 0}}, "'type' is missing"),
        ({"sparsity": {"type": "cosine", "init": 1, "half_period": 0}}, "half_period is 0"),
        ({"algorithm": "rigel"}, "Did you mean 'RigL'"),
        ({"algoritm": "set"}, "Did you mean 'algorithm'"),
        ({"algorithm": "static", "sparsity": [0.1, 0.2]}, "Static keeps one mask"),
        ({"algorithm": "set", "drop_fraction": 3}, "drop_fraction is 3"),
        ({"updat": {}}, "Did you mean 'update'"),
        ({"update": 100}, "update is 100. Give {freq: 100}"),
        ({"update": {"freq": 0}}, "update: freq is 0"),
        ({"update": {"start": 5, "stop": 5}}, "update: stop is 5"),
        ({"update": {"freq": 2, "steps": [1]}}, "steps lists every update"),
        ({"param_filter": 3}, "param_filter is 3"),
    ],
)
def test_a_bad_setting_is_refused_by_its_key(keys, message):
    with pytest.raises(Error, match=message):
        sparse.configure({"algorithm": "gmp", "sparsity": 0.5} | keys)
