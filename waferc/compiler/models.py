"""Chooses the frontend for a model."""

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from dialects.text import read_module
from wafer_model.errors import Error
from waferc.compiler.snapshot import is_snapshot, read_snapshot

_OTHER_FORMATS = {
    **dict.fromkeys(
        (".pt", ".pth", ".ckpt", ".safetensors"),
        "Load the module in Python and pass it to waferc.compile, or export it to ONNX.",
    ),
    **dict.fromkeys((".h5", ".hdf5"), "Load it in Keras, and save it as a .keras file."),
    ".pb": "For a SavedModel, name its folder.",
    ".py": "Pass its function or module to waferc.compile in Python.",
}


def _check_sizes(dims: Any, shapes: Any) -> None:
    def are_sizes(values: Any) -> bool:
        listed = isinstance(values, Iterable) and not isinstance(values, str)
        return listed and all(str(size).isdecimal() for size in values)

    if dims and not (isinstance(dims, Mapping) and are_sizes(dims.values())):
        raise Error("dims must map names to whole numbers, such as {'batch': 8}.")
    if shapes and not (isinstance(shapes, Mapping) and all(map(are_sizes, shapes.values()))):
        raise Error("shapes must map inputs to whole numbers, such as {'image': (1, 3, 224, 224)}.")


def _explain_unreadable(path: Path) -> None:
    """Raises a better error for a file that never was an ONNX model."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise Error(f"{path}: this is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if remedy := _OTHER_FORMATS.get(path.suffix.lower()):
        raise Error(f"{path}: waferc reads ONNX, .keras and SavedModel, and this is none. {remedy}")


def import_model(
    model: Any,
    example_inputs: Sequence[Any] | None,
    dims: Mapping[str, int] | None,
    shapes: Mapping[str, Sequence[int]] | None,
    bind: Mapping[str, Any] | None = None,
) -> ModuleOp:
    """A module of the caller's own, which passes may change."""
    _check_sizes(dims, shapes)
    if bind and not isinstance(bind, Mapping):
        raise Error("bind must map inputs to values, such as {'sr': 16000}.")
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path and not path.exists():
        raise Error(f"{path}: there is no such file. Check the path of the model.")
    suffix = path.suffix.lower() if path else ""
    if path and is_snapshot(path):
        model, path = read_snapshot(path).model(), None
    is_proto = "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto)
    if is_proto or (path and path.is_file() and suffix not in (".keras", ".mlir")):
        from frontends.onnx import import_onnx

        try:
            return import_onnx(path or cast(Any, model), dims, shapes, bind, example_inputs)
        except Error:
            if path:
                _explain_unreadable(path)
            raise
    if bind:
        raise Error("bind is for an ONNX model's inputs. Close over the value in your function.")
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
