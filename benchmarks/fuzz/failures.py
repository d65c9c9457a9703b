"""One line about an exception, by which failures of one cause can be told from the rest."""

import traceback
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def describe_failure(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    last = [
        f for f in frames if f.filename.startswith(str(_ROOT)) and "-packages" not in f.filename
    ]
    place = f"{Path(last[-1].filename).relative_to(_ROOT)}:{last[-1].lineno}"
    return f"{type(error).__name__} at {place}: {' '.join(str(error).split())[:160]}"
