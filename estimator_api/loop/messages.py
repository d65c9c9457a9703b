"""The estimator's log, and the parts that its errors share."""

import logging
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wafer_model.errors import Error

log = logging.getLogger("estimator_api")
# Verdicts, reports and evaluations, which a script that is not ours may not print.
results_log = log.getChild("results")


class TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a progress bar redirects it.
        print(prefix + record.getMessage(), file=sys.stderr)


_UNLESS_CONFIGURED = TerminalHandler()
_UNLESS_CONFIGURED.addFilter(lambda _: len(log.handlers) == 1 and not logging.root.handlers)
log.addHandler(_UNLESS_CONFIGURED)
log.setLevel(log.level or logging.INFO)

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(__file__).parents[2] / name) for name in ("estimator_api", "frontends")),
    "<",
)


def describe_evaluation(step: int, results: Mapping[str, Any]) -> str:
    figures = [
        f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}"
        for name, value in results.items()
    ]
    return f"Evaluation at step {step}: {', '.join(figures)}"


def describe_failure(role: str, error: Exception) -> str:
    """An exception from the user's function, at the last line of theirs that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    place = f"{role} ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else role
    if isinstance(error, Error):
        return f"{place}: {error}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{place}: {type(error).__name__}: {' '.join(lines[:3])[:500]}"
