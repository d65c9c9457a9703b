"""Chooses the frontend for a model."""

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.text import read_module
from frontends.arguments import drop_values, hold_arguments
from frontends.extras import comes_from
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
    weights: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    no_weights: bool | None = False,
) -> ModuleOp:
    """A module of the caller's own, which passes may change."""
    weights = [weights] if isinstance(weights, str) else weights or ()
    if not isinstance(weights, Set | Sequence) or not _are_names(weights):
        raise Error("weights must list arguments by name, such as ['params'].")
    if state and not (isinstance(state, Mapping) and _are_names([*state, *state.values()])):
        raise Error("state must map arguments to results by name, such as {'cache': 'output_1'}.")
    module = _import(model, example_inputs, dims, shapes, bind, bool(no_weights))
    if weights or state:
        hold_arguments(module, _named_examples(model, module, example_inputs), weights, state or {})
    if no_weights:
        drop_values(module)
    return module


def _are_names(names: Iterable[Any]) -> bool:
    return all(isinstance(name, str) for name in names)


def _named_examples(model: Any, module: ModuleOp, examples: Any) -> Mapping[str, Any]:
    """Each example under the name of the input that it stands for."""
    from frontends.trees import bind_examples, named_leaves

    if examples is None:
        return {}
    names_its_inputs = comes_from(model, "keras") or hasattr(model, "structured_input_signature")
    if callable(model) and not names_its_inputs:
        return bind_examples(getattr(model, "forward", model), examples).leaves
    if isinstance(examples, Mapping):
        return examples
    names = (op.record.name for op in module.ops if isinstance(op, nn.InputOp))
    return dict(zip(names, named_leaves(examples).values()))


def _import(
    model: Any,
    example_inputs: Sequence[Any] | None,
    dims: Mapping[str, int] | None,
    shapes: Mapping[str, Sequence[int]] | None,
    bind: Mapping[str, Any] | None,
    no_weights: bool,
) -> ModuleOp:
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
            return import_onnx(
                path or cast(Any, model), dims, shapes, bind, example_inputs, no_weights
            )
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
