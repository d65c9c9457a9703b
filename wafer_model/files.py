"""Writes files so that a crash or a full disk leaves the old contents."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from wafer_model.errors import Error

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, contents: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(contents)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. Missing folders are made."""
    with _reporting(path):
        if path.exists() and not path.is_file():
            # A pipe or a device has no earlier content to keep, and must not be replaced.
            yield path
            return
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        partial = real.with_name(_partial_name(real))
        try:
            yield partial
            _sync(partial)
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)
        # The new name must reach the disk before an older file is deleted. Not every system can.
        with contextlib.suppress(OSError):
            _sync(real.parent)


@contextlib.contextmanager
def replacing_files(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """An empty folder to write some of `names` in. They then replace all of those in `folder`.

    Its other files stay. The last name is replaced last, so it should be the manifest's.
    """
    names, real = list(names), folder.resolve()
    with _reporting(folder):
        real.parent.mkdir(parents=True, exist_ok=True)
        stays = real.is_dir() and (not _can_move(real) or set(os.listdir(real)) - set(names))
        scratch = (real if stays else real.parent) / _partial_name(real)
        try:
            (new := scratch / "new").mkdir(parents=True)
            yield new
            if not stays:
                _swap(new, real, scratch / "old")
                return
            for name in names:
                if (new / name).exists():
                    (new / name).replace(real / name)
                else:
                    (real / name).unlink(missing_ok=True)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def cannot_write(path: Path, error: Exception) -> Error:
    cause = getattr(error, "strerror", None) or error
    return Error(
        f"{path}: cannot be written: {cause}. Earlier files are whole. Choose another path, or "
        "free some space, and run again."
    )


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from None


def _can_move(folder: Path) -> bool:
    return folder != Path.cwd() and not folder.is_mount() and os.access(folder.parent, os.W_OK)


def _partial_name(path: Path) -> str:
    # Shortened, because the name itself may be as long as the file system allows.
    return f".{path.name[:48]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap(new: Path, folder: Path, old: Path) -> None:
    if folder.exists():
        folder.rename(old)
    try:
        new.rename(folder)
    except BaseException:
        if old.exists():
            old.rename(folder)
        raise
