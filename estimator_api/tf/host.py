"""What TensorFlow itself runs on the host: steps, initializers and a host_call's metrics."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from estimator_api.capture.steps import Arrays, apply
from estimator_api.metrics import metric_outputs
from estimator_api.tf.graph import ModelGraph, eagerly, tf, writes
from estimator_api.tf.metrics import read_metrics
from frontends.tensorflow.functions import xla_refusal
from wafer_model.errors import Error

v1 = tf.compat.v1


class HostRunner:
    def __init__(
        self, function: Any, outputs: list[str], state: Arrays, device: str | None
    ) -> None:
        has_gpu = bool(tf.config.list_physical_devices("GPU"))
        if device == "gpu" and not has_gpu:
            raise Error(
                "device: TensorFlow finds no gpu. Install a build for it, such as "
                "tensorflow[and-cuda], or choose the device cpu."
            )
        self._device = "GPU" if has_gpu and device != "cpu" else "CPU"
        self._function, self._outputs = function, outputs
        with eagerly(), tf.device(self._device):
            self._state = {name: tf.Variable(value) for name, value in state.items()}

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        try:
            with eagerly(), tf.device(self._device):
                results = self._function(*map(tf.constant, feeds.values()), *self._state.values())
        except tf.errors.InvalidArgumentError as error:
            raise xla_refusal(error) from error
        return {name: np.asarray(result) for name, result in zip(self._outputs, results)}

    def get_state(self) -> Arrays:
        with eagerly():
            return {name: np.array(variable.numpy()) for name, variable in self._state.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        with eagerly():
            for name, value in state.items():
                self._state[name].assign(value)


def host_session(graph: Any, variables: Mapping[str, Any], known: Arrays, feeds: Any = None) -> Any:
    """A session in which the variables have their known values, or else their initial ones."""
    session = v1.Session(graph=graph)
    given = {v.initializer.inputs[1]: known[name] for name, v in variables.items() if name in known}
    session.run(
        [variable.initializer for variable in variables.values()], {**(feeds or {}), **given}
    )
    return session


class MetricsOnHost:
    """Calls a host_call on arrays, or in a graph if it uses TensorFlow's or Keras's metrics."""

    def __init__(self) -> None:
        self._in_graph: Callable[[Any], Mapping[str, Any]] | None = None

    def call(self, function: Callable[..., Any], arguments: Any) -> Mapping[str, Any]:
        if self._in_graph is None:
            with contextlib.suppress(_NeedsGraph), eagerly():
                return _call_on_arrays(function, arguments)
            self._in_graph = _build(function, arguments)
        return self._in_graph(arguments)


class _NeedsGraph(Exception):
    pass


def _call_on_arrays(function: Callable[..., Any], arguments: Any) -> Mapping[str, Any]:
    try:
        metrics = apply(function, arguments)
    except Exception:
        # Graph code fails on arrays in many ways. Any other mistake will show again in the graph.
        raise _NeedsGraph from None
    if not isinstance(metrics, Mapping):
        return {}
    if any(hasattr(x, "result") or type(x) in (tuple, list) for x in metrics.values()):
        raise _NeedsGraph
    return metric_outputs(jax.tree.map(np.asarray, dict(metrics)))


def _build(function: Callable[..., Any], arguments: Any) -> Callable[[Any], Mapping[str, Any]]:
    graph = ModelGraph()
    with graph.capturing(0):
        feeds = jax.tree.map(
            lambda x: v1.placeholder(x.dtype, [None, *x.shape[1:]][: x.ndim]), arguments
        )
        found = apply(function, jax.tree.map(lambda x: x, feeds))  # It may edit its dicts.
        if isinstance(found, tuple | list):
            found = {f"elem_{at}": metric for at, metric in enumerate(found)}
        metrics = read_metrics(found if isinstance(found, Mapping) else {})
        variables = {v.op.name: v for v in v1.global_variables() + v1.local_variables()}
    setup = {variable.initializer for variable in variables.values()}
    updates = metrics.updates + [
        op
        for op in graph.get_operations()
        if metrics.variables.intersection(writes(op)) and op not in setup
    ]
    session = host_session(graph, variables, {})

    def run(arguments: Any) -> Mapping[str, Any]:
        given = dict(zip(jax.tree.leaves(feeds), jax.tree.leaves(arguments)))
        session.run(updates, given)
        return session.run(metrics.running | metrics.means, given)

    return run
