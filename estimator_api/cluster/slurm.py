"""Runs a job's tasks through one call of `srun`."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from estimator_api.cluster import processes
from estimator_api.cluster.settings import Settings
from estimator_api.cluster.task import task_name
from wafer_model.errors import Error

_FAILURE = re.compile(rb"srun: error: \S+: tasks? (\d+)[\d,-]*: ([^\r\n]+)[\r\n]")


def uses_slurm(settings: Settings) -> bool:
    found = shutil.which("srun")
    if settings.scheduler == "slurm" and not found and not settings.dry_run:
        raise Error(
            "scheduler: it is slurm, but srun is not on PATH. Load Slurm's commands, or give "
            "--scheduler local."
        )
    if settings.scheduler != "auto":
        return settings.scheduler == "slurm"
    return found is not None and not _is_unconfigured()


def _is_unconfigured() -> bool:
    """A workstation may have Slurm's commands and no cluster. Any other fault is srun's to tell."""
    named = os.environ.keys() & {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID"}
    if named or os.path.exists("/etc/slurm/slurm.conf"):
        return False
    srun, sinfo = (shutil.which(name) or "" for name in ("srun", "sinfo"))
    if os.path.dirname(srun) != os.path.dirname(sinfo):
        return False
    try:
        asked = subprocess.run([sinfo], stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"Could not establish a configuration source" in asked.stderr


def _check_words(command: Sequence[str]) -> list[str]:
    # srun would take what follows a lone colon as another component of the job.
    if ":" in command:
        raise Error(
            "the command has a lone ':' as an argument, which srun takes as its own. Join it to "
            "its flag, as in --separator=:"
        )
    return list(command)


def one_node_command(settings: Settings, command: Sequence[str]) -> list[str]:
    terminal = "--pty" if os.isatty(0) and os.isatty(1) else "--unbuffered"
    flags = [terminal, "--kill-on-bad-exit=1", "--export=ALL", "--nodes=1", "--ntasks=1"]
    return ["srun", *flags, "--exclusive", *settings.srun_args, *_check_words(command)]


def job_command(settings: Settings, command: Sequence[str]) -> list[str]:
    """Nodes that differ, in their tasks or by the wafer's gres, are components of their own."""
    single = settings.single_task_nodes
    groups = [(single, 1), (settings.nodes - single, settings.tasks_per_node)]
    groups = [group for group in groups if group[0]]
    if settings.gres and groups[0][0] > 1:
        groups[:1] = [(1, groups[0][1]), (groups[0][0] - 1, groups[0][1])]
    words = ["srun", "--unbuffered", "--kill-on-bad-exit=1", "--quit-on-interrupt"]
    for number, (nodes, each) in enumerate(groups):
        words += [":"] if number else [f"--gres={settings.gres}"] if settings.gres else []
        words += [f"--nodes={nodes}", f"--ntasks={nodes * each}", f"--ntasks-per-node={each}"]
        words += [f"--cpus-per-task={settings.cpus_per_task}"] if settings.cpus_per_task else []
        words += [f"--distribution={'cyclic' if settings.cyclic else 'block'}", "--export=ALL"]
        words += [*settings.srun_args, *_check_words(command)]
    return words


def run_job(srun: Sequence[str], environment: Mapping[str, str]) -> int:
    """srun's exit status. Its messages pass through, and the first failed task is named."""
    process = processes.start(srun, environment, signal.SIGTERM, stderr=subprocess.PIPE)
    assert process.stderr is not None
    failures, tail = [], b""
    with process, processes.catching_signals(process.send_signal):
        while chunk := os.read(process.stderr.fileno(), 2**16):
            with contextlib.suppress(OSError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.flush()
            failures += _FAILURE.findall(tail + chunk)
            tail = (tail + chunk).rpartition(b"\n")[2][-1000:]
    if process.returncode and failures:
        index, cause = failures[0]
        how = cause.decode(errors="replace").strip().lower()
        processes.tell(
            "csrun_wse", f"{task_name(int(index))} failed ({how}), so the job has ended."
        )
    return processes.exit_status(process.returncode)
