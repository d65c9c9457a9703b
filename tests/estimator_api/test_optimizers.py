"""The optimizers and schedules of params.yaml, against optax's own and worked values."""

import numpy as np
import optax
import pytest

from estimator_api import Error, EstimatorSpec, get_variable
from estimator_api.optimizers import make_optimizer
from estimator_api.settings.schedules import make_schedule

LINEAR = {"scheduler": "linear", "initial_learning_rate": 1, "end_learning_rate": 0.2, "steps": 4}
EXPONENTIAL = {
    "scheduler": "Exponential",
    "initial_learning_rate": 1,
    "decay_steps": 2,
    "decay_rate": 0.25,
}
COSINE = {"scheduler": "Cosine", "initial_learning_rate": 2, "decay_steps": 3, "alpha": 0.2}
WARM_UP = [{"scheduler": "Constant", "learning_rate": 9, "steps": 2}, LINEAR]


@pytest.mark.parametrize(
    ("setting", "rates"),
    [
        ("1e-3", [0.001] * 2),
        (LINEAR, [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (LINEAR | {"cycle": True}, [1, 0.8, 0.6, 0.4, 0.2, 0.5, 0.4]),
        (LINEAR | {"scheduler": "Polynomial", "power": 2}, [1, 0.65, 0.4, 0.25, 0.2, 0.2]),
        (EXPONENTIAL, [1, 0.5, 0.25, 0.125]),
        (EXPONENTIAL | {"staircase": True}, [1, 1, 0.25, 0.25, 0.0625]),
        (
            {"scheduler": "PiecewiseConstant", "boundaries": [1, 2], "values": [3, 2, 1]},
            [3, 3, 2, 1],
        ),
        (COSINE, [2, 1.6, 0.8, 0.4, 0.4]),
        (WARM_UP, [9, 9, 1, 0.8]),
    ],
)
def test_schedules(setting, rates):
    np.testing.assert_allclose(
        make_schedule(setting)(np.arange(len(rates), dtype=float), np), rates
    )


def test_schedules_may_share_one_count():
    rates = make_schedule(WARM_UP, restart_each=False)(np.arange(4.0), np)
    np.testing.assert_allclose(rates, [9, 9, 0.6, 0.4])


OPTIMIZERS = {
    "sgd": ({"max_gradient_value": 0.3}, optax.chain(optax.clip(0.3), optax.sgd(0.1))),
    "momentum": (
        {"use_nesterov": True, "learning_rate": COSINE},
        optax.sgd(optax.cosine_decay_schedule(2, 3, 0.2), 0.9, nesterov=True),
    ),
    "adam": (
        {"grad_accum_steps": 2, "max_gradient_norm": 0.5, "beta2": 0.9},
        optax.MultiSteps(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1, b2=0.9)), 2),
    ),
    "adamw": (
        {"weight_decay_rate": 0.3, "exclude_from_weight_decay": ["bias"]},
        optax.adamw(0.1, weight_decay=0.3, mask={"kernel": True, "bias": False}),
    ),
    "rmsprop": ({"momentum": 0.5}, optax.rmsprop(0.1, momentum=0.5)),
}


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers_match_optax(small, assert_matches, kind, framework):
    settings, reference = OPTIMIZERS[kind]
    section = {"optimizer_type": kind, "learning_rate": 0.1} | settings
    weights = {"kernel": small.x[0], "bias": small.x[1]}
    gradients = [{"kernel": small.x[at], "bias": small.x[-at]} for at in range(2, 7)]

    def in_jax(features, mode):
        loss = sum((get_variable(name, (5,)) * x).sum() for name, x in features.items())
        return EstimatorSpec(mode, loss=loss, train_op=make_optimizer(section))

    def in_tensorflow(features, mode):
        from estimator_api.tf.optimizers import minimize

        terms = [tf.compat.v1.get_variable(name, (5,)) * x for name, x in features.items()]
        return EstimatorSpec(
            mode, loss=(loss := tf.reduce_sum(terms)), train_op=minimize(loss, section)
        )

    tf = pytest.importorskip(framework)
    model_fn = in_jax if framework == "jax" else in_tensorflow
    cs_ip = "local" if (kind, framework) == ("adam", "jax") else None
    estimator = small.estimator(model_fn=model_fn, warm=weights, framework=framework, cs_ip=cs_ip)
    estimator.train(lambda: gradients)
    slots = reference.init(weights)
    for gradient in gradients:
        changes, slots = reference.update(gradient, slots, weights)
        weights = optax.apply_updates(weights, changes)
    assert_matches(estimator, weights)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_gradient_norm": 1, "max_gradient_value": 1}, "both set"),
        ({"learning_rate": [0.1, LINEAR]}, "but the last needs `steps`"),
        ({"learning_rate": COSINE | {"scheduler": "cosin"}}, "Did you mean 'Cosine'"),
        ({"learning_rate": COSINE | {"decay_step": 1}}, "Did you mean 'decay_steps'"),
        ({"learning_rate": -1}, "learning_rate is -1"),
        ({"learningrate": 1}, "Did you mean 'learning_rate'"),
        ({"optimizer_type": "adan"}, "Did you mean 'adam'"),
        ({"beta1": 1}, "beta1 is 1"),
        ({"weight_decay_rate": 0.1}, "only adamw"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(Error, match=message):
        make_optimizer({"optimizer_type": "adam", "learning_rate": 0.1} | settings)
