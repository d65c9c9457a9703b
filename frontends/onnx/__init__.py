"""ONNX to the nn dialect."""

from collections.abc import Mapping, Sequence
from pathlib import Path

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
    bound: Mapping[str, np.ndarray] | None = None,
) -> ModuleOp:
    """`dims` and `shapes` pin the inputs' sizes, and `bound` turns inputs into constants.

    Only an unreadable file raises. Any other fault becomes an `nn.problem` in the module.
    """
    return import_model(load(model), Pins(dims or {}, shapes or {}, bound or {})).b.module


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
