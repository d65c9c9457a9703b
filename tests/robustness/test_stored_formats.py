"""What an earlier waferc wrote still works, and what a later one writes is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import waferc
from benchmarks.fuzz.files import samples
from estimator_api.storage import checkpoints
from tests.fixtures import record
from wafer_model.artifact import folder as artifact
from wafer_model.target import TARGET_FORMAT, resolve_target
from waferc.cli.npz import read_arrays


def every_version(*kinds):
    return [f"{kind}-{n + 1}" for kind in kinds for n in range(record.VERSIONS[kind])]


def assert_as_recorded(found, name):
    expected = read_arrays(record.FOLDER / f"{name}.expected.npz")
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, 1e-5, 1e-6, err_msg=key, strict=True)


def checkpoint_header(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()[checkpoints.METADATA_KEY])


@pytest.mark.parametrize("name", every_version(*record.VERSIONS))
def test_every_format_version_has_a_fixture(name):
    folder = record.FOLDER / name
    assert folder.is_dir(), "run `python -m tests.fixtures.record`"
    if name.startswith("checkpoint"):
        header = checkpoint_header(*checkpoints.paths_in(folder))
    else:
        header = json.loads((folder / artifact.MANIFEST).read_text())
    assert name.endswith(f"-{header['version']}")


@pytest.mark.parametrize("engine", ["fast", "tiles"])
@pytest.mark.parametrize("name", every_version(*record.ARTIFACTS))
def test_a_kept_artifact_gives_its_recorded_values(name, engine, tmp_path):
    program = waferc.load(record.FOLDER / name)
    program.verify()
    feeds = read_arrays(record.FOLDER / f"{name}.inputs.npz")
    assert_as_recorded(record.after_some_steps(program, feeds, engine), name)
    program.save(tmp_path)
    assert waferc.load(tmp_path).report["cycles_per_step"] > 0


@pytest.mark.parametrize("name", every_version("checkpoint"))
def test_a_kept_checkpoint_resumes_to_its_recorded_values(name, tmp_path):
    assert_as_recorded(record.after_resuming(record.FOLDER / name, tmp_path), name)


def test_all_that_a_run_stores_carries_a_version(tmp_path):
    estimator = samples.estimator(tmp_path).train(samples.input_fn, steps=1)
    assert checkpoint_header(estimator.latest_checkpoint())["version"] == checkpoints.VERSION
    samples.inference().save(tmp_path / "artifact")
    # The manifest's version stands for the files that it lists.
    files = [path for path in tmp_path.rglob("*.json") if path.name != artifact.PROGRAMS]
    versioned = {path.name for path in files if "version" in json.loads(path.read_text())}
    assert versioned == {path.name for path in files} >= {"performance.json", artifact.REPORT}


@pytest.mark.parametrize(
    ("version", "remedy"),
    [(artifact.VERSION + 1, "Upgrade waferc"), *((odd, "damaged") for odd in (0, "1", None))],
)
def test_an_artifact_of_another_version_is_refused(version, remedy, tmp_path):
    folder = Path(shutil.copytree(record.FOLDER / "inference-1", tmp_path / "artifact"))
    (folder / artifact.MANIFEST).write_text(
        json.dumps({"format": artifact.FORMAT, "version": version})
    )
    with pytest.raises(waferc.Error, match=remedy):
        waferc.load(folder)


def test_a_later_checkpoint_is_refused_and_kept(tmp_path):
    shutil.copytree(record.FOLDER / "checkpoint-1", tmp_path, dirs_exist_ok=True)
    header = json.dumps({"version": checkpoints.VERSION + 1})
    later = tmp_path / "model.ckpt-9.safetensors"
    safetensors.numpy.save_file({}, later, {checkpoints.METADATA_KEY: header})
    with pytest.raises(waferc.Error, match="Upgrade waferc"):
        samples.estimator(tmp_path).train(samples.input_fn, steps=1)
    assert later.exists()


def test_a_later_target_file_is_refused(tmp_path):
    (path := tmp_path / "target.json").write_text(json.dumps({"version": TARGET_FORMAT + 1}))
    with pytest.raises(waferc.Error, match="Upgrade waferc"):
        resolve_target(path)
