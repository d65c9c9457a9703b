"""Matches the words that users type to the known ones, and suggests one for a typo."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

from wafer_model.errors import Error

T = TypeVar("T")
_MOST_LISTED = 20


def closest(word: object, known: Iterable[object], cutoff: float = 0.7) -> str | None:
    spellings = {str(name).lower(): str(name) for name in known}
    found = difflib.get_close_matches(str(word).lower(), spellings, 1, cutoff)
    return spellings[found[0]] if found else None


def suggestion(word: object, known: Iterable[object], otherwise: str | None = None) -> str:
    """A sentence that offers the nearest known word. If none is near: `otherwise`, or a list."""
    names = list(map(str, known))
    if near := closest(word, names):
        return f"Did you mean {near!r}?"
    if otherwise is not None:
        return otherwise
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f"The choices are: {', '.join(names[:_MOST_LISTED]) or 'none'}{more}."


def chosen_word(word: object, choices: Mapping[str, T], place: str) -> T:
    """The choice that `word` names, in any letter case."""
    for name, choice in choices.items():
        if name.lower() == str(word).strip().lower():
            return choice
    raise Error(f"{place}: {word!r} is unknown. {suggestion(word, choices)}")
