"""The estimator's log, and the parts that its errors share."""

import logging
import sysconfig
import traceback
from pathlib import Path

from wafer_model.errors import Error

log = logging.getLogger("estimator_api")

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(__file__).parents[2] / name) for name in ("estimator_api", "frontends")),
    "<",
)


def describe_failure(role: str, error: Exception) -> str:
    """An exception from the user's function, at the last line of theirs that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    place = f"{role} ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else role
    if isinstance(error, Error):
        return f"{place}: {error}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{place}: {type(error).__name__}: {' '.join(lines[:3])[:500]}"
