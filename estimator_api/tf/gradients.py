"""Scales and masks the gradients that a TensorFlow model_fn takes, whatever its optimizer."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from estimator_api.capture.steps import Variable
from estimator_api.capture.update_rules import UpdateRules, masked
from estimator_api.sparse.masks import mask_name
from estimator_api.tf.graph import ancestors, callers, tf
from frontends.extras import comes_from, require

_symbolic = require("tensorflow.python.ops.gradients_util")
_SCALING_OPTIMIZER = tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer
# A smaller factor on a loss is more likely a weight than a loss scale.
_SMALLEST_SCALE = 128

ARRAY_FUNCTIONS = SimpleNamespace(
    sum=lambda x: tf.reduce_sum(tf.cast(x, tf.float32)),
    isfinite=tf.math.is_finite,
    **{name: getattr(tf, name) for name in ("where", "minimum", "maximum", "zeros_like")},
)


class GradientTaps:
    """The scale and the masks enter the graph as placeholders, which the step fills from state."""

    def __init__(self, graph: Any, rules: UpdateRules) -> None:
        self._graph, self._rules = graph, rules
        self._scale: Any = None
        self._masks: dict[str, Any] = {}
        # Each weight's name, and its gradient with the scale taken out and no mask applied.
        self.gradients: list[tuple[str, Any]] = []
        self._targets: list[Any] = []
        self._by_scaling_optimizer = False

    def model_scales(self, loss: Any) -> bool:
        """Whether the model takes its gradients from a scaled copy of the loss that it reports."""
        reported = set(ancestors([loss.op], controls=False))
        products = [op for y in self._targets if (op := _uncast(y).op).type == "Mul"]
        factors = [x for op in products if op not in reported for x in op.inputs]
        return self._by_scaling_optimizer or any(map(self._is_scale, factors))

    def _is_scale(self, factor: Any) -> bool:
        source = _uncast(factor).op
        if source.type == "ReadVariableOp":
            return "scale" in source.inputs[0].op.name.lower()
        value = tf.get_static_value(_uncast(factor))
        if value is None or np.ndim(value) or not self._rules.scaling:
            return False
        return value >= _SMALLEST_SCALE or value == self._rules.scaling.loss_scaling_factor

    @property
    def placeholders(self) -> list[Any]:
        return [*self._masks.values(), *([] if self._scale is None else [self._scale])]

    def given(self, state: Mapping[str, Any], rules: UpdateRules) -> dict[str, Any]:
        values = {mask.name: state[name] for name, mask in self._masks.items()}
        if self._scale is not None:
            scale = rules.scaling.scale(state, ARRAY_FUNCTIONS) if rules.scaling else 1.0
            values[self._scale.name] = tf.convert_to_tensor(scale, tf.float32)
        return values

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Every optimizer gets its gradients from one of these two functions."""
        if self._rules.scaling:
            self._scale = tf.compat.v1.placeholder(tf.float32, [], "loss_scale_in")
        of_graph, of_tape = _symbolic._GradientsHelper, tf.GradientTape.gradient

        def from_graph(ys: Any, xs: Any, grad_ys: Any = None, *more: Any, **named: Any) -> Any:
            return self._tap(lambda seeds: of_graph(ys, xs, seeds, *more, **named), ys, xs, grad_ys)

        def from_tape(
            tape: Any,
            target: Any,
            sources: Any,
            output_gradients: Any = None,
            *more: Any,
            **named: Any,
        ) -> Any:
            def take(seeds: Any) -> Any:
                return of_tape(tape, target, sources, seeds, *more, **named)

            return self._tap(take, target, sources, output_gradients)

        with (
            patch.object(_symbolic, "_GradientsHelper", from_graph),
            patch.object(tf.GradientTape, "gradient", from_tape),
        ):
            yield

    def _tap(self, take: Callable[[Any], Any], targets: Any, sources: Any, seeds: Any) -> Any:
        # The gradient of a loop or a branch is taken in a graph of its own, and is scaled already.
        if tf.compat.v1.get_default_graph() is not self._graph:
            return take(seeds)
        weights = [_weight(source) for source in tf.nest.flatten(sources)]
        if all(weight is None for weight in weights):
            return take(seeds)
        if self._scale is not None:
            targets = tf.nest.flatten(targets)
            self._targets += filter(tf.is_symbolic_tensor, targets)
            self._by_scaling_optimizer |= _called_by(_SCALING_OPTIMIZER)
            seeds = [None] * len(targets) if seeds is None else tf.nest.flatten(seeds)
            seeds = [
                (tf.ones_like(y) if seed is None else seed) * tf.cast(self._scale, y.dtype)
                for y, seed in zip(targets, seeds)
            ]
        found = take(seeds)
        for weight, gradient in zip(weights, tf.nest.flatten(found)):
            if weight is not None and gradient is not None:
                self._graph.lookups.note(weight.op.name, gradient)
        if not self._rules:
            return found
        with tf.name_scope("optimizer/"):
            results = list(map(self._restored, weights, tf.nest.flatten(found)))
        return tf.nest.pack_sequence_as(found, results)

    def _restored(self, weight: Any, gradient: Any) -> Any:
        if gradient is None:
            return None
        gradient = tf.convert_to_tensor(gradient)
        if self._scale is not None:
            gradient *= tf.cast(1 / self._scale, gradient.dtype)
        if weight is None:
            return gradient
        name, group = weight.op.name, self._rules.sparsity
        self.gradients.append((name, gradient))
        dtype = np.dtype(weight.dtype.as_numpy_dtype)
        variable = Variable(tuple(weight.shape), dtype, weight.trainable)
        if group and group.algorithm_for(name, variable) and mask_name(name) not in self._masks:
            self._masks[mask_name(name)] = tf.compat.v1.placeholder(tf.bool, weight.shape)
        return masked(name, gradient, self._masks, ARRAY_FUNCTIONS)


def _uncast(tensor: Any) -> Any:
    while tensor.op.type in ("Cast", "Identity"):
        tensor = tensor.op.inputs[0]
    return tensor


def _called_by(kind: type) -> bool:
    return any(isinstance(frame.f_locals.get("self"), kind) for frame in callers())


def _weight(source: Any) -> Any:
    source = source.value if comes_from(source, "keras") else source
    return source if isinstance(source, tf.Variable) else None
