"""The stages that a user names: `place`, `place#2` for its second run, or `all`."""

import re
from collections.abc import Iterable

from passes.manager.stages import IMPORT, PLAN, Stage
from passes.pipeline import every_pass
from wafer_model.errors import Error
from wafer_model.spelling import suggestion


def stage_names() -> list[str]:
    """Those that give IR."""
    return list(dict.fromkeys([IMPORT, *(step.name for step in every_pass()), PLAN]))


class Selection:
    def __init__(self, wanted: str | Iterable[str]) -> None:
        texts = [wanted] if isinstance(wanted, str) else wanted
        words = [word.strip() for text in texts for word in text.split(",")]
        self._wanted = [_parsed(word) for word in words if word]

    def __contains__(self, stage: Stage) -> bool:
        return any(
            name in ("all", stage.name) and run in (None, stage.run) for name, run in self._wanted
        )


def _parsed(word: str) -> tuple[str, int | None]:
    known = stage_names()
    match = re.fullmatch(r"([^#]+)(?:#([1-9]\d{0,8}))?", word)
    spellings = {name.replace("_", "-").lower(): name for name in (*known, "all")}
    if match and (name := spellings.get(match[1].replace("_", "-").lower())):
        return name, int(match[2]) if match[2] else None
    hint = suggestion(word, known, f"The stages are: {', '.join(known)}.")
    raise Error(f"there is no stage {word!r}. {hint}")
