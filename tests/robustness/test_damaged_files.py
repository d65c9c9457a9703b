"""A slice of the damage that `make fuzz` does, and cases that once ended in a traceback."""

import json
import shutil

import numpy as np
import pytest

import waferc
from benchmarks.fuzz.files.kinds import KINDS
from benchmarks.fuzz.files.trials import Sample
from dialects.text import parse_module
from estimator_api.loop.inputs import Position
from estimator_api.params import read_params
from estimator_api.storage import checkpoints
from estimator_api.storage.checkpoints import Checkpoint
from tests.fixtures.record import FOLDER
from wafer_model.target import resolve_target
from waferc.cli.npz import read_arrays, write_arrays

# Each use of these traces or compiles several layers, or a training step.
COSTLY = {"resealed-training", "resealed-relays", "resealed-checkpoint", "params"}
COSTLY |= {"resealed-shared-batch", "resealed-chain", "config"}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind in COSTLY)) for kind in KINDS]
)
def test_damage_ends_in_a_short_error_or_does_no_harm(kind, tmp_path):
    sample = Sample(KINDS[kind], tmp_path)
    assert sample.refusal(None) is None
    refusals = [sample.refusal(seed) for seed in range(60 if kind in COSTLY else 12)]
    assert any(refusals)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("programs.json", '"width": 1, "height": 1}', '"width": 2147483647, "height": 1}', "width"),
        ("programs.json", '"step": ', f'"step": {10**30}', "step"),
        ("compile_report.json", '"batch"', '"no_batch"', "batch"),
    ],
)
def test_a_resealed_artifact_names_the_field_at_fault(name, old, new, cause, tmp_path):
    shutil.copytree(FOLDER / "streamed_training-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    waferc.seal(tmp_path)
    with pytest.raises(waferc.Error, match=f"{name} is damaged .*{cause}"):
        waferc.load(tmp_path)


@pytest.mark.parametrize("change", [lambda x: x + 0.5, lambda x: x.astype(np.int64) + 2**32])
def test_an_index_map_is_not_rounded_or_wrapped_in_silence(change, tmp_path):
    shutil.copytree(FOLDER / "inference-1", tmp_path, dirs_exist_ok=True)
    maps = read_arrays(path := tmp_path / "index_maps.npz")
    write_arrays(path, {name: change(array) for name, array in maps.items()})
    waferc.seal(tmp_path)
    with pytest.raises(waferc.Error, match="integers that fit in 32 bits"):
        waferc.load(tmp_path)


def test_no_damaged_byte_of_an_npz_changes_its_array_in_silence(tmp_path):
    np.savez_compressed(path := tmp_path / "feeds.npz", x=(x := np.arange(2000) % 7))
    sound = path.read_bytes()
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        try:
            found = read_arrays(path)
        except waferc.Error:
            continue
        assert all(np.array_equal(array, x) for array in found.values())


@pytest.mark.parametrize(
    ("step", "position"),
    [(-1, Position()), (0.5, Position()), (1, Position(-1)), (1, Position(shards=["x"]))],
)
def test_a_checkpoint_needs_counts_that_a_run_can_resume_from(step, position, tmp_path):
    path = checkpoints.save(tmp_path, Checkpoint({"global_step": np.array(step)}, position), None)
    with pytest.raises(checkpoints.DamagedCheckpoint, match="whole number"):
        checkpoints.locate(path)


@pytest.mark.parametrize("value", ["!!bool maybe", "!!int ''", "!!timestamp x", "!!set [1]"])
def test_a_params_value_that_belies_its_tag_is_refused(value, tmp_path):
    (path := tmp_path / "params.yaml").write_text(f"a: {value}")
    with pytest.raises(waferc.Error, match=r"params\.yaml"):
        read_params(path)


def test_a_target_file_may_write_its_numbers_as_text_or_with_a_point(tmp_path):
    region = {"x": 4.0, "y": "1", "width": 2, "height": 3}
    (path := tmp_path / "target.json").write_text(
        json.dumps({"version": "1", "unusable": [region]})
    )
    assert str(*resolve_target(path).unusable) == "2x3 at (4, 1)"


def test_a_target_key_may_appear_once(tmp_path):
    (path := tmp_path / "target.json").write_text('{"width": 8, "Width": 9}')
    with pytest.raises(waferc.Error, match="'width' appears twice"):
        resolve_target(path)


@pytest.mark.parametrize("number", ["9" * 5000, str(2**63)], ids=["digits", "bits"])
def test_an_enormous_number_in_ir_text_is_refused(number):
    with pytest.raises(waferc.Error, match=r"cannot be parsed|outside any fabric"):
        parse_module(f'fabric.routes {{name = "r", rows = [[{number}, 0, 1, 1, 0, 1, 1, 0]]}}')


def test_an_error_that_quotes_much_keeps_its_place_and_remedy(tmp_path):
    (path := tmp_path / "target.json").write_text(json.dumps({"base": "x" * 10**5}))
    with pytest.raises(waferc.Error, match=r"target\.json: base .{,1000} Use wse2 or wse3\.$"):
        resolve_target(path)


def test_a_parse_error_does_not_quote_an_enormous_line():
    with pytest.raises(waferc.Error, match=r"^<text>:2: .{,100}$"):
        parse_module("\n%0 = " + "9" * 5000)
