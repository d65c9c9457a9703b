"""The graph that a TensorFlow model_fn builds, with stable names and dense gradients."""

import contextlib
import functools
import inspect
import random
from collections.abc import Iterable, Iterator
from typing import Any

import networkx
import numpy as np

from frontends.extras import require

tf = require("tensorflow")
_gradients = require("tensorflow.python.framework.ops")._gradient_registry
_keras_state = require("keras.src.backend.common.global_state")

# Writes that each training step makes, whether or not the train_op depends on them.
STEP_UPDATES = "estimator_step_updates"
_LOOKUPS = ("ResourceGather", "GatherV2")
# What Keras remembers of the layers and the random numbers made so far.
_KERAS_HISTORY = ("object_name_uids", "global_seed_generator")


class ModelGraph(tf.Graph):
    """Names a Keras layer's scope after the layer, where a graph would number each entry."""

    def __init__(self) -> None:
        super().__init__()
        self.made_by_keras: set[str] = set()

    def name_scope(self, name: str | None) -> Any:
        entered = _keras_state.get_global_attribute("name_scope_stack")
        outer = self.get_name_scope()
        if entered and name == entered[-1].name and outer.rpartition("/")[2] != name:
            # The closing slash enters a scope again, under its exact name.
            name = f"{outer}/{name}/".lstrip("/")
        return super().name_scope(name)

    @contextlib.contextmanager
    def capturing(self, seed: int) -> Iterator[None]:
        with (
            self.as_default(),
            _dense_gradients(),
            tf.variable_creator_scope(self._create_variable),
            _fresh_keras(seed),
            _for_xla(),
        ):
            yield

    def _create_variable(self, create: Any, **arguments: Any) -> Any:
        # TensorFlow takes the XLA context for a loop, from which no initial value may come.
        initial, dtype = arguments["initial_value"], arguments.get("dtype")
        arguments["initial_value"] = lambda: tf.identity(
            tf.convert_to_tensor(initial() if callable(initial) else initial, dtype)
        )
        variable, frame = create(**arguments), inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras.")):
                self.made_by_keras.add(variable.op.name)
                break
        return variable


@contextlib.contextmanager
def _dense_gradients() -> Iterator[None]:
    """Optimizers handle a sparse gradient with shapes that depend on data.

    A GradientTape ignores a graph's gradient_override_map, so this swaps the registered functions.
    """
    entries = _gradients._registry
    sparse = {lookup: entries[lookup] for lookup in _LOOKUPS}
    for lookup, entry in sparse.items():
        entries[lookup] = entry | {"type": functools.partial(_dense_gradient, entry["type"])}
    try:
        yield
    finally:
        entries.update(sparse)


def _dense_gradient(sparse: Any, op: Any, gradient: Any) -> list[Any]:
    table, *rest = sparse(op, gradient)
    return [tf.convert_to_tensor(table), *rest]


@contextlib.contextmanager
def _for_xla() -> Iterator[None]:
    """Gives the lists that a loop keeps for its gradient a fixed length."""
    context = require("tensorflow.python.ops.control_flow_ops").XLAControlFlowContext()
    context.Enter()
    try:
        yield
    finally:
        context.Exit()


@contextlib.contextmanager
def _fresh_keras(seed: int) -> Iterator[None]:
    """Layers get the same names and weights in each capture; the user's own state comes back."""
    tracker = vars(_keras_state.GLOBAL_STATE_TRACKER)
    before, python_state, numpy_state = dict(tracker), random.getstate(), np.random.get_state()
    for name in _KERAS_HISTORY:
        tracker.pop(name, None)
    require("keras").utils.set_random_seed(seed)
    try:
        yield
    finally:
        tracker.clear()
        tracker.update(before)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def ancestors(ops: Iterable[Any], controls: bool = True) -> list[Any]:
    """The ops and all that they need, in the order that they were made, as far as needs allow.

    The gradient of a loop adds inputs to the loop after it is made.
    """
    needs, waiting = networkx.DiGraph(), list(ops)
    needs.add_nodes_from(waiting)
    while waiting:
        op = waiting.pop()
        for source in [tensor.op for tensor in op.inputs] + (op.control_inputs if controls else []):
            waiting += [] if source in needs else [source]
            needs.add_edge(source, op)
    first_use: dict[Any, int] = {}
    for op in reversed(list(networkx.topological_sort(needs))):
        first_use[op] = min([op._id, *(first_use[user] for user in needs.successors(op))])
    return list(networkx.lexicographical_topological_sort(needs, first_use.__getitem__))
