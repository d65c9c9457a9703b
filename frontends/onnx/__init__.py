"""ONNX to the nn dialect."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto
from xdsl.dialects.builtin import ModuleOp

from frontends.onnx.boundary import Pins, import_model
from frontends.onnx.loading import load

__all__ = ["import_onnx", "inputs_to_bind"]


def import_onnx(
    model: str | Path | ModelProto,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    bound: Mapping[str, Any] | None = None,
    examples: Any = None,
    no_weights: bool = False,
) -> ModuleOp:
    """`dims` and `shapes`, or else `examples`, pin the inputs' sizes; `bound` makes them constants.

    With `no_weights`, external data is read only where it may decide the model's structure.
    Only an unreadable file raises. Any other fault becomes an `nn.problem` in the module.
    """
    source = dataclasses.replace(load(model), no_weights=no_weights)
    if examples is not None and not dims and not shapes:
        shapes = _open_shapes(source.model, examples, bound or {})
    return import_model(source, Pins(dims or {}, shapes or {}, bound or {})).b.module


def _open_shapes(
    model: ModelProto, examples: Any, bound: Collection[str]
) -> dict[str, Sequence[int]]:
    """The shapes of the examples, given by name or in order, whose inputs have an open size."""
    weights = {tensor.name for tensor in model.graph.initializer} | set(bound)
    inputs = {x.name: x.type.tensor_type for x in model.graph.input if x.name not in weights}
    if not isinstance(examples, Mapping):
        examples = dict(zip(inputs, examples if isinstance(examples, tuple | list) else [examples]))
    return {
        name: np.shape(examples[name])
        for name, kind in inputs.items()
        if name in examples
        and (not kind.HasField("shape") or any(dim.dim_value <= 0 for dim in kind.shape.dim))
    }


def inputs_to_bind(model: str | Path | ModelProto, feeds: Mapping[str, np.ndarray]) -> list[str]:
    """The inputs whose values the import needs, such as a Reshape's target shape."""
    source = load(model)
    bound: dict[str, np.ndarray] = {}
    while True:
        shapes = {name: feed.shape for name, feed in feeds.items() if name not in bound}
        needed = import_model(source, Pins({}, shapes, bound)).needed_inputs & set(shapes)
        if not needed:
            return [name for name in feeds if name in bound]
        bound |= {name: feeds[name] for name in needed}
