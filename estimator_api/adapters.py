"""Models of other libraries, called inside a model_fn so that the estimator trains them.

Each makes the model's weights variables, under their own names and the current variable scope.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimator_api.capture.calling import after_model_fn
from estimator_api.torch_adapter import apply_torch as apply_torch
from estimator_api.variables import (
    carry_variable,
    constrain_variable,
    get_variable,
    get_variable_tree,
    in_jax_model_fn,
    next_random_key,
    set_variable,
)
from frontends.extras import require
from frontends.tensorflow.keras import recurrent_states
from frontends.trees import named_leaves, with_leaves
from wafer_model.errors import Error


def apply_flax(module: Any, *inputs: Any, **options: Any) -> Any:
    """Calls a Linen or NNX module in a JAX model_fn. Dropout and batch statistics just work."""
    if isinstance(module, require("flax.nnx").Module):
        return _apply_nnx(module, inputs, options)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)

    def initialize(key: jax.Array) -> Any:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return module.init(key, *zeros, **options)

    variables = get_variable_tree(initialize, lambda path: path.startswith("params/"))
    changing = [collection for collection in variables if collection != "params"]
    # Linen falls back on the stream "params" for dropout and any other.
    keys = {"params": next_random_key()}
    result, changed = module.apply(variables, *inputs, rngs=keys, mutable=changing, **options)
    for name, value in named_leaves(changed).items():
        set_variable(name, value)
    return result


def _apply_nnx(module: Any, inputs: Any, options: dict[str, Any]) -> Any:
    nnx = require("flax.nnx")
    layout, weights, keys, counts, others = nnx.split(
        module, nnx.Param, nnx.RngKey, nnx.RngCount, ...
    )

    def variables(state: Any, trainable: bool) -> Any:
        tree = nnx.to_pure_dict(state)
        named = {
            name: get_variable(name, initializer=value, trainable=trainable)
            for name, value in named_leaves(tree).items()
        }
        return jax.tree.unflatten(
            jax.tree.structure(state), jax.tree.leaves(with_leaves(tree, named))
        )

    keys = jax.tree.map(lambda key: jax.random.split(next_random_key(), key.shape), keys)
    parts = variables(weights, True), keys, counts, variables(others, False)
    copy = nnx.merge(layout, *parts, copy=True)
    result = copy(*inputs, **options)
    changed = nnx.split(copy, nnx.Param, nnx.RngState, ...)[-1]
    for name, value in named_leaves(nnx.to_pure_dict(changed)).items():
        set_variable(name, value)
    return result


def apply_keras(model: Any, inputs: Any, training: bool = False) -> Any:
    """Calls a built Keras 3 model, starting from its weights and leaving them as they are.

    The model_fn is in the framework that Keras runs on: TensorFlow, or JAX. Until it returns,
    `model.losses` holds this call's added losses.
    """
    keras = require("keras")
    backend = keras.backend.backend()
    if backend != ("jax" if in_jax_model_fn() else "tensorflow"):
        raise Error(f"Keras runs on {backend}. Write model_fn in that, or set KERAS_BACKEND.")
    if not model.built:
        raise Error(f"{model.name} has no weights yet. Call it once, or give it an Input.")
    make, write = (_jax_variable, carry_variable) if backend == "jax" else _tensorflow_variables()
    names: dict[int, str] = {}
    variables = [
        *model.trainable_variables,
        *model.non_trainable_variables,
        *recurrent_states(model),
    ]
    for variable in variables:
        repeated = variable.path in names.values()
        names[id(variable)] = f"{variable.path}_{len(names)}" if repeated else variable.path
    trained = set(map(id, model.trainable_variables))
    values = [make(names[id(x)], x, id(x) in trained) for x in variables]
    # Not `stateless_call`, which passes over masks, activity losses and writes to weights.
    with _scope(keras, list(zip(variables, values))) as scope:
        given = [scope.get_current_value(variable) for variable in variables]
        model._losses_override = []
        result = model(inputs, training=training)
        losses = model.losses
    for variable, old in zip(variables, given):
        if (new := scope.get_current_value(variable)) is not old:
            write(names[id(variable)], new)
    model._losses_override = losses
    after_model_fn(lambda: setattr(model, "_losses_override", []))
    return result


def _scope(keras: Any, values: list[tuple[Any, Any]]) -> Any:
    class Scope(keras.StatelessScope):
        def add_update(self, update: tuple[Any, Any]) -> None:
            """As with a real assignment, a gradient reaches the variable and not its new value."""
            variable, value = update
            value, old = keras.ops.stop_gradient(value), self.get_current_value(variable)
            if variable.trainable and old is not None:
                value += old - keras.ops.stop_gradient(old)
            super().add_update((variable, value))

    return Scope(values, collect_losses=True)


def _jax_variable(name: str, variable: Any, trainable: bool) -> Any:
    value = get_variable(name, initializer=np.asarray(variable.value), trainable=trainable)
    if trainable and variable.constraint:
        constrain_variable(name, variable.constraint)
    return value


def _tensorflow_variables() -> tuple[Callable[..., Any], Callable[[str, Any], None]]:
    from estimator_api.tf.graph import STEP_UPDATES, eagerly, tf  # Imports TensorFlow.

    v1, made = tf.compat.v1, {}

    def make(name: str, variable: Any, trainable: bool) -> Any:
        with eagerly():
            value = variable.numpy()
        with v1.variable_scope(v1.get_variable_scope(), reuse=v1.AUTO_REUSE):
            made[name] = v1.get_variable(
                name, None, value.dtype, value, trainable=trainable, constraint=variable.constraint
            )
        return made[name].read_value()

    return make, lambda name, value: v1.add_to_collection(STEP_UPDATES, made[name].assign(value).op)


def apply_onnx(
    model: Any, inputs: Any, training: bool = False, trainable: str = ".*"
) -> dict[str, jax.Array]:
    """Calls an ONNX file or ModelProto in a JAX model_fn, and gives its outputs by name.

    `inputs` is a dict, a sequence or one array. Weights whose names start with a match of
    `trainable` are trained. In `training`, batch norm uses and tracks the batch's statistics.
    """
    from frontends.jax.from_onnx import OnnxFunction  # Loads onnx.

    source = Path(model) if isinstance(model, os.PathLike) else model
    function = OnnxFunction(source, inputs, training)
    weights = {
        name: get_variable(
            name,
            initializer=value,
            trainable=bool(re.match(trainable, name)) and name not in function.statistics,
        )
        for name, value in function.weights.items()
    }
    outputs, statistics = function(inputs, weights)
    for name, value in statistics.items():
        set_variable(name, value)
    return outputs
