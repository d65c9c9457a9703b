"""Imports a model that a framework holds: a function, a Keras model or a PyTorch module."""

from typing import Any

from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error


def import_function(model: Any, example_inputs: Any = None) -> ModuleOp:
    """Inputs take the parameters' names. `trees.named_outputs` says how outputs are named."""
    if not callable(model):
        raise Error(
            f"a {type(model).__name__} is no model. Give an ONNX model, a JAX or TensorFlow "
            "function, a Keras model or a PyTorch module."
        )
    from frontends.jax_functions import import_jax

    return import_jax(model, example_inputs)
