"""Refuses a command's output files before its work begins."""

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
