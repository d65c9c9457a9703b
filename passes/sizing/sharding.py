"""Layouts in arrays, so that every candidate on every rectangle is priced in one go."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wafer_model.isa import Shape
from wafer_model.isa.operation import Count, Extents, ceil_div
from wafer_model.program.layout import AXES, Layout, Split, cut_again

NONE = -1
# Each axis has an inner slot, which tells neighbours apart, and an outer one for their stretches.
INNER, OUTER = slice(0, 2), slice(2, 4)
# Outer slots cut a dimension first.
SLOT_ORDER = np.array([3, 2, 1, 0]).reshape(4, 1, 1)
# Of two dimensions that share a line out equally well, the one that is still whole is cut.
_FOLD_PENALTY, _ROW_PENALTY = 0.02, 4
# The dimensions or loops that x should not cut, and those that y should not.
Shunned = tuple[tuple[int, ...], tuple[int, ...]]
_SHUNNED_PENALTY = 1.6


class Sharding(NamedTuple):
    """Arrays over [slot, candidate, rectangle]. The slots are x and y inner, then x and y outer.

    A slot cuts dimension `dim` into `parts`, or holds that many copies if `dim` is NONE. `depth`
    counts the cuts of that dimension that come first. Parts that overlap are counted negative.
    """

    dim: np.ndarray
    parts: np.ndarray
    depth: np.ndarray

    @classmethod
    def ranked(cls, dim: np.ndarray, parts: np.ndarray, order: np.ndarray) -> "Sharding":
        """The cuts of one dimension nest by rising `order`."""
        dim = np.where(parts > 1, dim, NONE).astype(np.int8)
        depth = ((dim[:, None] == dim) & (order[:, None] > order)).sum(1, dtype=np.int8)
        return cls(dim, parts, depth * (dim != NONE))

    @classmethod
    def copies(cls, sides: np.ndarray) -> "Sharding":
        parts = np.concatenate([sides, np.ones_like(sides)])
        return cls(np.full(parts.shape, NONE, np.int8), parts, np.zeros(parts.shape, np.int8))

    @classmethod
    def joined(cls, candidates: Sequence["Sharding"]) -> "Sharding":
        if len(candidates) == 1:
            return candidates[0]
        return cls(*(np.concatenate(arrays, 1) for arrays in zip(*candidates)))

    def chosen(self, best: np.ndarray) -> "Sharding":
        return self if self.dim.shape[1] == 1 else Sharding(*(pick(x, best) for x in self))

    def unless(self, mask: np.ndarray, other: "Sharding") -> "Sharding":
        return Sharding(*(np.where(mask, theirs, mine) for mine, theirs in zip(self, other)))

    def cuts(self, rank: int) -> np.ndarray:
        """Into how many parts each dimension falls."""
        found = np.where(self.dim == np.arange(rank).reshape(-1, 1, 1, 1), np.abs(self.parts), 1)
        return found[:, 0] * found[:, 1] * found[:, 2] * found[:, 3]

    def extents(self, shape: Shape) -> list[Count]:
        return [ceil_div(size, cut) for size, cut in zip(shape, self.cuts(len(shape)))]

    def among(self, dims: Sequence[int]) -> np.ndarray:
        """Which slots cut one of these dimensions."""
        return np.logical_or.reduce([self.dim == NONE - 1, *(self.dim == dim for dim in dims)])

    def cuts_any(self, shunned: Shunned) -> Any:
        return self.among(shunned[0])[0::2].any(0) | self.among(shunned[1])[1::2].any(0)

    def skips(self, dims: Sequence[int]) -> Any:
        """Where these are cut among stretches but not within them, so that no sum can join them."""
        cut = self.among(dims)
        return (cut[OUTER] & ~cut[INNER]).any(0)

    def leaves_copies(self, dims: Sequence[int]) -> Any:
        """Whether several PEs would hold the same tile of a tensor with just these dimensions."""
        return (~self.among(dims) & (self.parts > 1)).any(0)

    def renamed(self, names: Sequence[int | None]) -> "Sharding":
        """With dimension d called names[d]. Slots whose dimension has no name hold copies."""
        if all(name == dim for dim, name in enumerate(names)):
            return self
        dim = np.array([NONE if name is None else name for name in (*names, None)], np.int8)
        return Sharding(dim := dim[self.dim], self.parts, self.depth * (dim != NONE))

    def lengths(self, slots: np.ndarray) -> np.ndarray:
        """For each axis, the stretch of neighbours that these slots tell apart."""
        parts = np.where(slots, np.abs(self.parts), 1)
        return np.where(slots[INNER], parts[INNER] * parts[OUTER], 1)

    def cut_again(self, axis: Count, dim: Count, length: Count) -> "Sharding":
        """Stretches of `length` copies share a dimension out. A length of 1 changes nothing."""
        slot = np.arange(4).reshape(4, 1, 1)
        inner, outer = (slot == axis) & (length > 1), (slot == axis + 2) & (length > 1)
        sides = np.abs(self.parts[INNER] * self.parts[OUTER])
        parts = np.where(outer & (np.tile(sides, (2, 1, 1)) == length), 1, self.parts)
        depth = (self.dim == dim).sum(0, dtype=np.int8)
        return Sharding(
            np.where(inner, dim, self.dim).astype(np.int8),
            np.where(inner, length, parts),
            np.where(inner, depth, self.depth),
        )

    def evenest(
        self, extents: Extents, length: Count, shortest_row: int = 0, shunned: Sequence[int] = ()
    ) -> np.ndarray:
        """The dimension of a tile that a stretch of `length` shares out best. A receiver picks
        each row on its own, so a tensor that will be sent should keep rows of some length."""
        shares = [
            ceil_div(n, length) / np.maximum(n, 1) * (1 + _FOLD_PENALTY * (self.dim == d).any(0))
            for d, n in enumerate(extents)
        ]
        shares = [x * _SHUNNED_PENALTY if d in shunned else x for d, x in enumerate(shares)]
        shares[-1] = shares[-1] * np.where(extents[-1] < shortest_row * length, _ROW_PENALTY, 1)
        return np.argmin(np.broadcast_arrays(*shares), 0)

    def same_slots(self, other: "Sharding") -> np.ndarray:
        alike = (self.parts == other.parts) & (self.depth == other.depth)
        return (self.dim == other.dim) & (alike | (self.dim == NONE))

    def supplies(self, wanted: "Sharding") -> tuple[np.ndarray, np.ndarray]:
        """Where each PE has its wanted tile already, and the length on each axis of the one
        all-gather that would bring it, or else 1."""
        same = self.same_slots(wanted)
        dropped = ~same & (wanted.dim == NONE)
        settled = same[INNER] & same[OUTER]
        gathers = dropped[INNER] & (same | dropped)[OUTER] & settled[::-1]
        return (same | (self.dim == NONE)).all(0), np.where(gathers, self.lengths(dropped), 1)

    def layout(self, shape: Shape, rectangle: int, start: Layout | None = None) -> Layout:
        """On one rectangle. The cuts of `start`, which may overlap, stand for the first ones."""
        dim, parts, depth = (array[:, 0, rectangle].tolist() for array in self)
        splits: list[Split | None] = list(start or (None,) * len(shape))
        known = [_depth(split) for split in splits]
        for slot in sorted(range(4), key=depth.__getitem__):
            if (d := dim[slot]) != NONE and depth[slot] >= known[d]:
                stride = abs(parts[slot - 2]) if slot > 1 else 1
                splits[d] = cut_again(splits[d], shape[d], AXES[slot % 2], parts[slot], stride)
        return tuple(splits)


def _depth(split: Split | None) -> int:
    return 1 + _depth(split.inner) if split else 0


def pick(values: Any, best: np.ndarray) -> Any:
    """Keeps each rectangle's best candidate of an array over [..., candidate, rectangle]."""
    if np.ndim(values) < 2 or values.shape[-2] == 1:
        return values
    return values[..., None, best, np.arange(len(best))]
