"""The part of a damaged fabric that a model can use: what the host can reach around the damage."""

import functools
from itertools import pairwise

import numpy as np
from scipy import ndimage

from passes.placement.gaps import free_space
from passes.placement.problem import Problem, Rect
from wafer_model.errors import Error
from wafer_model.target import Target


@functools.lru_cache(maxsize=4)
def reachable(target: Target) -> np.ndarray:
    """True at [y, x] throughout the largest connected stretch of PEs that has an I/O channel."""
    if not target.unusable:
        return np.ones((target.height, target.width), bool)
    labels = np.zeros((target.height, target.width), np.int32)
    ndimage.label(~target.unusable_mask(), output=labels)
    with_channel = np.setdiff1d(labels[list(target.channel_rows)][:, [0, -1]], [0])
    if not len(with_channel):
        raise Error(
            f"target {target.name}: unusable regions cover every I/O channel. Leave a PE usable "
            f"on the west or east edge, in a row that is a multiple of {target.io_pitch}."
        )
    return labels == with_channel[np.bincount(labels.ravel())[with_channel].argmax()]


@functools.lru_cache(maxsize=4)
def blocked_regions(target: Target) -> tuple[Rect, ...]:
    """The unusable regions, and the pockets that they cut off."""
    regions = [Rect(r.x, r.y, r.width, r.height) for r in target.unusable]
    if not regions:
        return ()
    pockets = ~reachable(target) & ~target.unusable_mask()
    rows = {0, target.height, *(y for r in regions for y in (r.y, r.y + r.height))}
    for top, bottom in pairwise(sorted(rows)):
        runs = np.flatnonzero(np.diff(pockets[top], prepend=False, append=False)).reshape(-1, 2)
        regions += [Rect(left, top, right - left, bottom - top) for left, right in runs.tolist()]
    return tuple(regions)


@functools.lru_cache(maxsize=4)
def largest_rectangles(target: Target) -> tuple[tuple[int, int], ...]:
    """The sizes of the free rectangles that no other would hold."""
    free = free_space(Problem(target.width, target.height, (), (), blocked=blocked_regions(target)))
    found: list[tuple[int, int]] = []
    for width, height in sorted(free[:, 2:].tolist(), reverse=True):
        found += [(width, height)] * (not found or height > found[-1][1])
    return tuple(found)


def has_room(target: Target, widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Which of these rectangles would fit somewhere, with the fabric to itself."""
    free = np.array(largest_rectangles(target))
    return np.asarray(((widths <= free[:, :1]) & (heights <= free[:, 1:])).any(0))
