"""Runs a job's tasks as processes of this machine."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from estimator_api.cluster import processes, task
from estimator_api.cluster.settings import Settings
from estimator_api.loop.cpus import thread_environment

# After one task fails, the others may end by themselves: the chief then saves a checkpoint.
OWN_END_SECONDS, TERMINATE_SECONDS = 5, 5
_POLL_SECONDS = 0.02


def available_memory() -> int:
    """What the machine has free, or the limit of this process's container if that is less."""
    try:
        found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        found = None
    free = (
        int(found[1]) * 1024 if found else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()))
    return free


def _own_cpus() -> list[int]:
    can_pin = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if can_pin else range(os.cpu_count() or 1))


@dataclass(frozen=True)
class LocalAllocation:
    """The job as this machine can hold it."""

    tasks: int
    cpus_per_task: int | None
    notice: str

    @staticmethod
    def of(settings: Settings) -> "LocalAllocation":
        room = max(available_memory() // (settings.memory_per_task_mib * 2**20), 1)
        tasks = min(settings.tasks, room)
        cpus = settings.cpus_per_task and min(settings.cpus_per_task, len(_own_cpus()))
        changes = []
        if settings.tasks > 1:
            changes.append(f"Slurm is not in use, so {tasks} task(s) run on this machine")
        if tasks < settings.tasks:
            changes.append(
                f"memory does not allow {settings.tasks} of {settings.memory_per_task_mib} MiB each"
            )
        if cpus != settings.cpus_per_task:
            changes.append(
                f"a task gets this machine's {cpus} CPU(s), not {settings.cpus_per_task}"
            )
        return LocalAllocation(tasks, cpus, "; ".join(changes))

    def cpus_of(self, index: int) -> set[int] | None:
        if self.cpus_per_task is None:
            return None
        own, first = _own_cpus(), index * self.cpus_per_task
        return {own[(first + offset) % len(own)] for offset in range(self.cpus_per_task)}

    @property
    def environment(self) -> dict[str, str]:
        return thread_environment(self.cpus_per_task) if self.cpus_per_task else {}


def run_tasks(
    allocation: LocalAllocation, command: Sequence[str], environment: Mapping[str, str]
) -> int:
    """The exit status of the first task to fail, which ends the others."""
    job = _Job()
    with processes.catching_signals(job.pass_on):
        try:
            for index in range(allocation.tasks):
                if not job.stopped_by:
                    own = {**environment, task.INDEX: str(index)}
                    stdin = subprocess.DEVNULL if index else None
                    job.tasks.append(
                        processes.start(
                            command, own, signal.SIGKILL, allocation.cpus_of(index), stdin=stdin
                        )
                    )
            return job.supervise()
        finally:
            # This also reaches what the tasks themselves have started.
            job.signal_all(signal.SIGKILL)
            for process in job.tasks:
                process.wait()


class _Job:
    def __init__(self) -> None:
        self.tasks: list[subprocess.Popen[bytes]] = []
        self.stopped_by = 0

    def pass_on(self, number: int) -> None:
        if number not in processes.NOT_STOPPING:
            self.stopped_by = number
        self.signal_all(number)

    def signal_all(self, number: int) -> None:
        for process in self.tasks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def supervise(self) -> int:
        while not self.stopped_by:
            codes = [process.poll() for process in self.tasks]
            failed = [(index, code) for index, code in enumerate(codes) if code]
            if failed and not self.stopped_by:
                # Of tasks that fail together, one that a signal ended is the cause.
                index, code = min(failed, key=lambda each: each[1] > 0)
                ended = f"{task.task_name(index)} {processes.how_it_ended(code)}"
                self._end(OWN_END_SECONDS if index else 0)
                processes.tell("csrun_wse", f"{ended}, so the job has ended.")
                return processes.exit_status(code)
            if None not in codes and not failed:
                return 0
            time.sleep(_POLL_SECONDS)
        self._end(OWN_END_SECONDS + TERMINATE_SECONDS)
        code = self.tasks[0].poll() if self.tasks else None
        return 128 + self.stopped_by if code is None else processes.exit_status(code)

    def _end(self, patience: float) -> None:
        if not self._all_end_within(patience):
            self.signal_all(signal.SIGTERM)
            self._all_end_within(TERMINATE_SECONDS)

    def _all_end_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for process in self.tasks):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
