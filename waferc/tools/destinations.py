"""Files that a command writes: refused before the work, and replaced only when whole."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from wafer_model.artifact.folder import FILES, MANIFEST
from wafer_model.errors import Error


def check_destinations(paths: Iterable[Path], sources: Iterable[Path] = ()) -> None:
    """`sources` are what the command reads; of an artifact, each of its files is."""
    taken = {source.resolve() for source in sources}
    taken |= {source / name for source in taken for name in (*FILES, MANIFEST)}
    for path in paths:
        if path.is_dir():
            raise Error(f"{path} is a folder. Give the name of a file.")
        if path.resolve() in taken:
            raise Error(f"{path} is in use and would be overwritten. Choose another name.")
        taken.add(path.resolve())
        if not path.parent.is_dir():
            raise Error(f"{path}: the folder {path.parent} does not exist. Create it first.")


def write_whole(path: Path, content: bytes, make_folders: bool = False) -> None:
    try:
        if make_folders:
            path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            # A pipe or a device has no earlier content to keep, and must not be replaced.
            path.write_bytes(content)
            return
        real = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".waferc.", dir=real.parent) as scratch:
            Path(scratch, "new").write_bytes(content)
            os.replace(Path(scratch, "new"), real)
    except OSError as error:
        raise Error(f"{path}: cannot write it ({error.strerror}). Choose another path.") from None
