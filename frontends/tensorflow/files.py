"""SavedModels and .keras files."""

from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error, first_lines
from frontends.extras import require
from frontends.tensorflow.functions import Pins, import_concrete
from frontends.tensorflow.keras import import_keras


def import_saved(path: Path, example_inputs: Any, pins: Pins) -> ModuleOp:
    """A SavedModel's folder, or a .keras file."""
    if not path.exists():
        raise Error(f"{path}: no such file or folder. Check the path.")
    if path.is_dir() and not any(path.glob("saved_model.pb*")):
        raise Error(f"{path}: it holds no saved_model.pb. Give a SavedModel's folder.")
    load = require("tensorflow").saved_model.load if path.is_dir() else _load_keras
    try:
        loaded = load(str(path))
    except Error:
        raise
    except Exception as error:
        raise Error(f"{path}: cannot be loaded: {first_lines(error)} Save it again.") from error
    if not path.is_dir():
        return import_keras(loaded, example_inputs, pins)
    signatures = dict(loaded.signatures)
    if "serving_default" in signatures or len(signatures) == 1:
        function = signatures.get("serving_default") or next(iter(signatures.values()))
        return import_concrete(function, example_inputs, pins)
    raise Error(
        f"{path}: it has no serving_default signature. Save it with one, or load it and compile "
        "one of its functions."
    )


def _load_keras(path: str) -> Any:
    return require("keras").saving.load_model(path, compile=False, safe_mode=True)
