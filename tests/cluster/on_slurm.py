"""Jobs on a real Slurm. `make test-slurm` starts one and names this file; nothing else finds it."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

REPOSITORY = Path(__file__).parents[2]
PLACE = ["sh", "-c", 'echo "task $SLURM_PROCID on $SLURMD_NODENAME"']


@pytest.fixture(autouse=True)
def slurm(site, monkeypatch, run, wait_until):
    monkeypatch.setenv("SLURM_CONF", os.environ["TEST_SLURM_CONF"])
    site.write_text("")
    yield
    wait_until(lambda: run("squeue", "--noheader") == (0, ""), 30)


def test_fc_mnist_trains_with_a_chief_and_workers(run, serve_command, monkeypatch, tmp_path):
    here = shutil.copytree(
        REPOSITORY / "examples" / "fc_mnist", "fc", ignore=shutil.ignore_patterns("model_dir")
    )
    monkeypatch.setenv("WAFERC_TOKEN", "sesame")
    _, address = serve_command("--target=200x200")
    script = ["python", "run.py", f"--cs_ip={address}"]
    code, said = run("csrun_cpu", *script, "--mode=compile_only", cwd=here)
    assert code == 0 and "Compiled the train step" in said, said
    flags = ["--tasks-per-node=4", "--cpus-per-task=2"]
    code, said = run("csrun_wse", *flags, *script, "--mode=train_and_eval", cwd=here)
    assert code == 0 and "Reused the compile of the train step" in said, said
    assert f"on the system at {address}" in said and "Slurm is not in use" not in said
    assert "Evaluation at step 500" in said and "accuracy 0.9" in said


def test_order_with_three_workers(numbered_job, run, serve_command):
    code, said = run(*numbered_job(3, "survey", serve_command("--target=12x12")[1]))
    assert code == 0, said
    found = json.loads(Path("found.json").read_text())
    assert (
        found["sharded"] == found["resumed"] == np.random.default_rng(0).permutation(100).tolist()
    )
    assert found["predictions"] == list(range(50))


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        (2, "worker 1 (task 2) failed (killed)"),
        (0, "the chief (task 0) failed (killed)"),
        ("server", "the system at ADDRESS: the connection is lost"),
    ],
)
def test_a_loss_ends_the_job_and_a_rerun_resumes(kill_and_rerun, victim, message):
    assert message in kill_and_rerun(victim)


@pytest.mark.parametrize("launcher", ["csrun_cpu", "csrun_wse"])
def test_arguments_and_exit_codes_pass_through_srun(run, launcher):
    # In one piece, or srun's own message could land in the middle.
    script = "import os, sys; print(os.environ['SLURMD_NODENAME'] + f' {sys.argv[1:]}'); exit(7)"
    arguments = ["$(touch made)", "a b", "*", "", "--nodes=9"]
    code, said = run(launcher, "python", "-c", script, *arguments)
    assert code == 7 and f"solo {arguments}" in said and not Path("made").exists()


def test_alloc_node_false_runs_in_place(run):
    assert run("csrun_cpu", "--alloc-node", "False", *PLACE) == (0, "task  on \n")


@pytest.mark.parametrize(
    ("flags", "on_the_chiefs_node"),
    [([], [0, 1, 2]), (["--cyclic"], [0, 2, 4]), (["--single-task-nodes=1"], [0])],
)
def test_tasks_land_where_the_flags_say(run, site, flags, on_the_chiefs_node):
    site.write_text("srun_args: [--partition=two]")
    code, said = run("csrun_wse", "--nodes=2", "--tasks-per-node=3", *flags, *PLACE)
    lines = [line.split() for line in said.splitlines() if line.startswith("task ")]
    nodes = {int(words[1]): words[3] for words in lines}
    assert code == 0 and sorted(nodes) == list(range(len(on_the_chiefs_node) + 3)), said
    assert sorted(task for task, node in nodes.items() if node == nodes[0]) == on_the_chiefs_node


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launcher_ends_the_job(spawn, wait_until, alive, tmp_path, number):
    job = spawn("csrun_wse", "--tasks-per-node=2", "sh", "-c", "touch $$.pid; exec sleep 600")
    wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    job.send_signal(number)
    assert job.wait(30) != 0
    wait_until(lambda: not any(alive(int(path.stem)) for path in tmp_path.glob("*.pid")), 30)


def test_a_job_in_a_container(run, site, numbered_job, tmp_path, monkeypatch):
    """The image is empty but for a marker: the machine's own programs are mounted into it."""
    if not (runtime := shutil.which("apptainer") or shutil.which("singularity")):
        pytest.skip("neither Apptainer nor Singularity is installed")
    # As for an ordinary user. Root's container asks for capabilities that a sandbox may lack.
    monkeypatch.setenv(f"{Path(runtime).name.upper()}_NO_PRIVS", "1")
    image = tmp_path / "image"
    for name in ("etc", "tmp", "proc", "sys", "dev", "root", "var/tmp"):
        (image / name).mkdir(parents=True)
    for name in ("marker", "etc/passwd", "etc/group"):
        (image / name).touch()
    system = [path for path in ("/usr", "/bin", "/lib", "/lib64") if Path(path).exists()]
    code, said = run(runtime, "exec", f"--bind={','.join(system)}", image, "/bin/true")
    if code:
        pytest.skip(f"{Path(runtime).name} cannot start a container here: {said.strip()}")
    mounts = [*system, sys.base_prefix, sys.prefix, str(REPOSITORY)]
    site.write_text(json.dumps({"image": str(image), "mount_dirs": mounts}))
    assert run("csrun_cpu", "/bin/sh", "-c", "ls /marker; pwd") == (0, f"/marker\n{tmp_path}\n")
    command = [sys.executable if word == "python" else word for word in numbered_job(2)]
    code, said = run(*command, "count", "0.0.0.0", 6)
    assert code == 0 and Path("m", "model.ckpt-6.safetensors").exists(), said
