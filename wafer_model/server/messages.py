"""A message is a JSON header and raw arrays. It travels in frames of bounded size."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from wafer_model.errors import Error
from wafer_model.isa import DTYPES

PROTOCOL_VERSION = 1
FRAME_BYTES = 2**22
MOST_HEADER_BYTES = 2**24
_ALIGNMENT = 16
_LENGTH_BYTES = 8
_MOST_RANK = 32
_WIRE_DTYPES = DTYPES | {name: np.dtype(name) for name in ("int64", "uint64", "float64")}

T = TypeVar("T")


class Malformed(Error):
    """The bytes are no message of this protocol, so the conversation cannot go on."""


class Oversized(Malformed):
    pass


@dataclass(frozen=True)
class Message:
    fields: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)

    def need(self, name: str, kind: type[T]) -> T:
        value: Any = self.fields.get(name)
        if type(value) is not kind:
            raise Malformed(f"its field {name!r} must be of type {kind.__name__}")
        return value


def frames(message: Message) -> Iterator[bytes]:
    """The message's length, its header's length, the header, and then each array."""
    table, blocks = [], []
    for name, value in message.arrays.items():
        array = np.asarray(value)
        if array.dtype.name not in _WIRE_DTYPES:
            raise Error(f"{name!r} holds {array.dtype} values. Turn them into real numbers first.")
        array = np.asarray(array, _WIRE_DTYPES[array.dtype.name], order="C")
        table.append([name, array.dtype.name, array.shape])
        blocks += [array.reshape(-1).view(np.uint8).data, bytes(-array.nbytes % _ALIGNMENT)]
    header = json.dumps({"fields": message.fields, "arrays": table}).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    total = 2 * _LENGTH_BYTES + len(header) + sum(map(len, blocks))
    lengths = (size.to_bytes(_LENGTH_BYTES, "little") for size in (total, len(header)))
    contents = b"".join([*lengths, header, *blocks])
    return (contents[at : at + FRAME_BYTES] for at in range(0, total, FRAME_BYTES))


def read_message(incoming: Iterator[bytes], most_bytes: float = math.inf) -> Message | None:
    """The next message, or None at the end. One that is too long is refused by its first frame."""
    if (first := next(incoming, None)) is None:
        return None
    total = int.from_bytes(first[:_LENGTH_BYTES], "little")
    header_bytes = int.from_bytes(first[_LENGTH_BYTES : 2 * _LENGTH_BYTES], "little")
    start = 2 * _LENGTH_BYTES + header_bytes
    if not 0 < header_bytes <= MOST_HEADER_BYTES or start > total:
        raise Malformed("it does not start with its length and its header's")
    if total > most_bytes:
        raise Oversized(f"it has {total:,} bytes, and the limit is {most_bytes:,}")
    parts, size = [first], len(first)
    while size < total and (part := next(incoming, None)):
        parts.append(part)
        size += len(part)
    if size != total:
        raise Malformed(f"it has {size:,} bytes, and announces {total:,}")
    return _decode(b"".join(parts), start)


def _decode(contents: bytes, start: int) -> Message:
    try:
        header = json.loads(contents[2 * _LENGTH_BYTES : start])
        fields, arrays = dict(header["fields"]), {}
        for name, dtype, shape in header["arrays"]:
            sound = len(shape) <= _MOST_RANK and all(type(n) is int and n >= 0 for n in shape)
            if not (sound and isinstance(name, str) and dtype in _WIRE_DTYPES):
                raise ValueError("an array needs a name, a known type and a shape")
            array = np.frombuffer(contents, _WIRE_DTYPES[dtype], math.prod(shape), start)
            arrays[name] = array.reshape(shape)
            start += array.nbytes + -array.nbytes % _ALIGNMENT
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise Malformed(f"its header does not describe it: {str(error)[:200]}") from None
    if start != len(contents):
        raise Malformed("its arrays do not fill it")
    return Message(fields, arrays)
