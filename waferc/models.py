"""Chooses the frontend for a model."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from dialects.text import read_module
from wafer_model.errors import Error
from waferc.debug.snapshot import is_snapshot, read_snapshot


def import_model(
    model: Any,
    example_inputs: Sequence[Any] | None,
    dims: Mapping[str, int] | None,
    shapes: Mapping[str, Sequence[int]] | None,
) -> ModuleOp:
    """A module of the caller's own, which passes may change."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path and not path.exists():
        raise Error(f"{path}: there is no such file. Check the path of the model.")
    suffix = path.suffix.lower() if path else ""
    if path and is_snapshot(path):
        model, path = read_snapshot(path).model(), None
    is_proto = "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto)
    if is_proto or (path and path.is_file() and suffix not in (".keras", ".mlir")):
        from frontends.onnx import import_onnx

        return import_onnx(path or cast(Any, model), dims=dims, shapes=shapes)
    if (dims or shapes) and (isinstance(model, ModuleOp) or suffix == ".mlir"):
        raise Error(
            "dims and shapes do not apply to an nn module, whose sizes are fixed. Omit them."
        )
    if isinstance(model, ModuleOp):
        return model.clone()
    if path and suffix == ".mlir":
        return read_module(path)
    from frontends.functions import import_function

    return import_function(model, example_inputs, dims, shapes)
