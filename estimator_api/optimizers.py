"""The `optimizer` section of params.yaml, as an optax optimizer."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
import pydantic
from pydantic import NonNegativeFloat, PositiveInt

from estimator_api.capture.loss_scaling import LossScaling, loss_scaling_of
from estimator_api.capture.update_rules import require_scaling
from estimator_api.loop.messages import log
from estimator_api.params import Section, checked
from estimator_api.settings.schedules import Schedule, make_schedule
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word

_KINDS = ("sgd", "momentum", "adam", "adamw", "rmsprop")
# Keys of the Model Zoo's params files.
_SYNONYMS = {
    "beta_1": "beta1",
    "beta_2": "beta2",
    "rmsprop_decay": "rho",
    "rmsprop_momentum": "momentum",
}
_SUMMARY_KEYS = ("log_summaries", "log_grads", "log_hists", "ws_summary")
_Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]


class OptimizerSettings(LossScaling):
    optimizer_type: str = "adam"
    learning_rate: Any
    disable_lr_steps_reset: bool = False
    # 0.9 for the momentum optimizer and 0 for rmsprop, unless given.
    momentum: _Fraction | None = None
    use_nesterov: bool = False
    beta1: _Fraction = 0.9
    beta2: _Fraction = 0.999
    use_bias_correction: bool = True
    rho: _Fraction = 0.9
    epsilon: NonNegativeFloat = 1e-8
    weight_decay_rate: NonNegativeFloat = 0.01
    exclude_from_weight_decay: list[re.Pattern[str]] = pydantic.Field(default_factory=list)
    grad_accum_steps: PositiveInt = 1
    max_gradient_norm: NonNegativeFloat = 0.0
    max_gradient_value: NonNegativeFloat = 0.0

    @property
    def schedule(self) -> Schedule:
        return make_schedule(self.learning_rate, not self.disable_lr_steps_reset)

    def decays(self, variable: str) -> bool:
        return not any(pattern.search(variable) for pattern in self.exclude_from_weight_decay)

    def decay_mask(self, weights: Any) -> dict[str, bool]:
        return {name: self.decays(name) for name in weights}


def _in_our_words(section: Any) -> Any:
    if not isinstance(section, Mapping):
        return section
    if asked := [key for key in _SUMMARY_KEYS if section.get(key)]:
        log.warning("optimizer: %s is not used. Record summaries in model_fn.", ", ".join(asked))
    ours = Section({_SYNONYMS.get(k, k): x for k, x in section.items() if k not in _SUMMARY_KEYS})
    ours.place = getattr(section, "place", "optimizer")
    return ours


def read_optimizer(section: Mapping[str, Any]) -> OptimizerSettings:
    settings = checked(OptimizerSettings, _in_our_words(section), "optimizer")
    kinds = {kind: kind for kind in _KINDS}
    settings.optimizer_type = chosen_word(settings.optimizer_type, kinds, "optimizer_type")
    if settings.max_gradient_norm and settings.max_gradient_value:
        raise Error("optimizer: max_gradient_norm and max_gradient_value are both set. Keep one.")
    if section.get("weight_decay_rate") and settings.optimizer_type != "adamw":
        raise Error("optimizer: only adamw has weight_decay_rate. Choose it, or remove the key.")
    if settings.momentum is None:
        settings.momentum = 0.9 if settings.optimizer_type == "momentum" else 0.0
    make_schedule(settings.learning_rate)
    if loss_scaling_of(section):
        require_scaling()
    return settings


def _uncorrected_adam(beta1: float, beta2: float, epsilon: float) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(beta1, beta2, epsilon)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        new: Any = adam.update(updates, state)[1]
        return jax.tree.map(lambda mu, nu: mu / (jnp.sqrt(nu) + epsilon), new.mu, new.nu), new

    return optax.GradientTransformation(adam.init, update)


def make_optimizer(section: Mapping[str, Any]) -> optax.GradientTransformation:
    """A JAX model_fn's `train_op`. Schedules count updates, not accumulated batches."""
    settings = read_optimizer(section)
    kind, schedule = settings.optimizer_type, settings.schedule
    stages = {}
    if settings.max_gradient_norm:
        stages["clip"] = optax.clip_by_global_norm(settings.max_gradient_norm)
    if settings.max_gradient_value:
        stages["clip"] = optax.clip(settings.max_gradient_value)
    if kind in ("adam", "adamw"):
        adam = optax.scale_by_adam if settings.use_bias_correction else _uncorrected_adam
        stages["adam"] = adam(settings.beta1, settings.beta2, settings.epsilon)
    if kind == "adamw":
        stages["decay"] = optax.add_decayed_weights(settings.weight_decay_rate, settings.decay_mask)
    if kind == "rmsprop":
        stages["rms"] = optax.scale_by_rms(settings.rho, settings.epsilon)
    if settings.momentum and kind not in ("adam", "adamw"):
        stages["momentum"] = optax.trace(settings.momentum, settings.use_nesterov)
    stages["rate"] = optax.scale_by_schedule(lambda count: -schedule(jnp.float32(count), jnp))
    # Named stages keep the slots' names when clipping is turned on or off between runs.
    optimizer = optax.named_chain(*stages.items())
    if settings.grad_accum_steps > 1:
        return optax.MultiSteps(optimizer, settings.grad_accum_steps).gradient_transformation()
    return optimizer
