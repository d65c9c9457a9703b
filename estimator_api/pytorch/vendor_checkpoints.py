"""Reads the HDF5 checkpoints of `cerebras.pytorch`, format 0.5.

An attribute gives the nesting as JSON. Each leaf has a dotted name, an attribute that describes it,
and, if it is an array, a dataset.
"""

import collections
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from estimator_api.loop.messages import log
from frontends.extras import require
from wafer_model import limits
from wafer_model.errors import Error

SIGNATURE = b"\x89HDF"
_VERSION = 0.5
_MAPPINGS = {
    "builtins.dict": dict,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": dict,
}
_SEQUENCES = {"builtins.list": list, "builtins.tuple": tuple, "builtins.set": set}


def read(path: Path) -> Any:
    require("hdf5plugin")  # Registers the filter that compresses the datasets.
    with require("h5py").File(path, "r") as file:
        if (version := file.attrs.get("__version__")) != _VERSION:
            raise Error(
                f"{path}: its format is version {version}, and waferc reads {_VERSION}. Load it "
                "with cerebras.pytorch, and save it again."
            )
        if not file.attrs.get("__SUCCESS__"):
            raise ValueError("its writer did not finish")
        _, spec = json.loads(json.loads(file.attrs["__spec__"])[1])
        return _Reader(file, path).subtree(spec, [])


class _Reader:
    def __init__(self, file: Any, path: Path) -> None:
        self._file, self._path = file, path
        self._room = max(
            limits.MOST_UNPACKED_RATIO * path.stat().st_size, limits.MOST_UNPACKED_BYTES
        )
        # Tied weights are links to one leaf, which is read once.
        self._leaves: dict[str, Any] = {}

    def subtree(self, spec: dict[str, Any], path: list[str]) -> Any:
        if len(path) > limits.MOST_NESTING:
            raise ValueError(f"it nests past the limit of {limits.MOST_NESTING}")
        kind, children = spec["type"], spec["children_spec"]
        if kind is None:
            return self._leaf(".".join(path))
        if kind not in _MAPPINGS:
            parts = (self.subtree(child, [*path, str(at)]) for at, child in enumerate(children))
            return _SEQUENCES.get(kind, list)(parts)
        context = spec["context"]
        keys = context["dict_context"] if isinstance(context, dict) else json.loads(context)
        pairs = zip(keys, children, strict=True)
        return _MAPPINGS[kind]((key, self.subtree(x, [*path, str(key)])) for key, x in pairs)

    def _leaf(self, name: str) -> Any:
        if name not in self._leaves:
            self._leaves[name] = self._read_leaf(name)
        return self._leaves[name]

    def _read_leaf(self, name: str) -> Any:
        key = f"{name}.__metadata__"
        facts = json.loads(self._file.attrs[key]).get(key, {})
        if facts.get("__LINKED__"):
            return self._leaf(facts["key"])
        for key in ("scalar_value", "string_value"):
            if key in facts:
                return facts[key]
        if facts.get("__TORCH__") and facts.get("__NUMPY__"):
            dtype, tensor = _dtype(facts["dtypes"][0]), torch.from_numpy(self._dataset(name))
            tensor = tensor.view(dtype) if dtype == torch.bfloat16 else tensor
            return tensor.reshape(facts["shapes"][0])
        if "fill_value" in facts:
            dtype = _dtype(facts["dtype"])
            self._reserve(name, facts["shape"], dtype.itemsize)
            return torch.full(facts["shape"], facts["fill_value"] or 0, dtype=dtype)
        if facts.get("__NUMPY__"):
            return self._dataset(name)
        if facts.get("__BYTES__"):
            log.warning("%s: %s is a pickled object, so it is read as None", self._path, name)
            return None
        if facts.get("__TYPE__") == "NoneSerializer":
            return None
        raise ValueError(f"{name} is stored in a way that waferc does not read")

    def _dataset(self, name: str) -> np.ndarray:
        """Links, external storage and virtual datasets could all read other files."""
        found, hard_link = self._file, require("h5py").HardLink
        for part in filter(None, name.split("/")):
            if not isinstance(found.get(part, getlink=True), hard_link):
                raise ValueError(f"{name} is not in the file itself")
            found = found[part]
        if found.external or found.is_virtual:
            raise ValueError(f"{name} is not in the file itself")
        self._reserve(name, found.shape, found.dtype.itemsize)
        return np.array(found)

    def _reserve(self, name: str, shape: Sequence[int], itemsize: int) -> None:
        if excess := limits.shape_excess(shape):
            raise Error(f"{self._path}: in {name}, {excess}. Check that it is the right file.")
        self._room -= itemsize * math.prod(abs(int(size)) for size in shape)
        if self._room < 0:
            raise Error(
                f"{self._path}: it unpacks past the limit of {limits.MOST_UNPACKED_RATIO:,} times "
                "its size. Check that it is the right file."
            )


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"{name!r} is no type of PyTorch's")
    return dtype
