"""csrun_cpu and csrun_wse with plain commands: flags, site defaults, exits and signals."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from estimator_api.cluster import launchers, local

PYTHON = [sys.executable, "-S", "-c"]
# Task 2 starts a process of its own. Each task notes its processes, and then waits.
WAITING = """
import os, subprocess, time
index, pids = os.environ["CSRUN_TASK"], [os.getpid()]
if index == "2":
    pids.append(subprocess.Popen(["sleep", "600"]).pid)
with open("." + index, "w") as file:
    print(*pids, file=file)
os.rename("." + index, index + ".pids")
time.sleep(600)
"""


@pytest.fixture
def launch(monkeypatch, capsys):
    """Runs a launcher in this process, for what starts nothing."""

    def run(line):
        name, *arguments = shlex.split(line)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with pytest.raises(SystemExit) as stop:
            getattr(launchers, name)()
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def srun_for(launch):
    def components(flags):
        code, said = launch(f"csrun_wse --dry-run --scheduler slurm {flags} python run.py")
        assert code == 0 and said.startswith("srun --unbuffered --kill-on-bad-exit=1")
        return [part.split() for part in said.split(" : ")]

    return components


@pytest.mark.parametrize(
    "flags",
    [
        "--nodes=3 --tasks_per_worker=5 --cpus_per_task=16",
        "--total-nodes 3 --tasks-per-node 5 --cpus-per-task 16",
        "--total_nodes=3 --tasks-per-worker 5 --CPUS-PER-TASK=16 --",
    ],
)
def test_every_spelling_gives_the_same_srun(srun_for, flags):
    (words,) = srun_for(flags)
    assert {"--nodes=3", "--ntasks=15", "--ntasks-per-node=5", "--cpus-per-task=16"} <= set(words)
    assert "--distribution=block" in words and words[-2:] == ["python", "run.py"]


def test_single_task_nodes_and_the_wafer_get_components_of_their_own(srun_for, site):
    chief, rest = srun_for("--nodes 4 --tasks-per-node 5 --single-task-nodes 1 --cyclic")
    assert {"--nodes=1", "--ntasks=1"} <= set(chief)
    assert {"--nodes=3", "--ntasks=15", "--distribution=cyclic"} <= set(rest)
    site.write_text("gres: cs:1")
    chief, rest = srun_for("--nodes 3 --tasks-per-node 2")
    assert {"--gres=cs:1", "--nodes=1", "--ntasks=2"} <= set(chief)
    assert "--ntasks=4" in rest and "--gres=cs:1" not in rest


def test_flags_override_site_defaults_however_the_file_was_saved(srun_for, site):
    text = (
        "Version: 1\r\nTotal-Nodes: 2\r\nTASKS_PER_NODE: 4\r\nsrun_args: [-p, wafer]\r\nimage:\r\n"
    )
    for encoding in ("utf-8-sig", "utf-16"):
        site.write_bytes(text.encode(encoding))
        assert {"--ntasks=8", "-p", "wafer"} <= set(srun_for("")[0])
        assert "--ntasks=12" in srun_for("--nodes 3")[0]


def test_a_container_gets_the_mounts(launch, site, tmp_path):
    for name in ("site data", "a", "b:c", "image.sif"):
        Path(name).mkdir()
    site.write_text("image: image.sif\ncontainer_runtime: singularity\nmount_dirs: [site data]")
    code, said = launch("csrun_cpu --dry-run --alloc-node False --mount-dirs a,b:c python 'x y'")
    folders = [tmp_path, *(tmp_path / name for name in ("site data", "a", "b:c"))]
    mounts = [f"--mount=type=bind,src={path},dst={path}" for path in folders]
    rest = [f"--pwd={tmp_path}", str(tmp_path / "image.sif"), "python", "x y"]
    assert (code, shlex.split(said)) == (0, ["singularity", "exec", "--no-eval", *mounts, *rest])
    said = launch("csrun_cpu --dry-run --scheduler=slurm --alloc_node=true python")[1]
    assert said.startswith("srun") and "--exclusive singularity exec" in said


@pytest.mark.parametrize(
    ("line", "defaults", "status", "message"),
    [
        ("csrun_wse --node=2 true", "", 2, "--node is unknown. Did you mean '--nodes'?"),
        ("csrun_cpu --nodes=2 true", "", 2, "--nodes is unknown"),
        ("csrun_wse --nodes 0 true", "", 2, "--nodes: '0' is not understood"),
        ("csrun_wse --nodes python run.py", "", 2, "Give a whole number"),
        ("csrun_wse --nodes", "", 2, "'--nodes' requires an argument"),
        ("csrun_wse --nodes 2", "", 2, "no command is given"),
        ("csrun_wse --single-task-nodes 2 true", "", 2, "only 1 node"),
        ("csrun_cpu --alloc-node maybe true", "", 2, "Give True or False"),
        ("csrun_cpu --mount-dirs nowhere true", "", 1, "nowhere does not exist"),
        ("csrun_wse --scheduler slurm --dry-run cut -d :", "", 1, "a lone ':'"),
        ("csrun_cpu true", "nodez: 2", 1, "'nodez' is unknown. Did you mean 'nodes'?"),
        ("csrun_cpu true", "nodes: [", 1, "not valid YAML"),
        ("csrun_cpu true", "version: 2", 1, "Upgrade waferc"),
        ("csrun_cpu true", "image: lost.sif", 1, "lost.sif does not exist"),
    ],
)
def test_mistakes(launch, site, line, defaults, status, message):
    site.write_text(f"scheduler: local\n{defaults}")
    # Should the mistake pass, the launcher must not replace the process of the tests.
    code, said = launch(line.replace(" ", " --dry-run ", 1))
    assert code == status and message in said and len(said.splitlines()) == 1


def test_tasks_are_capped_by_memory_and_cpus_by_the_machine(launch, site, monkeypatch):
    site.write_text("scheduler: local")
    monkeypatch.setattr(local, "available_memory", lambda: 9 * 2**29)
    code, said = launch(
        "csrun_wse --dry-run --nodes=3 --tasks_per_worker=5 --cpus_per_task=9999 ls"
    )
    assert code == 0 and said.count("CSRUN_TASK=") == 4
    assert "4 task(s) run on this machine" in said and "does not allow 15" in said
    assert "CPU(s), not 9999" in said


@pytest.mark.parametrize("launcher", ["csrun_cpu", "csrun_wse", "csrun_wse --tasks-per-node 3"])
def test_arguments_and_exit_codes_pass_untouched(run, launcher):
    arguments = ["$(touch made)", "a b", "*", "", "--nodes=9", "'\"; é\n"]
    script = "import json, os, sys; os.write(1, json.dumps(sys.argv[1:]).encode()); sys.exit(7)"
    code, said = run(*launcher.split(), *PYTHON, script, *arguments)
    assert code == 7 and json.dumps(arguments) in said and not Path("made").exists()
    code, said = run(*launcher.split(), "no-such-command")
    assert code == 127 and "no-such-command: there is no such command" in said


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="pins CPUs")
def test_each_task_learns_its_place_and_gets_its_cpus(run):
    script = (
        "import os; e = os.environ; open(e['CSRUN_TASK'] + '.txt', 'w')"
        ".write(f\"{e['CSRUN_TASKS']} {len(os.sched_getaffinity(0))} {e['CSRUN_JOB_DIR']}\")"
    )
    flags = ["--nodes=3", "--single-task-nodes=1", "--tasks-per-node=2", "--cpus-per-task=1"]
    assert run("csrun_wse", *flags, *PYTHON, script)[0] == 0
    (told,) = {Path(f"{index}.txt").read_text() for index in range(5)}
    assert told.startswith("5 1 ") and not Path(told[4:]).exists()


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        (0, signal.SIGKILL, 137, "the chief (task 0) was ended by signal 9"),
        (1, signal.SIGKILL, 137, "worker 0 (task 1) was ended by signal 9"),
        (None, signal.SIGTERM, 143, ""),
        (None, signal.SIGINT, 130, "KeyboardInterrupt"),
    ],
)
def test_a_job_ends_whole(spawn, wait_until, alive, tmp_path, victim, number, status, message):
    job = spawn("csrun_wse", "--tasks-per-node=3", *PYTHON, WAITING)
    wait_until(lambda: len(list(tmp_path.glob("*.pids"))) == 3)
    pids = [int(pid) for i in range(3) for pid in Path(f"{i}.pids").read_text().split()]
    os.kill(job.pid if victim is None else pids[victim], number)
    assert message in job.communicate(timeout=30)[0] and job.returncode == status
    wait_until(lambda: not any(map(alive, pids)), 5)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signal to orphans")
def test_tasks_do_not_outlive_a_killed_launcher(spawn, wait_until, alive, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    job = spawn("csrun_wse", "--tasks-per-node=2", *PYTHON, WAITING)
    wait_until(lambda: len(list(tmp_path.glob("*.pids"))) == 2)
    job.kill()
    wait_until(lambda: not any(alive(int(p.read_text())) for p in tmp_path.glob("*.pids")), 30)


@pytest.mark.skipif(os.path.exists("/etc/slurm/slurm.conf"), reason="this machine has a Slurm")
def test_slurm_is_used_if_it_is_there_and_configured(launch, site, monkeypatch, tmp_path):
    def uses_srun():
        return launch("csrun_wse --dry-run ls")[1].startswith("srun ")

    site.write_text("")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not uses_srun()
    for name in ("srun", "sinfo"):
        Path(name).write_text("#!/bin/sh\n")
        Path(name).chmod(0o755)
    assert uses_srun()
    complaint = "sinfo: fatal: Could not establish a configuration source"
    Path("sinfo").write_text(f"#!/bin/sh\necho {complaint} >&2; exit 1\n")
    assert not uses_srun()
