"""Whole jobs, as local processes: sharding, order, failures and the manual's command lines."""

import json
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from wafer_model.server import inbox

FC_MNIST = Path(__file__).parents[2] / "examples" / "fc_mnist"


@pytest.mark.parametrize("system", ["remote", pytest.param("0.0.0.0", marks=pytest.mark.slow)])
def test_three_workers_use_each_sample_once_in_a_fixed_order(
    numbered_job, run, serve, monkeypatch, system
):
    delivered, take = set(), inbox.Inbox.take

    def noting_take(self, worker, number):
        delivered.add(worker)
        return take(self, worker, number)

    monkeypatch.setattr(inbox.Inbox, "take", noting_take)
    monkeypatch.setenv("WAFERC_TOKEN", "sesame")
    cs_ip = serve(token="sesame").address if system == "remote" else system
    code, said = run(*numbered_job(3, "survey", cs_ip))
    assert code == 0 and "Traceback" not in said, said
    found = json.loads(Path("found.json").read_text())

    shuffled = np.random.default_rng(0).permutation(100).tolist()
    assert found["sharded"] == found["resumed"] == found["without workers"] == shuffled
    seeded = np.random.RandomState(0).permutation(100).tolist()
    assert found["skipping"] == found["skipping resumed"] == seeded
    assert "read different data by batch 0" in found["unseeded"]
    assert "worker 1 (task 2): input_fn (numbered_job.py:" in found["failing"]
    assert "the disk is gone" in found["failing"]
    assert found["predictions"] == list(range(50))
    assert found["evaluation"]["mean"] == pytest.approx(49.5)
    for task in range(4):
        assert json.loads(Path(f"evaluation{task}.json").read_text()) == found["evaluation"]
    assert delivered == ({0, 1, 2} if system == "remote" else set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        (2, signal.SIGKILL, "worker 1 (task 2) was ended by signal 9"),
        (0, signal.SIGKILL, "the chief (task 0) was ended by signal 9"),
        ("server", signal.SIGKILL, "the system at ADDRESS: the connection is lost"),
        (1, signal.SIGSTOP, "worker 0 (task 1) is gone"),
        ("server", signal.SIGSTOP, "the system at ADDRESS: the connection is lost"),
    ],
)
def test_a_loss_ends_the_job_and_a_rerun_resumes(kill_and_rerun, victim, number, message):
    assert message in kill_and_rerun(victim, number)


@pytest.mark.slow
def test_the_manuals_command_lines(run, spawn, site, tmp_path):
    site.write_text("scheduler: local")
    here = shutil.copytree(FC_MNIST, tmp_path / "fc", ignore=shutil.ignore_patterns("model_dir"))

    def said_by(line):
        code, said = run(*shlex.split(line), cwd=here)
        assert code == 0 and "Traceback" not in said, said
        return said

    for program, typed in (("bash", "echo $((6 * 7))"), ("python", "print(6 * 7)")):
        shell = spawn("csrun_cpu", program, stdin=subprocess.PIPE)
        assert shell.communicate(typed)[0] == "42\n"
    said = said_by("csrun_cpu python run.py")
    assert "model.ckpt-500" in said and "Compiled" not in said
    shutil.rmtree(here / "model_dir")
    assert "It fits" in said_by("csrun_cpu python run.py --mode=validate_only")
    assert "Compiled" in said_by("csrun_cpu python run.py --mode=compile_only --cs_ip=0.0.0.0")
    assert "Workers needed" in said_by("cs_input_analyzer python run.py --mode=train")
    assert "Reused" in said_by("csrun_wse python run.py --mode=train --cs_ip=0.0.0.0")
    alone = (checkpoint := here / "model_dir" / "model.ckpt-500.safetensors").read_bytes()
    for path in here.glob("model_dir/model.ckpt*"):
        path.unlink()
    many = "--nodes=3 --tasks_per_worker=5 --cpus_per_task=16"
    assert "task(s) run" in said_by(f"csrun_wse {many} python run.py --mode=train --cs_ip=0.0.0.0")
    assert checkpoint.read_bytes() == alone
    flags = "--params configs/params.yaml --model_dir out"
    said_by(f"csrun_wse python run.py --mode=train {flags} --cs_ip=0.0.0.0")
    assert (here / "out" / checkpoint.name).exists()
    assert "accuracy 0.9" in said_by("csrun_wse python run.py --mode=eval --cs_ip=0.0.0.0")
    assert "1000 predictions" in said_by("csrun_wse python run.py --mode=predict --cs_ip=0.0.0.0")
