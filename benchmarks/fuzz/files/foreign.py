"""Checkpoints of PyTorch's and TensorFlow's. Each function imports its framework, which is slow."""

import json
import shutil
from pathlib import Path

import numpy as np

from benchmarks.fuzz.cases import Dice
from benchmarks.fuzz.files.damage import spoiled_arrays, spoiled_tree
from benchmarks.fuzz.files.samples import whole_numbers
from estimator_api.storage import checkpoints
from frontends.extras import require

_VENDORS = Path(__file__).parents[3] / "tests/fixtures/cerebras-pytorch-2.10.mdl"
_WEIGHTS = {"w": whole_numbers(5, 3), "bias": whole_numbers(3)}


def save_pytorch(folder: Path) -> None:
    from estimator_api import pytorch

    folder.mkdir()
    torch = require("torch")
    state = {"model": {name: torch.tensor(x) for name, x in _WEIGHTS.items()}, "steps": [1, 2]}
    pytorch.save(state, folder / "ours.mdl")
    torch.save(state, folder / "theirs.pt")


def load_pytorch(folder: Path) -> None:
    from estimator_api import pytorch

    pytorch.load(folder / "theirs.pt")
    # Without its key, our header is a stranger's, and the file a plain one of tensors.
    state = pytorch.load(folder / "ours.mdl")
    for name, x in _WEIGHTS.items():
        found = state["model"][name] if "model" in state else state[f"model.{name}"]
        np.testing.assert_array_equal(found, x)


def copy_hdf5(path: Path) -> None:
    shutil.copy(_VENDORS, path)


def edit_hdf5(dice: Dice, path: Path) -> None:
    """One dataset, the description of one leaf, or the nesting."""
    require("hdf5plugin")
    with require("h5py").File(path, "r+") as file:
        if (way := dice.between(0, 3)) == 0:
            name = dice.pick(sorted(file))
            file.update(spoiled_arrays(dice, {name: np.array(file.pop(name))}))
        elif way == 1:
            version, text = json.loads(file.attrs["__spec__"])
            spec = spoiled_tree(dice, json.loads(text))
            file.attrs["__spec__"] = json.dumps([version, json.dumps(spec)])
        else:
            key = dice.pick(sorted(key for key in file.attrs if key.endswith(".__metadata__")))
            file.attrs[key] = json.dumps(spoiled_tree(dice, json.loads(file.attrs[key])))


def load_hdf5(path: Path) -> None:
    from estimator_api import pytorch

    pytorch.load(path)


def save_tensorflow(folder: Path) -> None:
    tf = require("tensorflow")
    variables = {name: tf.Variable(x, name=name) for name, x in _WEIGHTS.items()}
    tf.train.Checkpoint(**variables).write(str(folder / "model.ckpt-1"))


def load_tensorflow(folder: Path) -> None:
    found = checkpoints.locate(folder / "model.ckpt-1").variables
    np.testing.assert_equal({name: found[name] for name in _WEIGHTS}, _WEIGHTS)
