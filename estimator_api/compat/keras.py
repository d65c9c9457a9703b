"""Keras 2 as `tf.keras`, with the mixed precision of TensorFlow 2.2."""

import os
import sys
from types import ModuleType
from typing import Any

from estimator_api.compat.tensorflow import graft, tf
from estimator_api.loop.messages import log
from frontends.extras import require
from wafer_model.errors import Error

keras = require("tf_keras")
_precision = keras.mixed_precision
# Importing a submodule through each of these makes a copy of it.
_ROOTS = ("tensorflow.keras", "tf_keras.api._v1.keras", "tf_keras.api._v2.keras")


class Policy(_precision.Policy):
    """Only `Model.compile` ever acted on `loss_scale`, so a model_fn scales no more than it did."""

    def __init__(self, name: str, loss_scale: Any = "auto") -> None:
        super().__init__(name)
        automatic = "dynamic" if name == "mixed_float16" else None
        self.loss_scale = automatic if loss_scale == "auto" else loss_scale


class LossScaleOptimizer(_precision.LossScaleOptimizer):
    def __init__(self, optimizer: Any, loss_scale: Any) -> None:
        scale = tf.compat.v1.mixed_precision.experimental
        if loss_scale == "dynamic":
            super().__init__(optimizer)
        elif type(loss_scale) is scale.DynamicLossScale and loss_scale.multiplier == 2:
            first, period = loss_scale.initial_loss_scale, loss_scale.increment_period
            super().__init__(optimizer, True, first, period)
        elif isinstance(loss_scale, int | float | scale.FixedLossScale):
            fixed = getattr(loss_scale, "_loss_scale_value", loss_scale)
            super().__init__(optimizer, False, fixed)
        else:
            raise Error(
                f"LossScaleOptimizer: {loss_scale!r} is not supported. Give a number or 'dynamic', "
                "or use tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer."
            )


def extend() -> None:
    if "tensorflow.keras" not in sys.modules and os.environ["TF_USE_LEGACY_KERAS"] == "1":
        # TensorFlow may have been imported before that was set.
        graft("tensorflow.keras", require("tf_keras.api._v2.keras"))
    if not tf.keras.layers.Layer.__module__.startswith("tf_keras."):
        log.warning(
            "tf.keras is Keras 3, where old code expects Keras 2. Call compat.install() before "
            "importing it, and leave TF_USE_LEGACY_KERAS unset."
        )
        return
    experimental: Any = ModuleType("experimental")
    experimental.Policy, experimental.LossScaleOptimizer = Policy, LossScaleOptimizer
    experimental.set_policy = _precision.set_global_policy
    experimental.global_policy = _precision.global_policy
    experimental.get_layer_policy = lambda layer: layer._dtype_policy
    experimental.__path__ = []
    for root in _ROOTS:
        graft(f"{root}.mixed_precision.experimental", experimental)
        # Today's optimizers lack `get_updates` and `decay`.
        optimizers = require(f"{root}.optimizers")
        for name, old in vars(optimizers.legacy).items():
            if isinstance(old, type):
                setattr(optimizers, name, old)
    graft("tensorflow.python.keras.mixed_precision.experimental", experimental)
    for name in ("policy", "loss_scale_optimizer"):
        graft(f"tensorflow.python.keras.mixed_precision.experimental.{name}", experimental)
    # It would advise a GPU for 16-bit arithmetic.
    require(
        "tf_keras.src.mixed_precision.device_compatibility_check"
    )._logged_compatibility_check = True
    keras.initializers.Initializer._warn_reuse = _draw_afresh
    for name in ("dtype_policy", "variable_dtype", "compute_dtype"):
        for module in ("base_layer", "base_layer_v1"):
            _let_assign(require(f"tf_keras.src.engine.{module}").Layer, name)


def _draw_afresh(initializer: Any) -> None:
    """An initializer with no seed gave new values at each call, so layers could share one."""
    if getattr(initializer, "seed", None) is None:
        generator = require("tf_keras.src.backend").RandomGenerator
        initializer._random_generator = generator(rng_type=generator.RNG_STATELESS)


def _let_assign(layer: type, name: str) -> None:
    """These were no attributes of a layer then, so old layers made their own from the policy."""
    if read := vars(layer).get(name):

        def assign(self: Any, value: Any) -> None:
            if value != read.fget(self):
                raise Error(
                    f"{self.name}: {name} follows from the layer's policy, and cannot become "
                    f"{value!r}. Pass dtype=... to the layer, or rename your attribute."
                )

        setattr(layer, name, read.setter(assign))
