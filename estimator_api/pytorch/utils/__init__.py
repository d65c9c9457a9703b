"""Data loading and summaries."""

import importlib
from typing import Any

from estimator_api.pytorch.utils import data as data


def __getattr__(name: str) -> Any:
    if name == "tensorboard":  # It takes seconds to import.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
