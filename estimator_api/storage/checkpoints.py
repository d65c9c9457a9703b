"""Checkpoints: one safetensors file each, with a version and a checksum."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy

from estimator_api.capture.steps import GLOBAL_STEP, Arrays
from estimator_api.loop.inputs import Position
from estimator_api.loop.messages import log
from estimator_api.storage import tensorflow_checkpoints
from wafer_model.errors import Error
from wafer_model.files import PARTIAL_SUFFIX, cannot_write, write_atomically
from wafer_model.limits import shape_excess

VERSION = 1
_NAME = re.compile(r"model\.ckpt-(\d+)\.safetensors")
METADATA_KEY = "waferc.checkpoint"


class DamagedCheckpoint(Error):
    pass


@dataclass(frozen=True)
class Checkpoint:
    variables: Arrays
    position: Position = dataclasses.field(default_factory=Position)
    # Whether the call to train ended here, as opposed to saving on its way.
    final: bool = False
    path: Path | None = None

    @property
    def step(self) -> int:
        return int(self.variables[GLOBAL_STEP])


def checksum(variables: Mapping[str, np.ndarray], header: Mapping[str, object]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(variables.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def save(
    folder: Path, checkpoint: Checkpoint, keep: int | None, every_hours: float | None = None
) -> Path:
    """Older checkpoints are deleted only once the new one is on disk."""
    variables = {name: np.asarray(x, order="C") for name, x in checkpoint.variables.items()}
    position = dataclasses.asdict(checkpoint.position)
    header = {"version": VERSION, "position": position, "final": checkpoint.final}
    metadata = json.dumps(header | {"checksum": checksum(variables, header)})
    path = folder / f"model.ckpt-{checkpoint.step}.safetensors"
    write_atomically(path, safetensors.numpy.save(variables, {METADATA_KEY: metadata}))
    if keep:
        kept_at = -math.inf
        for old in [x for x in _own(folder).values() if x != path][: -int(keep) + 1 or None]:
            if every_hours and (written_at := old.stat().st_mtime) >= kept_at + 3600 * every_hours:
                kept_at = written_at
            else:
                old.unlink(missing_ok=True)
    return path


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _position(fields: Any) -> Position:
    position = Position(**fields)
    if not all(map(_is_count, (position.batches, position.seed, *position.shards))):
        raise ValueError("its position in the input is not in whole numbers of 0 or more")
    return position


def _read_variables(file: Any) -> Arrays:
    names = file.keys()
    for name in names:
        if excess := shape_excess(file.get_slice(name).get_shape()):
            raise ValueError(f"{name!r}: {excess}")
    variables = {name: file.get_tensor(name) for name in names}
    step = variables.get(GLOBAL_STEP)
    if step is None or step.shape or not _is_count(step.item()):
        raise ValueError(f"it needs a {GLOBAL_STEP!r} that is a whole number of 0 or more")
    return variables


def load(path: Path) -> Checkpoint:
    if tensorflow_checkpoints.is_prefix(path):
        try:
            return Checkpoint(tensorflow_checkpoints.read(path), final=True, path=path)
        except tensorflow_checkpoints.Unreadable as error:
            raise DamagedCheckpoint(f"{path}: damaged, or no checkpoint ({error})") from None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[METADATA_KEY])
            if not _is_count(header["version"]):
                raise ValueError(f"its version is {header['version']!r}")
            if header["version"] > VERSION:
                raise Error(
                    f"{path}: its format is version {header['version']}, and this waferc reads "
                    f"version {VERSION}. Upgrade waferc."
                )
            variables = _read_variables(file)
        if header.pop("checksum") != checksum(variables, header):
            raise ValueError("its checksum does not match")
        return Checkpoint(variables, _position(header["position"]), header["final"], path)
    except OSError as error:
        raise Error(f"{path}: cannot be read: {error}. Check the path and its rights.") from None
    except MemoryError:
        raise Error(f"{path}: it needs more memory than is free. Use a larger host.") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"its header lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedCheckpoint(f"{path}: damaged, or no checkpoint ({cause})") from None


def _own(folder: Path) -> dict[int, Path]:
    found = [(_NAME.fullmatch(path.name), path) for path in folder.glob("model.ckpt-*")]
    return dict(sorted((int(name[1]), path) for name, path in found if name))


def paths_in(folder: Path) -> list[Path]:
    """Oldest first. TensorFlow's are among them, and are never changed or deleted."""
    found = tensorflow_checkpoints.prefixes_in(folder) | _own(folder)
    return [path for _, path in sorted(found.items())]


def newest(folder: Path, set_aside: bool = False) -> Checkpoint | None:
    """The newest sound checkpoint. Damaged ones are reported, and renamed if `set_aside`."""
    damaged: dict[Path, DamagedCheckpoint] = {}
    for path in reversed(paths_in(folder)):
        try:
            checkpoint = load(path)
        except DamagedCheckpoint as error:
            damaged[path] = error
            continue
        for bad, error in damaged.items():
            log.warning("%s. Using %s instead.", error, path.name)
            if set_aside and bad.is_file():
                # Left in place, it would count as one of the checkpoints to keep.
                bad.replace(bad.with_name(f"{bad.name}.damaged"))
        return checkpoint
    if damaged:
        raise Error(
            f"{next(iter(damaged.values()))}, and no earlier checkpoint is sound. Restore one from "
            "a copy, or use another model_dir to start afresh."
        )
    return None


def locate(path: str | os.PathLike[str]) -> Checkpoint:
    """A checkpoint's file, that name without its ending, or a folder's newest."""
    given = Path(path).expanduser()
    if given.is_dir() and (checkpoint := newest(given)):
        return checkpoint
    prefix = tensorflow_checkpoints.prefix_of(given)
    for candidate in (prefix, Path(f"{given}.safetensors")):
        if candidate.is_file() or tensorflow_checkpoints.is_prefix(candidate):
            try:
                return load(candidate)
            except DamagedCheckpoint as error:
                raise DamagedCheckpoint(f"{error}. Choose another checkpoint.") from None
    raise Error(f"{given}: no checkpoint is there. Give a model_dir or a model.ckpt-N file.")


@contextlib.contextmanager
def only_trainer(folder: Path) -> Iterator[None]:
    """Refuses a second trainer. The system frees the lock when its holder ends, however it ends."""
    path, new = folder / "training.lock", not folder.exists()
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Error(
            f"{folder}: another run is training in it. Wait for that run to end, or give this one "
            "a model_dir of its own."
        ) from None
    except OSError as error:
        raise cannot_write(folder, error) from None
    try:
        yield
    finally:
        # A run that was refused before it wrote anything leaves no folder.
        if new and list(folder.glob("*")) == [path]:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def remove_partial_files(folder: Path) -> None:
    """Those that a killed run left."""
    for path in folder.glob(f".model.ckpt-*{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError):
            path.unlink()
