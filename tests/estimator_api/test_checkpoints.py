"""Stopping, crashing and resuming."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from estimator_api import CSEstimatorSpec, Error, get_variable
from estimator_api.storage import checkpoints

SCRIPT = """
import os, signal, sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
import numpy as np
from conftest import small_model
from estimator_api import CerebrasEstimator, CSRunConfig

def input_fn():
    for number in range(9):
        random = np.random.default_rng(number)
        yield random.standard_normal((7, 5)), random.integers(3, size=7)

def fsync_then_die(descriptor, real=os.fsync):
    for partial in Path(sys.argv[2]).glob(".model.ckpt-6*"):
        os.truncate(partial, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    real(descriptor)

if sys.argv[3] == "die":
    os.fsync = fsync_then_die
config = CSRunConfig("local", cs_config={"target": "40x40"}, save_checkpoints_steps=3)
CerebrasEstimator(small_model, sys.argv[2], None, config, {"dropout": 0.3}).train(input_fn)
"""


class Killed(BaseException):
    pass


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert all(found[name].tobytes() == expected[name].tobytes() for name in expected)


def test_a_checkpoint_moves_between_wafer_and_host(small, assert_matches):
    def estimator(name):
        return small.estimator(name, params={"dropout": 0.3}, cs_ip="local")

    mixed = estimator("mixed")
    for use_cs in (True, False, True):
        mixed.train(small.input_fn, steps=2, use_cs=use_cs)
    assert_matches(
        mixed, small.weights(estimator("host").train(small.input_fn, steps=6, use_cs=False))
    )


@pytest.mark.parametrize("cs_ip", [pytest.param(None, marks=pytest.mark.slow), "local"])
def test_a_run_stopped_at_any_write_resumes_to_the_same_bits(small, cs_ip, monkeypatch):
    def train(name):
        config = {"cs_ip": cs_ip, "save_checkpoints_steps": 3, "keep_checkpoint_max": 1}
        return small.estimator(name, params={"dropout": 0.3}, **config).train(small.input_fn)

    expected = small.weights(train("unbroken"))
    real = Path.replace
    # Before the first checkpoint lands, after one has, and after the input's last batch.
    for step, lands in ((3, False), (6, True), (9, True)):

        def replace(path, target, step=step, lands=lands):
            if lands or f"ckpt-{step}" not in path.name:
                real(path, target)
            if f"ckpt-{step}" in path.name:
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Path, "replace", replace)
            train("broken")
    assert_identical(small.weights(train("broken")), expected)


@pytest.mark.slow
def test_a_process_killed_in_the_middle_of_a_save_resumes_to_the_same_bits(tmp_path):
    def run(name, fate):
        (tmp_path / name).mkdir(exist_ok=True)
        command = [sys.executable, "-c", SCRIPT, Path(__file__).parent, tmp_path / name, fate]
        return subprocess.run(command, check=False).returncode

    assert run("broken", "die") == -signal.SIGKILL
    assert checkpoints.newest(tmp_path / "broken").step == 3
    assert run("broken", "live") == run("unbroken", "live") == 0
    assert not list(tmp_path.glob("broken/.*partial"))
    assert_identical(*(checkpoints.newest(tmp_path / n).variables for n in ("broken", "unbroken")))


def test_no_batch_is_repeated_or_skipped(small):
    seen = []

    def model_fn(features, mode):
        call = (lambda x: seen.append(int(x[0])), [features])
        return CSEstimatorSpec(mode, call, loss=get_variable("w", ()), train_op=optax.sgd(1.0))

    def counting(start, fail_at=None):
        for number in range(start, start + 6):
            if number == fail_at:
                raise OSError("the data is gone")
            yield np.array([number])

    estimator = small.estimator(model_fn=model_fn).train(lambda: counting(0), steps=2)
    with pytest.raises(Error, match=r"input_fn \(test_checkpoints.py:\d+\): OSError: the data"):
        estimator.train(lambda: counting(0, fail_at=4))
    estimator.train(lambda: counting(0), steps=2).train(lambda: counting(0), steps=1)
    estimator.train(lambda: counting(10), steps=2)
    assert seen == [0, 1, 2, 3, 4, 5, 0, 10, 11]


def test_a_full_disk_loses_no_checkpoint(small, monkeypatch):
    estimator = small.estimator(keep_checkpoint_max=1).train(small.input_fn, steps=2)
    before = small.weights(estimator)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Error, match=r"model.ckpt-4.safetensors: cannot be written: No space left"):
        estimator.train(small.input_fn, steps=2)
    assert_identical(small.weights(estimator), before)
    assert not list(Path(estimator.model_dir).glob(".*"))


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-9],
    "one bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "position": lambda data: data.replace(b'batches\\": 4', b'batches\\": 5'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_passed_over(small, damage, caplog):
    estimator = small.estimator(save_checkpoints_steps=2, keep_checkpoint_max=2)
    expected = small.weights(estimator.train(small.input_fn, steps=4))
    path = Path(estimator.latest_checkpoint())
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert_identical(small.weights(estimator.train(small.input_fn, max_steps=4)), expected)
    assert "model.ckpt-4.safetensors: damaged" in caplog.text
    assert "Using model.ckpt-2.safetensors" in caplog.text


def test_no_run_starts_afresh_over_checkpoints_that_it_cannot_use(small, tmp_path, monkeypatch):
    estimator = small.estimator().train(small.input_fn, steps=1)

    def other_model(features, mode):
        return CSEstimatorSpec(mode, loss=get_variable("other", ()), train_op=optax.sgd(1.0))

    with pytest.raises(Error, match=r"lacks 1 of the model's variables, such as 'other'"):
        small.estimator(model_fn=other_model).train(small.input_fn)
    with monkeypatch.context() as patch, pytest.raises(Error, match="Upgrade waferc"):
        patch.setattr(checkpoints, "VERSION", 0)
        estimator.train(small.input_fn)
    Path(estimator.latest_checkpoint()).write_bytes(b"rubbish")
    with pytest.raises(Error, match="no earlier checkpoint is sound"):
        estimator.train(small.input_fn)


def test_every_element_type_comes_back(tmp_path):
    types = (jnp.bfloat16, np.float16, np.bool_, np.uint32, np.int64)
    variables = {np.dtype(kind).name: np.arange(6).reshape(2, 3).T.astype(kind) for kind in types}
    variables["global_step"] = np.array(3)
    found = checkpoints.load(checkpoints.save(tmp_path, checkpoints.Checkpoint(variables), 0))
    assert_identical(found.variables, variables)
    assert found.variables["global_step"].shape == ()
