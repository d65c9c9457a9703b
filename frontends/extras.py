"""Imports the frameworks that are optional."""

import importlib
import os
from typing import Any

from dialects.diagnostics import Error

_EXTRA_OF = {
    "tensorflow": "tensorflow",
    "keras": "tensorflow",
    "tf_keras": "compat",
    "flax": "flax",
    "torch": "torch",
    "transformers": "transformers",
    "h5py": "torch",
    "hdf5plugin": "torch",
}


def require(name: str) -> Any:
    """The module, or an error that says how to install it."""
    package = name.partition(".")[0]
    if _EXTRA_OF[package] == "tensorflow":
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Error(
            f"this needs {package}, which cannot be imported ({error}). In a clone of waferc, "
            f'run: pip install ".[{_EXTRA_OF[package]}]"'
        ) from None


def comes_from(value: object, *packages: str) -> bool:
    """Whether a value's class, or a base of it, belongs to a package. Imports nothing."""
    return any(kind.__module__.partition(".")[0] in packages for kind in type(value).__mro__)
