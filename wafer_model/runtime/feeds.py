"""Checks what a user feeds a program, and gives outputs their declared types."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wafer_model.artifact.contents import Port
from wafer_model.errors import Error
from wafer_model.isa import DTYPES


def _describe(port: Port) -> str:
    return f"{port.declared or port.dtype}{list(port.shape)}"


def to_wafer_dtype(value: Any, port: Port, role: str = "input") -> Any:
    """A value in the type that the wafer holds. An array must come in the model's type or that."""
    held, place = DTYPES[port.dtype], f"{role} {port.name!r}"
    if not hasattr(value, "dtype"):
        # Python's own numbers and lists have no width to disagree with.
        try:
            value = np.asarray(value)
        except ValueError:
            raise Error(f"{place} is not a rectangular array. Pass {_describe(port)}.") from None
        wanted = np.dtype(port.declared) if port.declared else held
        if value.dtype.kind in (
            "fiu" if wanted.kind in "fV" else "iu" if wanted.kind in "iu" else "b"
        ):
            return _in_range(_with_shape(value, port, place), held, place)
    elif not hasattr(value.dtype, "kind"):
        value = np.asarray(value)
    if not value.dtype.isnative:
        value = np.asarray(value, value.dtype.newbyteorder())
    if value.dtype != held and value.dtype.name != port.declared:
        raise Error(
            f"{place} is {value.dtype.name}, but the model takes {port.declared or port.dtype}. "
            f"Convert it with .astype({port.declared or port.dtype!r})."
        )
    _with_shape(value, port, place)
    return value if value.dtype == held else _in_range(np.asarray(value), held, place)


def _with_shape(value: Any, port: Port, place: str) -> Any:
    if tuple(value.shape) != port.shape:
        raise Error(
            f"{place} has the shape {list(value.shape)}, but the program was compiled for "
            f"{list(port.shape)}. Reshape it, or compile for its shape."
        )
    return value


def _in_range(value: np.ndarray, held: np.dtype, place: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = value.astype(held)
    if held.kind in "iu" and (outside := narrow != value).any():
        raise Error(
            f"{place} holds {value[outside][0]}, beyond the wafer's {held.name}. Use smaller ones."
        )
    return narrow


def checked_feeds(feeds: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    if not isinstance(feeds, Mapping):
        raise Error(
            f"feeds map names to arrays, such as {{{ports[0].name if ports else 'x'!r}: array}}."
        )
    names = [port.name for port in ports]
    if len(feeds) != len(names) or any(name not in feeds for name in names):
        causes = [f"input {name!r} is missing" for name in names if name not in feeds]
        causes += [f"{name!r} is not an input" for name in feeds if name not in names]
        wanted = ", ".join(f"{port.name!r} as {_describe(port)}" for port in ports) or "nothing"
        raise Error(f"{'; '.join(causes)}. Feed {wanted}.")
    return {port.name: to_wafer_dtype(feeds[port.name], port) for port in ports}


def to_model_dtype(value: Any, port: Port) -> np.ndarray:
    return np.array(value, port.declared)
