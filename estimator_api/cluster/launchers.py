"""The commands csrun_cpu, csrun_wse and cs_input_analyzer."""

import os
import secrets
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from estimator_api.cluster import local, processes, slurm, task
from estimator_api.cluster.container import in_container
from estimator_api.cluster.settings import Settings, merged, read_flags, site_defaults
from estimator_api.compat import STARTUP
from wafer_model.errors import Error
from wafer_model.server.access import AUTHORITY_VARIABLE, TOKEN_FILE_VARIABLE
from waferc.cli.flags import Flag

_SHARED_FLAGS = {
    "mount_dirs": Flag(["--mount-dirs"], "A,B", "Folders to mount, beside the current one."),
    "scheduler": Flag(
        ["--scheduler"], "auto|slurm|local", "Whether to call srun (default: if it is set up)."
    ),
    "dry_run": Flag(["--dry-run"], "[True|False]", "Print what would run, and stop."),
    "compat": Flag(["--compat"], "[True|False]", "Supply what the vendor's container did."),
}
_CPU_FLAGS = {
    "alloc_node": Flag(["--alloc-node"], "True|False", "Take a whole Slurm node, or run in place."),
    **_SHARED_FLAGS,
}
_WSE_FLAGS = {
    "nodes": Flag(["--nodes", "--total-nodes"], "N", "How many nodes."),
    "tasks_per_node": Flag(["--tasks-per-node", "--tasks_per_worker"], "N", "Tasks on each node."),
    "cpus_per_task": Flag(["--cpus-per-task"], "N", "CPUs for each task."),
    "single_task_nodes": Flag(["--single-task-nodes"], "N", "How many nodes run only one task."),
    "cyclic": Flag(["--cyclic"], "[True|False]", "Deal tasks to nodes in turn, not in blocks."),
    **_SHARED_FLAGS,
}


def csrun_cpu() -> NoReturn:
    """Runs a command on one CPU node."""
    _main("csrun_cpu", csrun_cpu.__doc__, _CPU_FLAGS, _on_one_node)


def csrun_wse() -> NoReturn:
    """Runs a command as a job: task 0 is the chief, and the others run input_fn."""
    _main("csrun_wse", csrun_wse.__doc__, _WSE_FLAGS, _as_job)


def cs_input_analyzer() -> NoReturn:
    """Runs a script up to its first train, evaluate or predict, and times that call's input_fn."""
    os.environ[task.ANALYZE_INPUT] = "1"
    _main("cs_input_analyzer", cs_input_analyzer.__doc__, _CPU_FLAGS, _on_one_node)


def _main(
    name: str,
    purpose: str | None,
    known: dict[str, Flag],
    launch: Callable[[Settings, Sequence[str]], int],
) -> NoReturn:
    try:
        flags, command = read_flags(sys.argv[1:], known, name, purpose or "")
        sys.exit(launch(merged(site_defaults(), flags), command))
    except Error as error:
        processes.tell(name, str(error))
        sys.exit(getattr(error, "status", 1))


def _environment(settings: Settings) -> dict[str, str]:
    """The caller's, with the site's credentials, and without the variables of an outer job."""
    site = {TOKEN_FILE_VARIABLE: settings.token_file, AUTHORITY_VARIABLE: settings.tls_ca}
    found = {name: os.path.expanduser(path) for name, path in site.items() if path}
    found |= {name: x for name, x in os.environ.items() if name not in task.JOB_VARIABLES}
    if settings.compat:
        found["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), found.get("PYTHONPATH")]))
    return found


def _wrapped(settings: Settings, command: Sequence[str], *folders: Path) -> list[str]:
    environment = _environment(settings)
    files = [environment.get(name) for name in (TOKEN_FILE_VARIABLE, AUTHORITY_VARIABLE)]
    readable = [os.path.abspath(path) for path in files if path and os.path.exists(path)]
    readable += [str(STARTUP)] if settings.compat else []
    return in_container(command, settings, [*readable, *map(str, folders)])


def _on_one_node(settings: Settings, command: Sequence[str]) -> int:
    command = _wrapped(settings, command)
    if settings.alloc_node and slurm.uses_slurm(settings):
        command = slurm.one_node_command(settings, command)
    if settings.dry_run:
        print(shlex.join(command))
        return 0
    processes.become(command, _environment(settings))


def _as_job(settings: Settings, command: Sequence[str]) -> int:
    plan = None if slurm.uses_slurm(settings) else local.LocalAllocation.of(settings)
    tasks = plan.tasks if plan else settings.tasks
    # Under Slurm the folder must be one that every node sees.
    parent = settings.job_dir or (tempfile.gettempdir() if plan else ".")
    folder = Path(parent, f".csrun-{secrets.token_hex(6)}").expanduser().absolute()
    command = _wrapped(settings, command, *([folder] if tasks > 1 else []))
    command = command if plan else slurm.job_command(settings, command)
    if plan and plan.notice:
        processes.tell("csrun_wse", f"{plan.notice}.")
    if settings.dry_run:
        starts = [f"{task.INDEX}={index} " for index in range(tasks)] if plan else [""]
        print(*(start + shlex.join(command) for start in starts), sep="\n")
        return 0
    environment = _environment(settings) | (plan.environment if plan else {})
    if tasks == 1 and plan:
        processes.become(command, environment, plan.cpus_of(0))
    if tasks == 1:
        return slurm.run_job(command, environment)
    environment |= {
        task.COUNT: str(tasks),
        task.NODES: str(1 if plan else settings.nodes),
        task.FOLDER: str(folder),
        task.TOKEN: secrets.token_urlsafe(32),
    }
    try:
        folder.mkdir(mode=0o700)
    except OSError as error:
        raise Error(
            f"{folder.parent}: the job's folder cannot be made there ({error.strerror}). Start "
            "from a folder that you can write, or set `job_dir` in the site's csrun.yaml."
        ) from None
    try:
        return (
            local.run_tasks(plan, command, environment)
            if plan
            else slurm.run_job(command, environment)
        )
    finally:
        shutil.rmtree(folder, ignore_errors=True)
