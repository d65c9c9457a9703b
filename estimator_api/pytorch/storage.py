"""`save` and `load`: a nested state in one safetensors file, with a version and a checksum."""

import collections
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from estimator_api.cluster.task import is_chief
from estimator_api.loop.messages import log
from estimator_api.pytorch import vendor_checkpoints
from estimator_api.pytorch.context import backend_if_any
from estimator_api.storage.checkpoints import DamagedCheckpoint, checksum
from frontends.torch.nesting import map_leaves
from frontends.torch.recorder import is_traced
from frontends.torch.tensors import to_numpy
from wafer_model.errors import Error
from wafer_model.files import write_atomically

VERSION = 1
METADATA_KEY = "waferc.pytorch"
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class _Encoder:
    """Turns a state into JSON, in which each array stands as its name in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.has_optimizer = False
        self._names: dict[Any, str] = {}

    def _array(self, array: np.ndarray, path: str) -> str:
        # Tied weights are stored once.
        memory = array.ctypes.data, array.shape, array.strides, array.dtype
        if memory not in self._names:
            name = path if path not in self.arrays else f"{path}#{len(self.arrays)}"
            self._names[memory], self.arrays[name] = name, array
        return self._names[memory]

    def encode(self, value: Any, path: str) -> Any:
        if is_traced(value):
            raise Error(f"save: {path} has no value yet. Save in a checkpoint closure.")
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if torch.is_tensor(value):
            return {"tensor": self._array(to_numpy(value), path)}
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OUS":
            return {"array": self._array(value, path)}
        if isinstance(value, Mapping):
            self.has_optimizer |= "param_groups" in value
            inner = f"{path}." if path else ""
            pairs = [
                [self.encode(k, path), self.encode(x, f"{inner}{k}")] for k, x in value.items()
            ]
            # A module's state carries the versions of its layers in an attribute.
            return {"dict": pairs, "versions": getattr(value, "_metadata", None)}
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                parts = sorted(value, key=repr) if kind is set else value
                return {name: [self.encode(x, f"{path}.{at}") for at, x in enumerate(parts)]}
        raise Error(
            f"save: {path or 'the state'} is a {type(value).__name__}, which cannot be stored "
            "without pickle. Give its state_dict(), or tensors, numbers, text, lists and dicts."
        )


def _decoded(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    kind, parts = next(iter(tree.items()))
    if kind in ("tensor", "array"):
        return tensors[parts] if kind == "tensor" else to_numpy(tensors[parts])
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_decoded(part, tensors) for part in parts)
    found: Any = {_decoded(key, tensors): _decoded(part, tensors) for key, part in parts}
    if tree["versions"] is not None:
        found = collections.OrderedDict(found)
        found._metadata = tree["versions"]
    return found


def save(state_dict: Any, ckpt_path: str | os.PathLike[str]) -> None:
    """The file appears whole or not at all. Input workers write nothing.

    With an optimizer's state goes that of the random numbers, so that dropout resumes exactly.
    """
    path, encoder = Path(ckpt_path).expanduser(), _Encoder()
    if not is_chief():
        return
    if path.exists():
        raise Error(f"{path}: it exists already. Give each checkpoint a name of its own.")
    header = {"version": VERSION, "state": encoder.encode(state_dict, "")}
    if encoder.has_optimizer and (backend := backend_if_any()):
        header["random"] = encoder.encode([torch.get_rng_state(), backend.random_steps], "#random")
    arrays = {name: np.asarray(x, order="C") for name, x in encoder.arrays.items()}
    if spoiled := [name for name, x in arrays.items() if (x != x).any()]:
        log.warning("%s: %s holds NaN. Keep an earlier checkpoint too.", path, spoiled[0])
    metadata = json.dumps(header | {"checksum": checksum(arrays, header)})
    write_atomically(path, safetensors.numpy.save(arrays, {METADATA_KEY: metadata}))


def _read_safetensors(path: Path) -> Any:
    with safetensors.safe_open(path, "pt") as file:
        metadata, names = file.metadata() or {}, file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
    if METADATA_KEY not in metadata:
        return tensors
    header = json.loads(metadata[METADATA_KEY])
    if header["version"] > VERSION:
        raise Error(
            f"{path}: its format is version {header['version']}, and this waferc reads version "
            f"{VERSION}. Upgrade waferc."
        )
    if header.pop("checksum") != checksum({k: to_numpy(x) for k, x in tensors.items()}, header):
        raise ValueError("its checksum does not match")
    if "random" in header and (backend := backend_if_any()):
        backend.resumed_random_state, backend.random_steps = _decoded(header["random"], tensors)
    return _decoded(header["state"], tensors)


def load(ckpt_path: str | os.PathLike[str], map_location: Any = None) -> Any:
    """Also reads the vendor's HDF5 checkpoints, safetensors and `torch.save`, and runs no code."""
    path = Path(ckpt_path).expanduser()
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise Error(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    try:
        if start.startswith(vendor_checkpoints.SIGNATURE):
            state = vendor_checkpoints.read(path)
        elif start.endswith(b"{"):
            state = _read_safetensors(path)
        else:
            state = torch.load(path, "cpu", weights_only=True)
    except Error:
        raise
    except Exception as error:  # Each of the three libraries has errors of its own.
        cause = " ".join(str(error).split()[:30]) or type(error).__name__
        raise DamagedCheckpoint(
            f"{path}: damaged, or no checkpoint of plain data ({cause}). Choose another one."
        ) from None
    if map_location in (None, "cache"):
        return state
    return map_leaves(lambda _, x: x.to(map_location), state)
