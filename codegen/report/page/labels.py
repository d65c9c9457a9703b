"""Shortens kernels' names, and fits them into their rectangles."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# Of the font's size.
_CHARACTER_WIDTH = 0.62
_PADDING, _FEWEST_CHARACTERS, _BRIEF = 4, 4, 24


def brief_names(names: Sequence[str]) -> list[list[str]]:
    """For each name, ever shorter forms that no other has, from the first that is brief.

    The parts of a path go in turn, starting with those that most names share.
    """
    paths = [[part for part in name.split("/") if part] for name in names]
    uses = Counter(part for path in paths for part in set(path))
    drafts = []
    for name, path in zip(names, paths):
        order = sorted(range(len(path)), key=lambda at: -uses[path[at]])
        kept = (sorted(order[dropped:]) for dropped in range(1, len(path)))
        drafts.append([name, *("/".join(path[at] for at in found) for found in kept)])
    # A form belongs to the name that drops the least to reach it, if there is only one such.
    claims: dict[str, list[int]] = defaultdict(list)
    for forms in drafts:
        for dropped, form in enumerate(forms):
            claims[form].append(dropped)

    def owns(form: str, dropped: int) -> bool:
        return dropped == 0 or sum(other <= dropped for other in claims[form]) == 1

    unique = ([form for n, form in enumerate(forms) if owns(form, n)] for forms in drafts)
    return [[form for form in forms if len(form) <= _BRIEF] or forms[-1:] for forms in unique]


class Label(NamedTuple):
    """`length` is the space along the text, and `room` that across it."""

    text: str
    size: float
    turned: bool
    length: float
    room: float

    def has_room_for(self, note: str) -> bool:
        needed = len(note) * _CHARACTER_WIDTH * self.size + _PADDING
        return self.room > 2.8 * self.size and needed <= self.length


def fit_label(
    forms: Sequence[str], width: float, height: float, least: float, most: float
) -> Label | None:
    """The longest form that fits with a font of `least` to `most`; or both ends of the last."""
    ways = [(False, width, height), (True, height, width)]
    for turned, length, room in ways:
        for form in forms:
            size = min(most, room - 2, (length - _PADDING) / _CHARACTER_WIDTH / max(len(form), 1))
            if size >= least:
                return Label(form, size, turned, length, room)
    turned, length, room = ways[height > width]
    count = int((length - _PADDING) / _CHARACTER_WIDTH / least)
    if room - 2 < least or count < _FEWEST_CHARACTERS:
        return None
    head, tail = forms[-1][: count // 2], forms[-1][-((count - 1) // 2) :]
    return Label(f"{head}…{tail}", least, turned, length, room)
