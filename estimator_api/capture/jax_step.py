"""A JAX model_fn as one step: forward, backward and the optimizer's update."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer

from estimator_api.capture.steps import (
    GLOBAL_STEP,
    Arrays,
    BoundModel,
    Step,
    Variable,
    spec_outputs,
)
from estimator_api.capture.update_rules import UpdateRules, masked
from estimator_api.hooks import held_by
from estimator_api.loop.inputs import Batch
from estimator_api.loop.messages import describe_failure
from estimator_api.metrics import metric_outputs
from estimator_api.spec import EstimatorSpec, ModeKeys
from estimator_api.variables import Trace, get_global_step
from frontends.jax.functions import lower_jax
from frontends.stablehlo import Functions, narrowed
from frontends.trees import named_leaves, with_leaves
from wafer_model.errors import Error

OPTIMIZER = "optimizer"
Values = dict[str, Any]


class JaxStep(Step):
    def __init__(
        self, model: BoundModel, batch: Batch, mode: str, seed: int, rules: UpdateRules
    ) -> None:
        self._model, self._seed, self._rules = model, seed, rules
        self.batch, self.mode = batch, mode
        self._feeds = [_described(array) for array in self.feeds(batch).values()]
        jax.eval_shape(self._discover, *self._feeds)

    def _discover(self, *feeds: Any) -> None:
        trace = Trace(self._seed)
        self.spec, _ = self._forward(trace, feeds)
        self._constraints = trace.constraints
        self._watched = self._held_tensors(self.spec)
        self.variables, self._initializers = trace.declared, trace.initializers
        if self.mode != ModeKeys.TRAIN:
            return
        if not (hasattr(self.spec.train_op, "init") and hasattr(self.spec.train_op, "update")):
            kind = type(self.spec.train_op).__name__
            raise Error(f"its train_op is a {kind}. Give an optax optimizer: optax.adam(1e-3).")
        weights = {name: _described(v) for name, v in self.variables.items() if v.trainable}
        if not weights:
            raise Error("it has no trainable variable. Make its weights with get_variable.")
        self._slots = jax.eval_shape(self.spec.train_op.init, weights)
        for name, slot in named_leaves(self._slots, OPTIMIZER).items():
            self.variables[name] = Variable(slot.shape, slot.dtype, optimizer=True)

    def add_rule_variables(self) -> None:
        added = self._rules.add_variables(self.variables)
        self._initializers |= {name: value.copy for name, value in added.items()}

    def initialize(self, known: Arrays) -> Arrays:
        state = {
            name: known[name] if name in known else self._initializers[name]()
            for name in self.variables
            if name in known or name in self._initializers
        }
        return state if len(state) == len(self.variables) else self._initial_slots(state) | state

    def initial_values(self, names: Collection[str]) -> Arrays:
        return {name: self._initializers[name]() for name in names}

    def _initial_slots(self, state: Arrays) -> Arrays:
        # The optimizer may be built from traced values, so it is made afresh inside the trace.
        def initialize(weights: Values) -> Values:
            feeds = [jnp.zeros(feed.shape, feed.dtype) for feed in self._feeds]
            spec, _ = self._forward(Trace(self._seed), feeds)
            return named_leaves(spec.train_op.init(weights), OPTIMIZER)

        weights = {name: state[name] for name, v in self.variables.items() if v.trainable}
        return jax.device_get(jax.jit(initialize)(weights))

    def _forward(self, trace: Trace, feeds: Any) -> tuple[EstimatorSpec, Values]:
        tree = with_leaves(self.batch.tree, dict(zip(self.batch.feeds, feeds)))
        with trace.active(), self._rules.in_force(self.mode):
            get_global_step()
            spec = self._model(tree["features"], tree["labels"])
        outputs = spec_outputs(spec, self.mode)
        if self.mode != ModeKeys.PREDICT:
            outputs["loss"] = jnp.reshape(spec.loss, ())
            outputs |= metric_outputs(spec.eval_metric_ops or {})
        if self.mode == ModeKeys.TRAIN:
            outputs |= {f"summary/{name}": value for name, value in trace.summaries.items()}
        outputs |= {f"watched/{at}": x for at, x in enumerate(self._held_tensors(spec))}
        return spec, {name: jnp.asarray(value) for name, value in outputs.items()}

    def _held_tensors(self, spec: EstimatorSpec) -> list[Any]:
        return [x for x in held_by(spec.hooks(self.mode)) if isinstance(x, Tracer)]

    def _step(self, feeds: Any, state: Values) -> tuple[Values, Values]:
        """The outputs, and the variables' new values."""
        try:
            if self.mode == ModeKeys.TRAIN:
                return self._train(feeds, state)
            trace = Trace(self._seed, state)
            outputs = self._forward(trace, feeds)[1]
            return outputs, {name: trace.updates[name] for name in trace.carried}
        except Exception as error:
            raise Error(describe_failure("model_fn", error)) from error

    def _train(self, feeds: Any, state: Values) -> tuple[Values, Values]:
        optimizers = []

        def loss(weights: Values) -> tuple[Any, tuple[Values, Values]]:
            trace = Trace(self._seed, state | weights)
            spec, outputs = self._forward(trace, feeds)
            optimizers.append(spec.train_op)
            return outputs["loss"], (outputs, trace.updates)

        weights = {name: state[name] for name, v in self.variables.items() if v.trainable}
        value, backward, (outputs, written) = jax.vjp(loss, weights, has_aux=True)
        dense = self._gradients(backward, value, state)
        weights = {name: written.get(name, x) for name, x in weights.items()}
        slots = with_leaves(self._slots, state, OPTIMIZER)
        with jax.named_scope(OPTIMIZER):
            gradients = {name: masked(name, x, state, jnp) for name, x in dense.items()}
            optimizer = optax.with_extra_args_support(optimizers[-1])
            changes, slots = optimizer.update(gradients, slots, weights, value=outputs["loss"])
            moved: Any = optax.apply_updates(weights, changes)
            moved |= {name: keep(moved[name]) for name, keep in self._constraints.items()}
            written |= {GLOBAL_STEP: state[GLOBAL_STEP] + 1}
            written |= moved | named_leaves(slots, OPTIMIZER)
            written = {name: jnp.asarray(x, state[name].dtype) for name, x in written.items()}
            summaries, written = self._rules.finish(
                self.variables, state, written, list(dense.items()), jnp
            )
        return outputs | {name: jnp.asarray(x) for name, x in summaries.items()}, written

    def _gradients(self, backward: Callable[[Any], Any], loss: Any, state: Values) -> Values:
        """The backward pass runs on scaled values, and the scale is taken out at its end."""
        if not jnp.issubdtype(loss.dtype, jnp.floating):
            raise Error(f"its loss is {loss.dtype}, which has no gradient. Give a float.")
        if self._rules.scaling is None:
            return backward(jnp.ones_like(loss))[0]
        with jax.named_scope(OPTIMIZER):
            scale = self._rules.scaling.scale(state, jnp)
        (scaled,) = backward(jnp.asarray(scale, loss.dtype))
        with jax.named_scope(OPTIMIZER):
            inverse = 1 / scale
            return {name: (x * inverse).astype(x.dtype) for name, x in scaled.items()}

    def lower(self) -> tuple[Functions, list[str], list[str]]:
        names: list[list[str]] = []

        def flat(*arguments: Any) -> list[Any]:
            feeds, state = arguments[: len(self._feeds)], arguments[len(self._feeds) :]
            outputs, written = self._step(feeds, dict(zip(self.variables, state)))
            written = {name: written[name] for name in self.variables if name in written}
            names[:] = list(outputs), list(written)
            return [*outputs.values(), *written.values()]

        functions = lower_jax(flat, [*self._feeds, *map(_described, self.variables.values())])
        return functions, names[0], names[1]

    def host_runner(self, state: Arrays, device: str | None) -> "_HostRunner":
        return _HostRunner(self, {name: state[name] for name in self.variables}, device)

    def output_of(self, fetch: Any) -> str | None:
        return next((f"watched/{at}" for at, x in enumerate(self._watched) if x is fetch), None)

    def feeds(self, batch: Batch, fed: Arrays | None = None) -> Arrays:
        return {name: narrowed(array, name) for name, array in batch.feeds.items()}


class _HostRunner:
    def __init__(self, step: JaxStep, state: Arrays, device: str | None) -> None:
        self._function, self._device = jax.jit(step._step), _jax_device(device)
        self._state: Values = {}
        self.set_state(state)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        # A GPU would otherwise round float32 products to fewer bits than the wafer does.
        with jax.default_matmul_precision("highest"):
            outputs, written = self._function(list(feeds.values()), self._state)
        self._state |= written
        return jax.device_get(outputs)

    def get_state(self) -> Arrays:
        return jax.device_get(self._state)

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._state |= jax.device_put(dict(state), self._device)


def _jax_device(kind: str | None) -> Any:
    try:
        return jax.devices(kind)[0]
    except RuntimeError:
        raise Error(
            f"device: JAX finds no {kind}. Install a JAX build for it, such as jax[cuda], or "
            "choose the device cpu."
        ) from None


def _described(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)
