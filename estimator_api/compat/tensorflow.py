"""Gives today's TensorFlow the parts that Estimator code expects of it."""

import functools
import importlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from estimator_api.compat import estimator, export, inputs
from estimator_api.storage import checkpoints, tensorflow_checkpoints
from frontends.extras import require

tf = require("tensorflow")
_READERS = (
    "NewCheckpointReader", "init_from_checkpoint", "list_variables", "load_checkpoint",
    "load_variable", "warm_start",
)  # fmt: skip


def extend() -> None:
    for root in ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2"):
        graft(f"{root}.estimator", estimator)
        graft(f"{root}.estimator.export", export)
        graft(f"{root}.estimator.inputs", inputs)
        train = importlib.import_module(root).train
        train.latest_checkpoint = latest_checkpoint
        train.get_checkpoint_state = get_checkpoint_state
        for name in _READERS:
            if hasattr(train, name):
                setattr(train, name, _reading_ours_too(getattr(train, name)))
    importlib.import_module("estimator_api.compat.keras").extend()


def graft(name: str, module: Any) -> None:
    """Makes a module importable under a name, and an attribute of that name's parent."""
    parent, _, last = name.rpartition(".")
    setattr(importlib.import_module(parent), last, module)
    sys.modules[name] = module


def get_checkpoint_state(checkpoint_dir: Any, latest_filename: str | None = None) -> Any:
    """Our checkpoints and TensorFlow's alike, each by a name that ends in its step."""
    paths = checkpoints.paths_in(Path(checkpoint_dir))
    if latest_filename or all(map(tensorflow_checkpoints.is_prefix, paths)):
        return _management().get_checkpoint_state(checkpoint_dir, latest_filename)
    names = [str(path).removesuffix(".safetensors") for path in paths]
    return _management().CheckpointState(
        model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
    )


def latest_checkpoint(checkpoint_dir: Any, latest_filename: str | None = None) -> str | None:
    state = get_checkpoint_state(checkpoint_dir, latest_filename)
    return state.model_checkpoint_path if state else None


def _management() -> Any:
    return require("tensorflow.python.checkpoint.checkpoint_management")


def _reading_ours_too(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if arguments:
            return read(_in_tensorflows_format(arguments[0]), *arguments[1:], **keywords)
        paths = {k: _in_tensorflows_format(x) for k, x in keywords.items() if k.startswith("ckpt")}
        return read(**keywords | paths)

    return call


def _in_tensorflows_format(path: Any) -> Any:
    named = latest_checkpoint(path) if Path(path).is_dir() else path
    file = Path(f"{str(named).removesuffix('.safetensors')}.safetensors")
    return _copy(file, file.stat().st_mtime_ns).name + "/model.ckpt" if file.is_file() else path


@functools.cache
def _copy(file: Path, written_at: int) -> tempfile.TemporaryDirectory[str]:
    """The cache keeps the folder until the process ends, since a graph reads it much later."""
    folder, variables = tempfile.TemporaryDirectory(), checkpoints.load(file).variables
    with require("tensorflow.python.eager.context").eager_mode():
        tf.raw_ops.SaveV2(
            prefix=f"{folder.name}/model.ckpt",
            tensor_names=list(variables),
            shape_and_slices=[""] * len(variables),
            tensors=list(map(tf.constant, variables.values())),
        )
    return folder
