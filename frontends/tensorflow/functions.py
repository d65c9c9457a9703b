"""TensorFlow functions, SavedModels and Keras models to StableHLO, and on to the nn dialect."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error, first_lines
from frontends.arguments import keep_as_state
from frontends.extras import require
from frontends.jax.functions import import_jax
from frontends.stablehlo import Functions, Signature, import_stablehlo, narrowed, read_text
from frontends.trees import bind_examples, named_outputs

BATCH = "batch"


@dataclass(frozen=True)
class Pins:
    """Sizes for a signature that leaves some open. An open first dimension is named `batch`."""

    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]

    def examples(self, specs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        for name in self.shapes.keys() - specs.keys():
            raise Error(f"{name}: the model has no such input. Its inputs are {', '.join(specs)}.")
        for name in self.dims.keys() - {BATCH}:
            raise Error(f"{name}: the model's only named dimension is {BATCH}. Use --shape.")
        return {name: self._example(name, spec) for name, spec in specs.items()}

    def _example(self, name: str, spec: Any) -> np.ndarray:
        shape: list[Any] = list(self.shapes.get(name) or spec.shape)
        if shape and shape[0] is None:
            shape[0] = self.dims.get(BATCH)
        if None in shape:
            raise Error(
                f"{name}: its shape {shape} has an open size. Pin it with --dim {BATCH}=N or "
                f"--shape {name}=AxB, or pass example_inputs."
            )
        return np.zeros(np.array(shape, int), getattr(spec.dtype, "name", spec.dtype))


def lower_tensorflow(function: Any, arguments: Sequence[Any], extra: int = 0) -> Functions:
    """`function` is compiled with XLA. It captures `extra` tensors, which follow `arguments`."""
    tf = require("tensorflow")
    try:
        text = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    except (tf.errors.OpError, ValueError) as error:
        raise xla_refusal(error) from error
    functions = read_text(text)
    if len(functions["main"].arguments) != len(arguments) + extra:
        raise Error(
            "the model uses the value of an input or a variable as a shape, an axis or a count. "
            "Make that value a Python number."
        )
    return functions


def xla_refusal(error: Exception) -> Error:
    text = " ".join(str(error).split())
    if found := re.search(r"unsupported operations when.*?: (\w+) \(No registered", text):
        node = re.search(r"\{\{node (\S+)\}\}", text[found.end() :])
        return Error(
            f"{node[1] if node else 'the model'}: XLA cannot compile the TensorFlow op {found[1]}. "
            "Remove it from the model, or do that work in the input pipeline."
        )
    return Error(f"TensorFlow cannot compile the model with XLA: {text[:400]}")


def import_tensorflow(function: Any, example_inputs: Any, pins: Pins) -> ModuleOp:
    """For a tf.function, a concrete function, or anything callable on tf.Tensors."""
    tf = require("tensorflow")
    if hasattr(function, "structured_input_signature"):
        return _import_concrete(function, example_inputs, pins)
    plain = getattr(function, "python_function", function)
    specs = getattr(function, "input_signature", None) if example_inputs is None else None
    bound = bind_examples(plain, specs or example_inputs)
    open_specs = {name: x for name, x in bound.leaves.items() if isinstance(x, tf.TensorSpec)}
    examples = bound.leaves | pins.examples(open_specs)
    return _import(lambda inputs: bound.call(function, inputs), examples)


def _import_concrete(function: Any, example_inputs: Any, pins: Pins) -> ModuleOp:
    positional, keywords = function.structured_input_signature
    specs = {getattr(x, "name", None) or f"input_{at}": x for at, x in enumerate(positional)}
    return _import(
        lambda inputs: function(*map(inputs.get, specs), **{key: inputs[key] for key in keywords}),
        _examples_for(specs | keywords, example_inputs, pins),
    )


def _examples_for(specs: Mapping[str, Any], examples: Any, pins: Pins) -> dict[str, Any]:
    """Examples for a model that knows its inputs' names and types."""
    if examples is None:
        return pins.examples(specs)
    if isinstance(examples, tuple | list) and len(examples) == 1:
        examples = examples[0]
    by_name = isinstance(examples, Mapping)
    leaves = list(examples.values()) if by_name else jax.tree.leaves(examples)
    if len(leaves) != len(specs) or (by_name and examples.keys() != specs.keys()):
        raise Error(f"example_inputs: the model takes {', '.join(specs)}. Give one for each.")
    named = examples if by_name else dict(zip(specs, leaves))
    return {
        name: np.asarray(named[name], getattr(spec.dtype, "name", spec.dtype))
        for name, spec in specs.items()
    }


