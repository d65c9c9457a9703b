"""The graph that a TensorFlow model_fn builds, with stable names and the meaning of eager code."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any
from unittest.mock import patch

import networkx
import numpy as np

from estimator_api.capture.calling import call_with
from estimator_api.tf.equality import elementwise_equality
from estimator_api.tf.lookups import Lookups
from frontends.extras import require

tf = require("tensorflow")
eagerly = require("tensorflow.python.eager.context").eager_mode
_accesses = require("tensorflow.python.framework.auto_control_deps_utils")
_keras_state = require("keras.src.backend.common.global_state")

# Writes that each training step makes, whether or not the train_op depends on them.
STEP_UPDATES = "estimator_step_updates"
_KERAS = ("keras.", "tf_keras.")
# What Keras remembers of the layers and the random numbers made so far.
_KERAS_HISTORY = ("object_name_uids", "global_seed_generator")


class ModelGraph(tf.Graph):
    """Names a Keras layer's scope after the layer, where a graph would number each entry."""

    def __init__(self) -> None:
        super().__init__()
        self.made_by_keras: set[str] = set()
        # Variables of Keras and of tf.Variable, as opposed to tf.compat.v1's.
        self.eager_style: set[str] = set()
        # Each op that writes a variable, and who made it: a layer, an optimizer, setup or the user.
        self.authors: dict[Any, str] = {}
        self.lookups = Lookups()
        # Branches and loop bodies inherit this, and then run their writes in order.
        self._add_control_dependencies = True

    def _create_op_internal(self, *arguments: Any, **keywords: Any) -> Any:
        op = super()._create_op_internal(*arguments, **keywords)
        if writes(op) and (author := _author()):
            self.authors[op] = author
        return op

    def name_scope(self, name: str | None) -> Any:
        entered = _keras_state.get_global_attribute("name_scope_stack")
        outer = self.get_name_scope()
        if entered and name == entered[-1].name and outer.rpartition("/")[2] != name:
            # The closing slash enters a scope again, under its exact name.
            name = f"{outer}/{name}/".lstrip("/")
        return super().name_scope(name)

    @contextlib.contextmanager
    def capturing(self, seed: int) -> Iterator[None]:
        with self.building(), self.lookups.installed(), _fresh_keras(seed), _for_xla():
            yield

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Also for hooks, which add to the graph after model_fn."""
        # disable_v2_behavior() would bring back variables and branches that XLA cannot compile.
        variables = require("tensorflow.python.ops.resource_variables_toggle")
        branches = require("tensorflow.python.ops.control_flow_util")
        with (
            self.as_default(),
            patch.object(variables, "_DEFAULT_USE_RESOURCE", True),
            patch.object(branches, "ENABLE_CONTROL_FLOW_V2", True),
            tf.variable_creator_scope(self._create_variable),
            elementwise_equality(),
            _eager_tensors_as_constants(),
        ):
            yield

    def _create_variable(self, create: Any, **arguments: Any) -> Any:
        if tf.executing_eagerly():
            return create(**arguments)
        # TensorFlow takes the XLA context for a loop, from which no initial value may come.
        initial, dtype = arguments["initial_value"], arguments.get("dtype")
        arguments["initial_value"] = lambda: tf.identity(
            tf.convert_to_tensor(initial() if callable(initial) else initial, dtype)
        )
        in_keras = [frame for frame in callers() if _module(frame).startswith(_KERAS)]
        if in_keras and not arguments.get("constraint"):
            # Keras 3 keeps it on its own wrapper, which v1.trainable_variables() does not give.
            arguments["constraint"] = getattr(in_keras[0].f_locals.get("self"), "_constraint", None)
        variable = create(**arguments)
        if in_keras:
            self.made_by_keras.add(variable.op.name)
        if in_keras or "use_resource" not in arguments:
            self.eager_style.add(variable.op.name)
        return variable


def callers() -> Iterator[FrameType]:
    """Innermost first, as far as the estimator's call of model_fn."""
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and _module(frame) != call_with.__module__:
        yield frame


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _author() -> str | None:
    """None for the writes of an initializer or a Saver, which no step makes."""
    calls = [(_module(frame), frame.f_code.co_name) for frame in callers()]
    if any(name == "_create_variable" or ".training.saving." in module for module, name in calls):
        return None
    keras = [(module, name) for module, name in calls if module.startswith(_KERAS)]
    if any(name in ("set_weights", "load_weights", "build", "build_wrapper") for _, name in keras):
        return "setup"
    if any(".optimizers." in module for module, _ in keras):
        return "optimizer"
    layers = (".layers.layer", ".base_layer", ".seed_generator")
    return "layer" if any(part in module for module, _ in keras for part in layers) else "user"


def writes(op: Any) -> list[str]:
    """The variables that an op may change."""
    if not any(tensor.dtype == tf.resource for tensor in op.inputs):
        return []
    _, written = _accesses.get_read_write_resource_inputs(op)
    return [x.op.name for x in op.inputs if x.op.type == "VarHandleOp" and x in written]


def _eager_tensors_as_constants() -> contextlib.AbstractContextManager[Any]:
    """As in a tf.function. A model built outside holds some, such as a regularizer's factor."""
    kind = require("tensorflow.python.framework.ops")._EagerTensorBase
    convert = kind.__tf_tensor__

    def as_constant(tensor: Any, dtype: Any = None, name: str | None = None) -> Any:
        if tf.executing_eagerly() or tensor.dtype in (tf.resource, tf.variant):
            return convert(tensor, dtype, name)
        return tf.convert_to_tensor(tf.constant(tensor.numpy()), dtype, name=name)

    return patch.object(kind, "__tf_tensor__", as_constant)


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


def ancestors(
    ops: Iterable[Any], controls: bool = True, stop_at: Callable[[Any], bool] = lambda _: False
) -> list[Any]:
    """The ops and all that they need, in the order that they were made, as far as needs allow.

    The gradient of a loop adds inputs to the loop after it is made. `stop_at` is asked of each
    input tensor and each control input.
    """
    needs, waiting = networkx.DiGraph(), list(ops)
    needs.add_nodes_from(waiting)
    while waiting:
        op = waiting.pop()
        inputs = [*op.inputs, *(op.control_inputs if controls else ())]
        for source in [getattr(x, "op", x) for x in inputs if not stop_at(x)]:
            waiting += [] if source in needs else [source]
            needs.add_edge(source, op)
    first_use: dict[Any, int] = {}
    for op in reversed(list(networkx.topological_sort(needs))):
        first_use[op] = min([op._id, *(first_use[user] for user in needs.successors(op))])
    return list(networkx.lexicographical_topological_sort(needs, first_use.__getitem__))
