"""Writes files so that a crash or a full disk leaves the old contents."""

import contextlib
import os
import uuid
from pathlib import Path

from wafer_model.errors import Error

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, contents: bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> Error:
    return Error(
        f"{path}: cannot be written: {error.strerror}. Earlier files are whole. Free some space "
        "or choose another folder, then run again."
    )


def _sync_folder(folder: Path) -> None:
    # The new name must reach the disk before an older file is deleted. Not every system can.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
