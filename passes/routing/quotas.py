"""Keeps a color at each kernel for every partner, so that large tensors cannot take them all.

A bus takes a color all over the kernels at its ends. What a kernel's collectives and one bus for
each partner leave may go to further buses and to second legs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

Pair = tuple[str, str]
SECOND_LEG_COLORS = 2


class Quotas:
    """`spare` is the colors that each kernel can still give out. The host has no limit."""

    def __init__(self, pairs: Iterable[Pair], free_colors: Mapping[str, int]) -> None:
        self.spare = dict(free_colors)
        self._waiting = Counter(pairs)
        self._buses: dict[Pair, list[bool]] = defaultdict(list)
        for pair in self._waiting:
            self._charge(pair, 1)

    def _charge(self, pair: Pair, colors: int) -> None:
        for name in pair:
            if name in self.spare:
                self.spare[name] -= colors

    def _held(self, pair: Pair) -> int:
        return _colors(self._buses[pair], self._waiting[pair])

    def update(self, pair: Pair, buses: list[bool], laid: int) -> None:
        """`buses` says which of the pair's can carry any tensor, after `laid` more transfers."""
        before = self._held(pair)
        self._buses[pair] = buses
        self._waiting[pair] -= laid
        self._charge(pair, self._held(pair) - before)

    def allow(self, pair: Pair, new_buses: list[bool], new_second_legs: int) -> bool:
        """Whether the pair's next transfer may open these. A first plain bus always may."""
        more = _colors(self._buses[pair] + new_buses, self._waiting[pair] - 1) - self._held(pair)
        needs = Counter({pair[1]: SECOND_LEG_COLORS * new_second_legs})
        for name in pair:
            needs[name] += more
        return all(need <= max(self.spare.get(name, need), 0) for name, need in needs.items())


def _colors(buses: list[bool], waiting: int) -> int:
    """Transfers that are still to be laid may need a plain bus."""
    return len(buses) + (waiting > 0 and not any(buses))
