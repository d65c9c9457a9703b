"""Conditions that a program tests as it runs. Each is a boolean output named by its message."""

from collections.abc import Mapping
from typing import Any

from wafer_model.errors import CHECK, Error


def passed(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own outputs, or the Error of the first check that is true."""
    for name, failed in outputs.items():
        if name.startswith(CHECK) and failed:
            raise Error(name.removeprefix(CHECK))
    return {name: value for name, value in outputs.items() if not name.startswith(CHECK)}
