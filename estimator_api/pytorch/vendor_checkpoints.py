"""Reads the HDF5 checkpoints of `cerebras.pytorch`, format 0.5.

An attribute gives the nesting as JSON. Each leaf has a dotted name, an attribute that describes it,
and, if it is an array, a dataset.
"""

import collections
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from estimator_api.loop.messages import log
from frontends.extras import require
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
        return _subtree(file, spec, [])


def _subtree(file: Any, spec: dict[str, Any], path: list[str]) -> Any:
    kind, children = spec["type"], spec["children_spec"]
    if kind is None:
        return _leaf(file, ".".join(path))
    if kind not in _MAPPINGS:
        parts = (_subtree(file, child, [*path, str(at)]) for at, child in enumerate(children))
        return _SEQUENCES.get(kind, list)(parts)
    context = spec["context"]
    keys = context["dict_context"] if isinstance(context, dict) else json.loads(context)
    parts = (_subtree(file, child, [*path, str(key)]) for key, child in zip(keys, children))
    return _MAPPINGS[kind](zip(keys, parts))


def _leaf(file: Any, name: str) -> Any:
    facts = json.loads(file.attrs[f"{name}.__metadata__"]).get(f"{name}.__metadata__", {})
    if facts.get("__LINKED__"):
        return _leaf(file, facts["key"])
    for key in ("scalar_value", "string_value"):
        if key in facts:
            return facts[key]
    if facts.get("__TORCH__") and facts.get("__NUMPY__"):
        dtype = getattr(torch, facts["dtypes"][0].removeprefix("torch."))
        tensor = torch.from_numpy(np.array(file[name]))
        return (tensor.view(dtype) if dtype == torch.bfloat16 else tensor).reshape(
            facts["shapes"][0]
        )
    if "fill_value" in facts:
        dtype = getattr(torch, facts["dtype"].removeprefix("torch."))
        return torch.full(facts["shape"], facts["fill_value"] or 0, dtype=dtype)
    if facts.get("__NUMPY__"):
        return np.array(file[name])
    if facts.get("__BYTES__"):
        log.warning("%s: %s is a pickled object, so it is read as None", file.filename, name)
        return None
    if facts.get("__TYPE__") == "NoneSerializer":
        return None
    raise ValueError(f"{name} is stored in a way that waferc does not read")
