"""TensorFlow functions to StableHLO, and on to the nn dialect."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error, first_lines
from frontends.extras import require
from frontends.stablehlo import Functions, Signature, import_stablehlo, read_text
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
        return import_concrete(function, example_inputs, pins)
    plain = getattr(function, "python_function", function)
    specs = getattr(function, "input_signature", None) if example_inputs is None else None
    bound = bind_examples(plain, specs or example_inputs)
    open_specs = {name: x for name, x in bound.leaves.items() if isinstance(x, tf.TensorSpec)}
    examples = bound.leaves | pins.examples(open_specs)
    return import_call(lambda inputs: bound.call(function, inputs), examples)


def import_concrete(function: Any, example_inputs: Any, pins: Pins) -> ModuleOp:
    positional, keywords = function.structured_input_signature
    specs = {getattr(x, "name", None) or f"input_{at}": x for at, x in enumerate(positional)}
    return import_call(
        lambda inputs: function(*map(inputs.get, specs), **{key: inputs[key] for key in keywords}),
        examples_for(specs | keywords, example_inputs, pins),
    )


def examples_for(specs: Mapping[str, Any], examples: Any, pins: Pins) -> dict[str, Any]:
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


def import_call(call: Callable[[dict[str, Any]], Any], examples: Mapping[str, Any]) -> ModuleOp:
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
