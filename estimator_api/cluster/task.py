"""What a launcher tells each task, through its environment."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from wafer_model.errors import Error

INDEX, COUNT, NODES = "CSRUN_TASK", "CSRUN_TASKS", "CSRUN_NODES"
FOLDER, TOKEN = "CSRUN_JOB_DIR", "CSRUN_JOB_TOKEN"
ANALYZE_INPUT = "CSRUN_ANALYZE_INPUT"
JOB_VARIABLES = (INDEX, COUNT, NODES, FOLDER, TOKEN)


def task_name(index: int) -> str:
    return f"worker {index - 1} (task {index})" if index else "the chief (task 0)"


@dataclass(frozen=True)
class Task:
    index: int
    count: int
    nodes: int
    # Shared by all tasks. The chief writes its address there.
    folder: Path
    token: str = field(repr=False)

    @property
    def workers(self) -> int:
        return self.count - 1

    @property
    def notice(self) -> Path:
        return self.folder / "chief.json"


def current_task() -> Task | None:
    """None outside a job, and in a job of one task."""
    if os.environ.get(COUNT, "1") == "1":
        return None
    given = os.environ
    try:
        index = int(given[INDEX] if INDEX in given else given["SLURM_PROCID"])
        return Task(index, int(given[COUNT]), int(given[NODES]), Path(given[FOLDER]), given[TOKEN])
    except (KeyError, ValueError):
        raise Error(
            f"{COUNT} is set, but the rest of a task's variables are not. Start the job with "
            "csrun_wse, and let the command keep its environment."
        ) from None


def is_chief() -> bool:
    """False only in an input worker. A script guards its own output with this."""
    task = current_task()
    return task is None or task.index == 0
