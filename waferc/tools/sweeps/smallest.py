"""Searches for the smallest fabric on which a model compiles."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

from wafer_model.target import Target

Report = dict[str, Any]


def whole_wafer(target: Target) -> Target:
    """The undamaged wafer that a target is cut from, with the target's own constants."""
    preset = target.preset
    sides = {
        side: max(getattr(target, side), getattr(preset, side)) for side in ("width", "height")
    }
    whole = target.model_copy(update=sides | {"name": preset.name, "unusable": ()})
    return whole if whole == preset else whole.model_copy(update={"name": target.name})


def _first(passes: Callable[[int], bool], least: int, most: int) -> int | None:
    """The first number that passes. It looks near `least` first, where each try is cheapest."""
    low, reach = least, 0
    while not passes(high := min(least + reach, most)):
        if high == most:
            return None
        low, reach = high + 1, 2 * reach + 1
    return low + bisect.bisect_left(range(low, high), True, key=passes)


def smallest_fabric(
    wafer: Target,
    may_fit: Callable[[Target], bool],
    compiled: Callable[[Target], Report | None],
) -> Report | None:
    """The report of a compile for the smallest square of `wafer`, less any rows that it can spare.

    `may_fit` is a quick check that rules out what cannot compile. The search takes it that a model
    which fits one square fits a larger one.
    """

    def cut(width: int, height: int) -> Target:
        width, height = min(width, wafer.width), min(height, wafer.height)
        name = f"{width}x{height}" if wafer.name == "wse2" else f"{wafer.name}:{width}x{height}"
        return wafer.model_copy(update={"name": name, "width": width, "height": height})

    report_on = functools.cache(lambda width, height: compiled(cut(width, height)))
    longest = max(wafer.width, wafer.height)
    if (least := _first(lambda side: may_fit(cut(side, side)), 1, longest)) is None:
        return None
    if (side := _first(lambda side: bool(report_on(side, side)), least, longest)) is None:
        return None
    too_few = _first(lambda less: less == side or not report_on(side, side - less), 1, side)
    return report_on(side, side - (too_few or side) + 1)
