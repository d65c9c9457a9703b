"""Imports a model that a framework holds: a function, a Keras model or a PyTorch module."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error
from frontends.extras import comes_from
from frontends.jax.functions import import_jax
from frontends.tensorflow import functions as tensorflow_functions
from frontends.tensorflow.files import import_saved
from frontends.tensorflow.keras import import_keras
from frontends.trees import named_leaves


def import_function(
    model: Any,
    example_inputs: Any = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> ModuleOp:
    """`model` may also be the path of a SavedModel or a .keras file.

    Inputs take the parameters' names; `trees.named_outputs` names the outputs. Without examples,
    `dims` and `shapes` pin what a TensorFlow or Keras model's own signature leaves open.
    """
    pins = tensorflow_functions.Pins(dims or {}, shapes or {})
    if isinstance(model, str | os.PathLike):
        return import_saved(Path(model), example_inputs, pins)
    if not callable(model):
        raise Error(
            f"a {type(model).__name__} is no model. Give an ONNX model, a JAX or TensorFlow "
            "function, a Keras model or a PyTorch module."
        )
    if (dims or shapes) and not comes_from(model, "keras", "tensorflow"):
        raise Error(
            "dims and shapes are for ONNX, TensorFlow and Keras models. Fix this one's sizes with "
            "example_inputs."
        )
    if comes_from(model, "keras"):
        return import_keras(model, example_inputs, pins)
    if comes_from(model, "torch"):
        from frontends.torch.modules import import_torch  # Imports PyTorch.

        return import_torch(model, example_inputs)
    if any(comes_from(x, "tensorflow") for x in [model, *named_leaves(example_inputs).values()]):
        return tensorflow_functions.import_tensorflow(model, example_inputs, pins)
    try:
        return import_jax(model, example_inputs)
    except Error as as_jax:
        # A plain Python function does not say which framework it calls.
        if "tensorflow" not in sys.modules or as_jax.__cause__ is None:
            raise
        try:
            return tensorflow_functions.import_tensorflow(model, example_inputs, pins)
        except Exception:
            raise as_jax from as_jax.__cause__
