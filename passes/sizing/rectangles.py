"""The rectangles worth pricing: a coarse set to compare plans on, and a fine one to pack."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from passes.analysis.usable import has_room, largest_rectangles
from wafer_model.target import Target

Size = tuple[int, int]
_COARSE = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536)
# Steps of about a tenth, through sizes with many divisors.
_FINE = (
    *(*range(1, 17), 18, 20, 21, 24, 26, 28, 30, 32, 36, 40, 42, 48, 52, 56, 60, 64, 72, 80, 84),
    *(96, 104, 112, 120, 128, 144, 160, 168, 180, 192, 210, 224, 240, 256, 288, 320, 336, 360),
    *(384, 420, 448, 480, 512, 560, 600, 640, 672, 720, 768, 840, 896, 960, 1024, 1152, 1536),
)
_COARSE_ASPECT, _FINE_ASPECT, _MOST_ROWS = 2, 6, 4
_LEAST_STRETCH, _NEARLY = 4, 0.75
_FINE_AREAS = (0.6, 1.6)


@dataclass(frozen=True)
class Rectangles:
    """`stretches`, if given, are for each the one length besides a whole line on which each axis
    may have collectives, or -1 for none. Otherwise the first op that wants one chooses it."""

    sizes: tuple[tuple[int, int], ...]
    stretches: tuple[tuple[int, int], ...] = ()

    def __len__(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def sides(self) -> np.ndarray:
        """Widths and heights, as [axis, 1, rectangle]."""
        return np.array(self.sizes, np.int64).reshape(-1, 2).T[:, None]

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The stretches likewise, with 0 where they are open."""
        return np.array(self.stretches, np.int64).T[:, None] if self.stretches else 0 * self.sides

    @property
    def areas(self) -> np.ndarray:
        return self.sides.prod(0)[0]

    @classmethod
    def joined(cls, several: Iterable["Rectangles"]) -> "Rectangles":
        """Of those that have `stretches`."""
        pairs = {pair: None for each in several for pair in zip(each.sizes, each.stretches)}
        return cls(tuple(size for size, _ in pairs), tuple(lengths for _, lengths in pairs))

    def where(self, mask: np.ndarray) -> "Rectangles":
        return Rectangles(
            *(tuple(itertools.compress(x, mask)) for x in (self.sizes, self.stretches))
        )


def _shapes(target: Target, sides: tuple[int, ...], aspect: int, rows: int) -> Rectangles:
    """A shape may be longer than `aspect` where the fabric keeps it from being wider."""
    widths, heights = (
        sorted({*(n for n in sides if n < limit), *(limit // k or 1 for k in range(1, rows + 1))})
        for limit in (target.width, target.height)
    )
    found = Rectangles(
        tuple(
            (w, h)
            for w in widths
            for h in heights
            if (w <= aspect * h or h == target.height) and (h <= aspect * w or w == target.width)
        )
    )
    return found.where(has_room(target, *found.sides[:, 0]))


def largest(target: Target) -> Rectangles:
    return Rectangles(largest_rectangles(target))


@functools.lru_cache(maxsize=4)
def coarse(target: Target) -> Rectangles:
    sizes = _shapes(target, _COARSE, _COARSE_ASPECT, 1).sizes
    return Rectangles(tuple(dict.fromkeys((*sizes, *largest(target).sizes))))


def stretched(
    target: Target, size: tuple[int, int], across: Sequence[int], down: Sequence[int]
) -> Rectangles:
    """About this size, or the fabric's if that is near, with each side in so many stretches."""
    choices = []
    for side, limit, counts in zip(size, (target.width, target.height), (across, down)):
        sides = [limit if side >= _NEARLY * limit else side]
        # No I/O channel then has a column more to serve than the others.
        sides += [x - x % (2 * len(target.channel_rows)) for x in sides if not choices]
        choices.append(
            {
                (x // count * count, x // count if count > 1 else -1): None
                for x in sides
                for count in (1, *counts)
                if x >= _NEARLY * side and (count == 1 or x >= _LEAST_STRETCH * count)
            }
        )
    pairs = [tuple(zip(x, y)) for x, y in itertools.product(*choices)]
    found = Rectangles(tuple(size for size, _ in pairs), tuple(lengths for _, lengths in pairs))
    return found.where(has_room(target, *found.sides[:, 0]))


@functools.lru_cache(maxsize=256)
def fine(target: Target, area: int) -> Rectangles:
    """Those of about this area."""
    found, (least, most) = _shapes(target, _FINE, _FINE_ASPECT, _MOST_ROWS), _FINE_AREAS
    return found.where((found.areas >= least * area) & (found.areas <= most * area + 1))