def _import(call: Callable[[dict[str, Any]], Any], examples: Mapping[str, Any]) -> ModuleOp:
    tf = require("tensorflow")
    outputs: list[str] = []

    @tf.function(jit_compile=True, autograph=False)
    def flat(*leaves: Any) -> list[Any]:
        results = named_outputs(call(dict(zip(examples, leaves))))
        outputs[:] = results
        return list(results.values())

    try:
        arguments = [tf.constant(example) for example in examples.values()]
        concrete = flat.get_concrete_function(*arguments)
    except (TypeError, ValueError, tf.errors.OpError) as error:
        cause = str(error).strip().splitlines()[-1] if "in user code" in str(error) else error
        raise Error(
            f"TensorFlow cannot trace the model: {first_lines(cause, 4)}\nMake it work under "
            "tf.function with these example_inputs."
        ) from error
    if not outputs:
        raise Error("the model returns no tensors. Return the results to compute.")
    weights = _captured(concrete, set(examples))
    functions = lower_tensorflow(flat, arguments, len(weights))
    if len(functions["main"].returned) > len(outputs):
        raise Error(
            "the model assigns to a variable. Call it with training=False, or train it with "
            "CerebrasEstimator."
        )
    return import_stablehlo(functions, Signature(list(examples), outputs, weights))


def _captured(concrete: Any, taken: set[str]) -> dict[str, np.ndarray]:
    variables = {id(variable.handle): variable for variable in concrete.variables}
    weights: dict[str, np.ndarray] = {}
    for tensor in concrete.captured_inputs:
        variable = variables.get(id(tensor))
        if variable is None and tensor.dtype.name == "resource":
            raise Error("the model uses a lookup table. Do the lookup in the input pipeline.")
        name = "constant" if variable is None else variable.name.partition(":")[0]
        if name in weights or name in taken:
            name = f"{name}_{len(weights)}"
        weights[name] = (tensor if variable is None else variable).numpy()
    return weights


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
        examples = _examples_for(specs, example_inputs, pins)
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
    return _import(call, examples)


def import_saved(path: Path, example_inputs: Any, pins: Pins) -> ModuleOp:
    """A SavedModel's folder, or a .keras file."""
    if not path.exists():
        raise Error(f"{path}: no such file or folder. Check the path.")
    if path.is_dir() and not any(path.glob("saved_model.pb*")):
        raise Error(f"{path}: it holds no saved_model.pb. Give a SavedModel's folder.")
    load = require("tensorflow").saved_model.load if path.is_dir() else _load_keras
    try:
        loaded = load(str(path))
    except Error:
        raise
    except Exception as error:
        raise Error(f"{path}: cannot be loaded: {first_lines(error)} Save it again.") from error
    if not path.is_dir():
        return import_keras(loaded, example_inputs, pins)
    signatures = dict(loaded.signatures)
    if "serving_default" in signatures or len(signatures) == 1:
        function = signatures.get("serving_default") or next(iter(signatures.values()))
        return _import_concrete(function, example_inputs, pins)
    raise Error(
        f"{path}: it has no serving_default signature. Save it with one, or load it and compile "
        "one of its functions."
    )


def _load_keras(path: str) -> Any:
    return require("keras").saving.load_model(path, compile=False, safe_mode=True)
