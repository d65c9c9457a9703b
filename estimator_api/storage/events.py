"""Event files for TensorBoard: TFRecords of `Event` protocol buffers.

The few fields are encoded here because importing a writer library takes longer than a small run.
"""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wafer_model.files import cannot_write

# Field numbers in TensorFlow's event.proto and summary.proto.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = 1, 2, 3, 5, 7
_VALUE, _TAG, _SIMPLE_VALUE = 1, 1, 2
_STATUS, _START = 1, 1


class EventWriter:
    """Writes each event at once, so a killed run keeps its curves."""

    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}"
        self._write(0, _bytes_field(_FILE_VERSION, b"brain.Event:2"))

    def restart_at(self, step: int) -> None:
        """Has TensorBoard forget what a killed run wrote from this step on."""
        self._write(step, _bytes_field(_SESSION_LOG, _integer_field(_STATUS, _START)))

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        entries = [
            _bytes_field(_TAG, tag.encode()) + _float_field(_SIMPLE_VALUE, value, np.float32)
            for tag, value in values.items()
            if np.ndim(value) == 0
        ]
        summary = b"".join(_bytes_field(_VALUE, entry) for entry in entries)
        self._write(step, _bytes_field(_SUMMARY, summary))

    def _write(self, step: int, payload: bytes) -> None:
        event = _float_field(_WALL_TIME, time.time(), np.float64)
        event += _integer_field(_STEP, step) + payload
        length = struct.pack("<Q", len(event))
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(length + _masked_crc(length) + event + _masked_crc(event))
        except OSError as error:
            raise cannot_write(self._path, error) from None


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _integer_field(field: int, number: int) -> bytes:
    return _varint(field << 3) + _varint(number)


def _bytes_field(field: int, contents: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(contents)) + contents


def _float_field(field: int, number: float, kind: type[np.floating[Any]]) -> bytes:
    contents = np.array(number, np.dtype(kind).newbyteorder("<")).tobytes()
    return _varint(field << 3 | (1 if len(contents) == 8 else 5)) + contents


def _masked_crc(contents: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord asks."""
    crc = 0xFFFFFFFF
    for byte in contents:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
