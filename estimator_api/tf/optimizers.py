"""The `optimizer` section of params.yaml, as a TensorFlow train_op."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from estimator_api.optimizers import OptimizerSettings, read_optimizer
from estimator_api.tf.graph import tf
from wafer_model.errors import Error

_ARRAY_FUNCTIONS = SimpleNamespace(
    full_like=lambda x, value: tf.fill(x.shape, float(value)),
    **{name: getattr(tf, name) for name in ("where", "minimum", "maximum", "floor", "exp", "cos")},
)


def minimize(loss: Any, section: Mapping[str, Any]) -> Any:
    """Trains every trainable variable with the arithmetic of `make_optimizer`."""
    settings, weights = read_optimizer(section), tf.compat.v1.trainable_variables()
    pairs = [pair for pair in zip(weights, tf.gradients(loss, weights)) if pair[1] is not None]
    if not pairs:
        raise Error("minimize: the loss depends on no trainable variable. Check the model.")
    with tf.name_scope("optimizer"):
        update = _Update(settings)
        gradients = _clipped(settings, [update.accumulated(*pair) for pair in pairs])
        for (weight, _), gradient in zip(pairs, gradients):
            update.move(weight, gradient)
        return tf.group(update.writes)


def _clipped(settings: OptimizerSettings, gradients: list[Any]) -> list[Any]:
    if most := settings.max_gradient_norm:
        scale = most / tf.maximum(tf.linalg.global_norm(gradients), most)
        return [gradient * scale for gradient in gradients]
    if most := settings.max_gradient_value:
        return [tf.clip_by_value(gradient, -most, most) for gradient in gradients]
    return gradients


class _Update:
    """One step's writes. While gradients accumulate, all but their sums keep their values."""

    def __init__(self, settings: OptimizerSettings) -> None:
        self._settings, self._period = settings, settings.grad_accum_steps
        self.writes: list[Any] = []
        batches = tf.Variable(0, trainable=False, name="count")
        seen = batches.read_value()
        self.writes.append(batches.assign(seen + 1))
        self._due = tf.equal(seen % self._period, self._period - 1)
        self._count = tf.cast(seen // self._period, tf.float32)
        self._rate = settings.schedule(self._count, _ARRAY_FUNCTIONS)

    def _slot(self, name: str, weight: Any) -> Any:
        zeros = tf.zeros(weight.shape, weight.dtype)
        return tf.Variable(zeros, trainable=False, name=f"{name}/{weight.op.name}")

    def _write(self, variable: Any, value: Any) -> Any:
        kept = tf.where(self._due, value, variable) if self._period > 1 else value
        self.writes.append(variable.assign(kept))
        return value

    def _average(self, name: str, weight: Any, value: Any, decay: float) -> Any:
        slot = self._slot(name, weight)
        return self._write(slot, decay * slot + (1 - decay) * value)

    def accumulated(self, weight: Any, gradient: Any) -> Any:
        gradient = tf.convert_to_tensor(gradient)
        if self._period == 1:
            return gradient
        slot = self._slot("sum", weight)
        total = slot + gradient
        self.writes.append(slot.assign(tf.where(self._due, tf.zeros_like(total), total)))
        return total / self._period

    def move(self, weight: Any, gradient: Any) -> None:
        settings, direction = self._settings, gradient
        kind, epsilon = settings.optimizer_type, settings.epsilon
        if kind in ("adam", "adamw"):
            first = self._average("mu", weight, gradient, settings.beta1)
            second = self._average("nu", weight, tf.square(gradient), settings.beta2)
            if settings.use_bias_correction:
                first /= 1 - settings.beta1 ** (self._count + 1)
                second /= 1 - settings.beta2 ** (self._count + 1)
            direction = first / (tf.sqrt(second) + epsilon)
        if kind == "adamw" and settings.decays(weight.op.name):
            direction += settings.weight_decay_rate * weight
        if kind == "rmsprop":
            square = self._average("nu", weight, tf.square(gradient), settings.rho)
            direction = gradient * tf.math.rsqrt(square + epsilon)
        if settings.momentum and kind not in ("adam", "adamw"):
            slot = self._slot("momentum", weight)
            velocity = self._write(slot, direction + settings.momentum * slot)
            direction = (
                direction + settings.momentum * velocity if settings.use_nesterov else velocity
            )
        moved = weight - self._rate * direction
        self._write(weight, weight.constraint(moved) if weight.constraint else moved)
