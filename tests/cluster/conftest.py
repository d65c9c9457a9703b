"""Systems on loopback, and commands run as a user would."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from wafer_model.server.system import Server
from wafer_model.target import resolve_target

BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """The site's defaults. They keep the tests away from any Slurm that this machine may have."""
    for name in [name for name in os.environ if name.startswith(("WAFERC_", "CSRUN_", "SLURM_"))]:
        monkeypatch.delenv(name)
    path = tmp_path / "csrun.yaml"
    path.write_text("scheduler: local\nmemory_per_task_mib: 1\n")
    monkeypatch.setenv("CSRUN_CONFIG", str(path))
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return path


@pytest.fixture
def serve():
    """Starts a system in this process."""
    systems = []

    def start(target="12x12", **settings):
        systems.append(Server(resolve_target(target), **settings))
        return systems[-1]

    yield start
    for system in systems:
        system.stop()


@pytest.fixture
def spawn():
    """Starts a command, with its stdout and stderr in one pipe. None outlives the test."""
    started = []
    # A suite that runs in the background ignores SIGINT, and its commands would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(*command, **settings):
        pipes = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "stdin": subprocess.DEVNULL,
        }
        started.append(subprocess.Popen(list(map(str, command)), text=True, **pipes | settings))
        return started[-1]

    yield start
    signal.signal(signal.SIGINT, before)
    for process in started:
        with process:
            process.terminate()


@pytest.fixture
def run(spawn):
    """Gives a command's exit code and all that it said."""

    def run_command(*command, **settings):
        process = spawn(*command, **settings)
        said = process.communicate(timeout=240)[0]
        return process.returncode, said

    return run_command


@pytest.fixture
def serve_command(spawn):
    """Starts `waferc serve`, and gives its process and its address."""

    def start(*flags):
        process = spawn("waferc", "serve", "--port", "0", *flags)
        return process, re.search(r"at (127\.0\.0\.1:\d+)$", process.stdout.readline())[1]

    return start


@pytest.fixture
def wait_until():
    def wait(condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the awaited thing never happened"
            time.sleep(0.02)

    return wait


@pytest.fixture
def alive():
    def is_alive(pid):
        asked = subprocess.run(
            ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
        )
        return bool(asked.stdout.strip()) and not asked.stdout.strip().startswith("Z")

    def from_proc(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    return from_proc if Path("/proc/self").exists() else is_alive


@pytest.fixture
def numbered_job():
    """The command of a job with this many workers."""

    def command(workers, *arguments):
        script = Path(__file__).with_name("numbered_job.py")
        return ["csrun_wse", f"--tasks-per-node={workers + 1}", "python", script, *arguments]

    return command


@pytest.fixture
def kill_and_rerun(numbered_job, serve_command, spawn, run, wait_until, alive):
    """Kills a task or the server, checks the end and a rerun, and gives what the job said."""

    def steps_used():
        lines = Path("used.txt").read_text().splitlines() if Path("used.txt").exists() else []
        return [list(map(int, line.split())) for line in lines]

    def check(victim, number=signal.SIGKILL):
        server, address = serve_command("--target=12x12")
        job = spawn(*numbered_job(2, "count", address, 10**5))
        wait_until(lambda: len(steps_used()) > 12 or job.poll() is not None)
        assert job.poll() is None, job.stdout.read()
        pids = [int(Path(f"{task}.pid").read_text()) for task in range(3)]
        os.kill(server.pid if victim == "server" else pids[victim], number)
        said = job.communicate(timeout=30)[0]
        assert job.returncode and "Traceback" not in said, said
        assert not any(map(alive, pids)) and not list(Path().glob(".csrun-*"))

        said = said.replace(address, "ADDRESS")
        if victim == "server":
            server.kill()
            _, address = serve_command("--target=12x12")
        saved = max(int(re.search(r"\d+", path.name)[0]) for path in Path("m").glob("model.ckpt*"))
        Path("used.txt").unlink()
        code, rerun = run(*numbered_job(2, "count", address, saved + 6))
        assert code == 0 and saved >= 10, rerun
        steps = range(saved + 1, saved + 7)
        assert steps_used() == [[step, *range(4 * step - 4, 4 * step)] for step in steps]
        return said

    return check
