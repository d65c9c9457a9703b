"""Frozen dataclasses to and from plain data, for the artifact's JSON and the IR's text."""

import dataclasses
import functools
import math
from types import GenericAlias
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from wafer_model.errors import Error

T = TypeVar("T")
STRICT = ConfigDict(extra="forbid")


def to_plain(value: Any) -> Any:
    """Dicts, lists and scalars. Fields that hold their default are left out."""
    if dataclasses.is_dataclass(value):
        return {
            field.name: _field_to_plain(item)
            for field in dataclasses.fields(value)
            if (item := getattr(value, field.name)) != field.default
        }
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_defaults=True)
    if isinstance(value, tuple | list):
        return [_field_to_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def _field_to_plain(value: Any) -> Any:
    # Where a field may hold one of several classes, that class writes its own tag.
    return value.tagged() if hasattr(value, "tagged") else to_plain(value)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # A dataclass takes its configuration only from an enclosing type.
    enclosed: Any = GenericAlias(tuple, (kind,))
    return TypeAdapter(enclosed, config=STRICT)


def from_plain(kind: type[T], plain: Any) -> T:
    try:
        return _adapter(kind).validate_python([plain])[0]
    except ValidationError as error:
        detail = error.errors()[0]
        place = ".".join(map(str, detail["loc"][1:])) or kind.__name__
        raise Error(f"{place}: {detail['msg'].lower()}") from None
