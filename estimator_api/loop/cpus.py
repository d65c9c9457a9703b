"""How many of the host's CPUs a process takes."""

import contextlib
import os
import re
from pathlib import Path

from wafer_model.errors import Error

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


def thread_environment(count: int) -> dict[str, str]:
    """The variables that hold numeric libraries to this many threads."""
    return dict.fromkeys(_THREAD_COUNTS, str(count))


def limit_cpus(cpus: int | str) -> None:
    """Pins the process to a count of CPUs, or to a list such as "0-3,8".

    XLA sizes its thread pool by this when it first runs, and libraries loaded later do too.
    """
    can_pin = hasattr(os, "sched_setaffinity")
    allowed = sorted(os.sched_getaffinity(0) if can_pin else range(os.cpu_count() or 1))
    chosen = _chosen(str(cpus).replace(" ", ""), allowed)
    if not chosen or not chosen <= set(allowed):
        raise Error(
            f"cpus: {cpus!r} does not fit the {len(allowed)} CPUs that this process may use "
            f"({allowed[0]} to {allowed[-1]}). Give a count, or a list such as 0-3,8."
        )
    os.environ.update(thread_environment(len(chosen)))
    if can_pin:
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), chosen)


def _chosen(text: str, allowed: list[int]) -> set[int]:
    if text.isdigit():
        return set(allowed[: int(text)]) if int(text) <= len(allowed) else set()
    spans = [re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part) for part in text.split(",") if part]
    if not all(spans):
        return set()
    return {
        cpu for span in spans if span for cpu in range(int(span[1]), int(span[2] or span[1]) + 1)
    }
