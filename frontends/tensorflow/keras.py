"""Keras models, on its TensorFlow or its JAX backend."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error
from frontends.arguments import keep_as_state
from frontends.extras import require
from frontends.jax.functions import import_jax
from frontends.stablehlo import narrowed
from frontends.tensorflow.functions import Pins, examples_for, import_call
from frontends.trees import bind_examples, named_outputs


def recurrent_states(model: Any) -> list[Any]:
    """The variables of a Keras model's stateful layers, which it lists among no weights."""
    keras = require("keras")
    layers = [x for x in model._flatten_layers() if isinstance(x, keras.layers.RNN) and x.stateful]
    return keras.tree.flatten([layer.states or [] for layer in layers])


def import_keras(model: Any, example_inputs: Any, pins: Pins) -> ModuleOp:
    """Inference. Inputs take the names of the model's `Input` layers, if it has them."""
    keras = require("keras")
    symbols = getattr(model, "inputs", None) if model.built else None
    if symbols:
        specs = {symbol._keras_history.operation.name: symbol for symbol in symbols}
        examples = examples_for(specs, example_inputs, pins)
        # A Sequential model keeps the nesting of its inputs in the model that it wraps.
        nesting = (getattr(model, "_functional", None) or model).input

        def call(inputs: dict[str, Any]) -> Any:
            packed = keras.tree.pack_sequence_as(nesting, [inputs[name] for name in specs])
            return model(packed, training=False)
    else:
        bound = bind_examples(model.call, example_inputs)
        examples = bound.leaves
        bound.call(model, examples)  # Makes the weights, if they are not made yet.

        def call(inputs: dict[str, Any]) -> Any:
            return bound.call(model, inputs, training=False)

    states = {f"{x.path}_{at}": x for at, x in enumerate(recurrent_states(model))}
    if not states:
        return _on_keras_backend(call, examples)

    def with_states(inputs: dict[str, Any]) -> Any:
        with keras.StatelessScope([(x, inputs[name]) for name, x in states.items()]) as scope:
            results = named_outputs(call({name: inputs[name] for name in examples}))
        return OrderedDict(
            results | {name: scope.get_current_value(x) for name, x in states.items()}
        )

    first = {name: narrowed(x.numpy(), name) for name, x in states.items()}
    module = _on_keras_backend(with_states, examples | first)
    keep_as_state(module, {name: name for name in first}, first)
    return module


def _on_keras_backend(call: Callable[[dict[str, Any]], Any], examples: dict[str, Any]) -> ModuleOp:
    backend = require("keras").backend.backend()
    if backend == "jax":
        return import_jax(lambda **inputs: call(inputs), examples)
    if backend != "tensorflow":
        raise Error(f"Keras runs on {backend}. Set KERAS_BACKEND to tensorflow or jax.")
    return import_call(call, examples)
