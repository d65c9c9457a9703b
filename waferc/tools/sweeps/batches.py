"""Imports one model at several batch sizes."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import ValidationError
from passes.analysis.validate import model_problems
from passes.partition.replicas import batch_of
from wafer_model.errors import Error
from waferc.compiler.models import import_model


def _batch_name(model: Any) -> str | None:
    """What the model calls the first dimension of its first input, if it leaves that open."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if isinstance(model, ModuleOp) or (path and (path.suffix == ".mlir" or not path.exists())):
        return None
    is_proto = "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto)
    if not is_proto and not (path and path.is_file() and path.suffix.lower() != ".keras"):
        from frontends.tensorflow.functions import BATCH

        return BATCH
    from frontends.onnx.loading import load

    graph = load(path or cast(Any, model)).model.graph
    weights = {tensor.name for tensor in graph.initializer}
    shapes = (
        value.type.tensor_type.shape.dim for value in graph.input if value.name not in weights
    )
    return next((shape[0].dim_param or None for shape in shapes if shape), None)


def _resized(shapes: Sequence[Sequence[int]], batch: int) -> list[tuple[int, ...]]:
    """Inputs with as many rows as the first one hold the batch."""
    rows = next((shape[0] for shape in shapes if shape), None)
    return [(batch, *s[1:]) if s and s[0] == rows else tuple(s) for s in shapes]


def _resized_examples(examples: Any, batch: int) -> Any:
    import jax

    leaves, tree = jax.tree.flatten(examples)
    shapes = [tuple(getattr(leaf, "shape", ())) for leaf in leaves]
    return tree.unflatten(
        leaf if new == old else leaf[np.arange(batch) % len(leaf)]
        for leaf, old, new in zip(leaves, shapes, _resized(shapes, batch))
    )


@dataclass(frozen=True)
class BatchImporter:
    """A model, and what pins its sizes other than the batch."""

    model: Any
    example_inputs: Sequence[Any] | None
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    allow_host: bool
    bind: Mapping[str, Any] | None = None

    def imported(self, batch: int | None) -> ModuleOp:
        """Raises what no precision, mode or target could mend. None keeps the model's own batch."""
        examples, dims, shapes = self.example_inputs, dict(self.dims), self.shapes
        if batch and examples is not None:
            examples = _resized_examples(examples, batch)
        elif batch:
            name = _batch_name(self.model)
            dims |= {name: batch} if name else {}
            shapes = dict(zip(shapes, _resized(list(shapes.values()), batch)))
        module = import_model(self.model, examples, dims, shapes, self.bind)
        if problems := model_problems(module, self.allow_host):
            raise ValidationError(problems)
        if batch and batch_of(module) != batch:
            raise Error(
                f"batch {batch}: the model's first input has a fixed batch of {batch_of(module)}. "
                "Export it with an open first dimension, or leave out --batch."
            )
        return module
