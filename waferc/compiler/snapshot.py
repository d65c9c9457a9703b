"""A compile on disk: its IR, the weights that the text leaves out, and its settings.

A stopped compile, a reproducer and a reduced model are all snapshots: a folder, or one .zip file.
"""

import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.nn.types import WeightAttr
from dialects.pe import BufferOp
from dialects.text import module_text, parse_module
from passes.manager.stages import IMPORT
from wafer_model import isa
from wafer_model.artifact.weights_file import map_weights, write_weights
from wafer_model.errors import Error
from wafer_model.files import replacing, replacing_files
from wafer_model.records import from_plain, to_plain
from waferc.compiler.job import Job

FORMAT, VERSION = "waferc-snapshot", 1
MANIFEST, IR, WEIGHTS = "snapshot.json", "ir.mlir", "snapshot.safetensors"
SIMPLIFIED, PLACED, FAILURE = "simplified.mlir", "placed.mlir", "failure.txt"
_FILES = (IR, SIMPLIFIED, PLACED, FAILURE, WEIGHTS, MANIFEST)
_INPUT = "input/"


@dataclass(frozen=True)
class Done:
    """A stage that has run. Resuming runs it again unless it is `skipped`, and then takes the IR
    from the file `ir`, if it names one."""

    name: str
    skipped: bool = True
    ir: str = ""


@dataclass(frozen=True)
class _Manifest:
    job: Job
    stages: tuple[Done, ...]


@dataclass(frozen=True)
class Snapshot:
    """`modules` go by file name. `feeds` are inputs on which the model fails."""

    job: Job
    modules: Mapping[str, ModuleOp]
    stages: tuple[Done, ...] = (Done(IMPORT, ir=IR),)
    feeds: Mapping[str, np.ndarray] = field(default_factory=dict)
    failure: str = ""

    def model(self) -> ModuleOp:
        """The latest IR that is still the whole model."""
        return self.modules[SIMPLIFIED if SIMPLIFIED in self.modules else IR]


def is_snapshot(path: Path) -> bool:
    if path.is_dir():
        return (path / MANIFEST).exists()
    if path.suffix.lower() != ".zip" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return MANIFEST in archive.namelist()


def _weight_holders(module: ModuleOp) -> Iterator[tuple[str, nn.DataOp | BufferOp]]:
    """Each weight goes by a name that the text shows, so that it survives an edit."""
    for op in module.walk():
        if isinstance(op, nn.DataOp):
            yield op.result.name_hint or "", op
        elif isinstance(op, BufferOp) and op.data:
            yield f"buffer/{op.record.source}", op


def _write_files(snapshot: Snapshot, folder: Path) -> None:
    tensors = {_INPUT + name: np.asarray(x) for name, x in snapshot.feeds.items()}
    names: dict[int, str] = {}
    for file, original in snapshot.modules.items():
        module = original.clone(clone_name_hints=False)
        for op in module.walk():
            if isinstance(op, nn.DataOp):
                op.result.name_hint = names.setdefault(id(op.weight), f"w{len(names)}")
        for name, op in _weight_holders(module):
            if op.data and op.data.data.array is not None:
                tensors[name] = op.data.data.array
        (folder / file).write_text(module_text(module), "utf-8")
    write_weights(folder / WEIGHTS, tensors)
    if snapshot.failure:
        (folder / FAILURE).write_text(snapshot.failure, "utf-8", "backslashreplace")
    manifest = {"format": FORMAT, "version": VERSION}
    manifest |= {"job": {k: to_plain(v) for k, v in vars(snapshot.job).items()}}
    manifest |= {"stages": to_plain(snapshot.stages)}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, default=int) + "\n")


