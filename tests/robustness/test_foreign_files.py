"""Configs and checkpoints that others wrote are within limits, and reach nothing outside them."""

import json
import pickle

import numpy as np
import pytest

import waferc
from benchmarks.fuzz.files import foreign
from benchmarks.fuzz.files.samples import CONFIG
from estimator_api.storage import checkpoints
from wafer_model import limits
from waferc.llm.configs import build_module, read_config

torch, h5py = pytest.importorskip("torch"), pytest.importorskip("h5py")
cstorch = pytest.importorskip("estimator_api.pytorch")


@pytest.fixture
def module_from(tmp_path):
    pytest.importorskip("transformers")

    def build(**changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return build_module(read_config(tmp_path), tmp_path)

    return build


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is past the limit of 4,096"),
        ({"text_config": {"n_layer": 1e12}}, "n_layer is past the limit"),
        ({"num_labels": 10**12}, "num_labels is past the limit"),
        ({"notes": "x" * limits.MOST_CONFIG_BYTES}, "past the limit of 16 MiB"),
        ({"notes": json.loads("[" * 40 + "]" * 40)}, "nests past the limit"),
        ({"_attn_implementation": "someone/kernel"}, "names code on the hub"),
        ({"attn_implementation": {"": "someone/kernel"}}, "names code on the hub"),
        ({"architectures": [3]}, "names no model class"),
    ],
)
def test_a_config_is_refused(module_from, changes, message):
    with pytest.raises(waferc.Error, match=message):
        module_from(**changes)


def test_modules_are_counted_as_they_are_built(module_from, monkeypatch):
    monkeypatch.setattr(limits, "MOST_MODULES", 40)
    with pytest.raises(waferc.Error, match="past the limit of 40 modules"):
        module_from(num_hidden_layers=9)
    assert len(module_from().model.layers) == 1


def test_code_beside_a_config_is_not_run(module_from, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    assert type(module_from(auto_map=classes)).__name__ == "LlamaForCausalLM"
    with pytest.raises(waferc.Error, match="cannot read its config"):
        module_from(auto_map=classes, model_type="own")
    assert not (tmp_path / "ran").exists()


def loaded_with(path, change, facts=None):
    """The vendor's checkpoint, after `change(file)` has put something in the place of `half`."""
    foreign.copy_hdf5(path)
    with h5py.File(path, "r+") as file:
        del file["half"]
        change(file)
        key = "half.__metadata__"
        file.attrs[key] = json.dumps({key: facts or {"__NUMPY__": True}})
    return cstorch.load(path)["half"]


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_an_hdf5_checkpoint_reads_no_other_file(tmp_path, way):
    with h5py.File(other := str(tmp_path / "other.h5"), "w") as file:
        file["x"] = np.ones(4, np.uint8)

    def point_outside(file):
        if way == "link":
            file["half"] = h5py.ExternalLink(other, "x")
        elif way == "storage":
            file.create_dataset("half", (4,), np.uint8, external=[(other, 0, 4)])
        else:
            layout = h5py.VirtualLayout((4,), np.uint8)
            layout[:] = h5py.VirtualSource(other, "x", (4,))
            file.create_virtual_dataset("half", layout)

    with pytest.raises(waferc.Error, match="half is not in the file itself"):
        loaded_with(tmp_path / "model.mdl", point_outside)


@pytest.mark.parametrize(("size", "message"), [(2**30, "unpacks past"), (2**40, "elements")])
def test_an_hdf5_tensor_that_is_only_declared_is_refused(tmp_path, size, message):
    filled = {"fill_value": 1, "dtype": "torch.float32", "shape": [size]}
    for facts in None, filled:
        with pytest.raises(waferc.Error, match=message):
            loaded_with(tmp_path / "m", lambda x: x.create_dataset("half", (size,), "f4"), facts)


def test_no_checkpoint_is_unpickled_into_a_call(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    stored = {"half": np.void(pickle.dumps(Call()))}
    assert loaded_with(tmp_path / "m", lambda x: x.update(stored), {"__BYTES__": True}) is None
    torch.save({"w": Call()}, tmp_path / "m.pt")
    with pytest.raises(waferc.Error, match="no checkpoint of plain data"):
        cstorch.load(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


def test_a_tensorflow_checkpoint_declares_no_more_than_it_holds(tmp_path):
    pytest.importorskip("tensorflow")
    foreign.save_tensorflow(tmp_path)
    next(tmp_path.glob("*.data-*")).write_bytes(b"12345")
    with pytest.raises(waferc.Error, match="more elements than its data files have bytes"):
        checkpoints.locate(tmp_path / "model.ckpt-1")
