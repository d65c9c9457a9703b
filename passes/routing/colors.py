"""Who uses the colors of each router. While routes are negotiated, two may claim the same."""

import functools
import operator
from collections.abc import Mapping

import numpy as np

from passes.routing.footprint import Footprint, Part, bordered_shape, hull, window
from passes.routing.geometry import Area, Ends
from wafer_model.target import Target

_EVEN_COLORS = 0x55555555
# What a PE may need for itself: two collectives in flight, and their relays.
_QUEUES_KEPT = 5


def _partners(mask: int) -> int:
    """Bit c of the result is bit c ^ 1 of the mask."""
    return (mask & _EVEN_COLORS) << 1 | mask >> 1 & _EVEN_COLORS


class Colors:
    """`history` counts the rounds that each router has ended with a clash."""

    def __init__(self, target: Target) -> None:
        self._target, shape = target, bordered_shape(target)
        self._used, self.history = np.zeros(shape, np.uint32), np.zeros(shape, np.uint8)
        self._claims = np.zeros((target.colors, *shape), np.uint16)
        # With an odd number of colors, the last has no partner.
        self._paired = (1 << target.colors // 2 * 2) - 1
        self._fixed = sum(1 << color for color in set(target.fixed_colors))
        # The lanes of buses that each core relays, where routers cannot swap colors.
        self._relays = np.zeros(shape, np.uint16)
        queues = min(target.microthreads, target.input_queues, target.output_queues)
        self._most_relays = max(queues - _QUEUES_KEPT, 1)

    def _relayed(self, footprint: Footprint) -> bool:
        return footprint.ends is not None and not self._target.color_swap

    def claim(self, footprint: Footprint, color: int) -> None:
        if self._relayed(footprint):
            self._relays[footprint.corners] += 1
        for half, index, _ in footprint.parts:
            self._claims[color ^ half][index] += 1
            self._used[index] |= 1 << (color ^ half)

    def release(self, footprint: Footprint, color: int) -> None:
        if self._relayed(footprint):
            self._relays[footprint.corners] -= 1
        for half, index, _ in footprint.parts:
            claims = self._claims[color ^ half]
            claims[index] -= 1
            self._used[index] ^= (claims[index] == 0) * np.uint32(1 << (color ^ half))

    def clashes(self, footprint: Footprint, color: int) -> bool:
        """Whether another route has claimed the same color on any of its routers, or a core
        has too many lanes to relay."""
        return self._overworks(footprint, 0) or any(
            self._claims[color ^ half][index].max() > 1 for half, index, _ in footprint.parts
        )

    def _overworks(self, footprint: Footprint, more: int) -> bool:
        return self._relayed(footprint) and bool(
            (self._relays[footprint.corners] + more > self._most_relays).any()
        )

    def mark_clashes(self, footprint: Footprint, color: int, marked: np.ndarray) -> None:
        if self._relayed(footprint):
            marked[footprint.corners] |= self._relays[footprint.corners] > self._most_relays
        for half, index, _ in footprint.parts:
            marked[index] |= self._claims[color ^ half][index] > 1

    def _taken(self, part: Part) -> int:
        """The colors c for which this part would clash, in a route on c and c ^ 1."""
        used = int(np.bitwise_or.reduce(self._used[part.where], axis=None))
        return _partners(used) if part.half else used

    def cheapest(self, footprint: Footprint, tried: Mapping[int, int]) -> tuple[int, float]:
        """The first free color and 0; or else the color that clashes in the fewest parts and was
        `tried` in the fewest rounds, and a measure of its clash from 1 upwards."""
        taken = [self._taken(part) for part in footprint.parts]
        possible = self._paired
        if all(part.half for part in footprint.parts):
            possible = _partners((1 << self._target.colors) - 1)
        possible &= ~(self._fixed * footprint.merges)
        if free := possible & ~functools.reduce(operator.or_, taken):
            # Colors that can switch are kept for those that merge.
            free = free & self._fixed or free
            return (free & -free).bit_length() - 1, self._overworks(footprint, 1)
        severity, color = min(
            (sum(mask >> color & 1 for mask in taken) + tried.get(color, 0), color)
            for color in range(self._paired.bit_length())
            if possible >> color & 1 or not possible
        )
        return color, (1 + severity) / 2

    def in_use(self, area: Area) -> int:
        """The colors that any router of an area uses, as a mask."""
        return int(np.bitwise_or.reduce(self._used[window(area)], axis=None))

    def ends_are_free(self, ends: Ends) -> bool:
        """If not, no path between them is. The rows between a host's channels do not count."""
        first, second = (
            self.in_use(hull(bands)) if 0 <= bands[0].x0 < self._target.width else 0
            for bands in (ends.sources, ends.sinks)
        )
        return bool(self._paired & ~first & ~_partners(second))

    def worst_history(self, area: Area) -> int:
        return int(self.history[window(area)].max())

    def history_on_the_way(self, footprint: Footprint) -> int:
        return max(
            (int(self.history[p.where].max()) for p in footprint.parts if p.passing), default=0
        )
