"""Scales and masks the gradients that a TensorFlow model_fn takes, whatever its optimizer."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from estimator_api.capture.steps import Variable
from estimator_api.capture.update_rules import UpdateRules, masked
from estimator_api.sparse.masks import mask_name
from estimator_api.tf.graph import tf
from frontends.extras import comes_from, require

_symbolic = require("tensorflow.python.ops.gradients_util")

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

    @property
    def placeholders(self) -> list[Any]:
        return [*self._masks.values(), *([] if self._scale is None else [self._scale])]

    def given(self, state: Mapping[str, Any]) -> dict[str, Any]:
        values = {mask.op.name: state[name] for name, mask in self._masks.items()}
        if scaling := self._rules.scaling:
            scale = scaling.scale(state, ARRAY_FUNCTIONS)
            values[self._scale.op.name] = tf.convert_to_tensor(scale, tf.float32)
        return values

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Every optimizer gets its gradients from one of these two functions."""
        if not self._rules:
            yield
            return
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

        _symbolic._GradientsHelper, tf.GradientTape.gradient = from_graph, from_tape
        try:
            yield
        finally:
            _symbolic._GradientsHelper, tf.GradientTape.gradient = of_graph, of_tape

    def _tap(self, take: Callable[[Any], Any], targets: Any, sources: Any, seeds: Any) -> Any:
        # The gradient of a loop or a branch is taken in a graph of its own, and is scaled already.
        if tf.compat.v1.get_default_graph() is not self._graph:
            return take(seeds)
        weights = [_weight(source) for source in tf.nest.flatten(sources)]
        if all(weight is None for weight in weights):
            return take(seeds)
        if self._scale is not None:
            targets = tf.nest.flatten(targets)
            seeds = [None] * len(targets) if seeds is None else tf.nest.flatten(seeds)
            seeds = [
                (tf.ones_like(y) if seed is None else seed) * tf.cast(self._scale, y.dtype)
                for y, seed in zip(targets, seeds)
            ]
        found = take(seeds)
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


def _weight(source: Any) -> Any:
    source = source.value if comes_from(source, "keras") else source
    return source if isinstance(source, tf.Variable) else None