def check_writable(path: Path) -> None:
    """A snapshot may replace an earlier one, and no other file."""
    if is_snapshot(path):
        return
    if path.exists() and (path.suffix.lower() == ".zip" or not path.is_dir()):
        raise Error(f"{path} exists and is not a snapshot. Name a new folder or .zip file.")
    if clashes := [name for name in _FILES if (path / name).exists()]:
        raise Error(f"{path} holds a {clashes[0]} that is no snapshot's. Name another folder.")


def write_snapshot(snapshot: Snapshot, path: Path) -> None:
    if path.suffix.lower() != ".zip" or path.is_dir():
        with replacing_files(path, _FILES) as new:
            check_writable(path)
            _write_files(snapshot, new)
        return
    with replacing(path) as packed, tempfile.TemporaryDirectory(dir=packed.parent) as scratch:
        check_writable(path)
        _write_files(snapshot, Path(scratch))
        with zipfile.ZipFile(packed, "w") as archive:
            for file in sorted(Path(scratch).iterdir()):
                archive.write(file, file.name)


def _with_weights(module: ModuleOp, tensors: Mapping[str, np.ndarray]) -> ModuleOp:
    for name, op in _weight_holders(module):
        assert op.data is not None
        written, array = op.data.data, tensors.get(name)
        if array is not None and isa.spec_of_array(array) == written.spec:
            stored = nn.Weight(written.spec, array)
            # Values in the text win only if they were edited: it cannot spell every NaN.
            if written.array is None or written.plain_values() == stored.plain_values():
                op.data = WeightAttr(stored)
    return module


def _read_folder(folder: Path, shown: Path) -> Snapshot:
    reading = MANIFEST
    try:
        plain = json.loads((folder / MANIFEST).read_bytes())
        if not isinstance(plain, dict) or plain.pop("format", None) != FORMAT:
            raise ValueError("it is not the manifest of a waferc snapshot")
        if (version := plain.pop("version", None)) != VERSION:
            raise ValueError(f"it has format version {version!r}, and this waferc reads {VERSION}")
        manifest = from_plain(_Manifest, plain)
        files = {done.ir for done in manifest.stages} - {""}
        if IR not in files or not files <= {IR, SIMPLIFIED, PLACED}:
            raise ValueError("its stages name the wrong files")
        reading = WEIGHTS
        with safetensors.safe_open(folder / WEIGHTS, "np"):
            tensors = {name: np.array(x) for name, x in map_weights(folder / WEIGHTS, "").items()}
        texts = {}
        for reading in sorted(files):
            texts[reading] = (folder / reading).read_text("utf-8-sig")
    except (Error, OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"{shown / reading} is unusable ({cause}). Make the snapshot again.") from None
    modules = {
        file: _with_weights(parse_module(text, str(shown / file)), tensors)
        for file, text in texts.items()
    }
    feeds = {name.removeprefix(_INPUT): x for name, x in tensors.items() if name.startswith(_INPUT)}
    return Snapshot(manifest.job, modules, manifest.stages, feeds)


def read_snapshot(path: Path) -> Snapshot:
    if not is_snapshot(path):
        cause = f"it has no {MANIFEST}" if path.exists() else "there is no such file or folder"
        raise Error(
            f"{path} is not a snapshot: {cause}. Name one from `waferc compile --stop-after`, "
            "from `waferc reduce`, or a reproducer."
        )
    if path.is_dir():
        return _read_folder(path, path)
    with tempfile.TemporaryDirectory(prefix="waferc-") as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                archive.extractall(scratch, set(_FILES) & set(archive.namelist()))
        except (OSError, zipfile.BadZipFile) as error:
            raise Error(f"{path} is unusable ({error}). Make the snapshot again.") from None
        return _read_folder(Path(scratch), path)


def saved_options(model: Path) -> dict[str, Any]:
    """A snapshot's settings, as keywords of `waferc.compile`. Other models have none."""
    saved = vars(read_snapshot(model).job) if is_snapshot(model) else {}
    return {name: x for name, x in saved.items() if x != getattr(Job, name, None)}
