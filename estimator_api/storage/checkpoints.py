"""Checkpoints: one safetensors file each, with a version and a checksum."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from estimator_api.capture.steps import GLOBAL_STEP, Arrays
from estimator_api.loop.inputs import Position
from estimator_api.loop.messages import log
from wafer_model.errors import Error
from wafer_model.files import PARTIAL_SUFFIX, write_atomically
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


def save(folder: Path, checkpoint: Checkpoint, keep: int | None) -> Path:
    """Older checkpoints are deleted only once the new one is on disk."""
    variables = {name: np.asarray(x, order="C") for name, x in checkpoint.variables.items()}
    position = dataclasses.asdict(checkpoint.position)
    header = {"version": VERSION, "position": position, "final": checkpoint.final}
    metadata = json.dumps(header | {"checksum": checksum(variables, header)})
    path = folder / f"model.ckpt-{checkpoint.step}.safetensors"
    write_atomically(path, safetensors.numpy.save(variables, {METADATA_KEY: metadata}))
    if keep:
        for old in [other for other in paths_in(folder) if other != path][: -int(keep) + 1 or None]:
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


def paths_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [(_NAME.fullmatch(path.name), path) for path in folder.glob("model.ckpt-*")]
    return [path for _, path in sorted((int(name[1]), path) for name, path in found if name)]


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
            if set_aside:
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
    for candidate in (given, Path(f"{given}.safetensors")):
        if candidate.is_file():
            try:
                return load(candidate)
            except DamagedCheckpoint as error:
                raise DamagedCheckpoint(f"{error}. Choose another checkpoint.") from None
    raise Error(f"{given}: no checkpoint is there. Give a model_dir or a model.ckpt-N file.")


def remove_partial_files(folder: Path) -> None:
    """Those that a killed run left."""
    for path in folder.glob(f".model.ckpt-*{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError):
            path.unlink()
