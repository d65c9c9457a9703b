"""The ways to deal an op's loops out over a rectangle that are worth pricing in full."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passes.sizing.rectangles import Rectangles
from passes.sizing.sharding import INNER, NONE, OUTER, SLOT_ORDER, Sharding, Shunned
from wafer_model import costs, isa
from wafer_model.isa.operation import Access, Rule, ceil_div, volume
from wafer_model.program.wire import per_word
from wafer_model.target import Target

_MOST_LOOPS, _STRETCH_CHOICES = 5, 3
# How many are kept of all candidates, and of those with one loop on each axis.
_KEPT_OF_PRODUCT, _KEPT_OF_OTHER = (8, 4), (2, 1)
# Cycles that a byte is worth where memory is short, and that a stretch's colors are worth.
_BYTE_PRICE, _STRETCH_SHARE = 50, 0.01
_NEVER = np.float32(1e30)


class Task(NamedTuple):
    """An op as the first, rough search sees it. `free` operands are constants that may be copied.
    The tensor numbered `stationary`, where the result is last, must be cut along both axes."""

    operation: isa.Operation
    rule: Rule
    specs: tuple[isa.TensorSpec, ...]
    free: tuple[bool, ...]
    lean: bool
    stationary: int | None
    shunned: Shunned

    @property
    def shunning(self) -> float:
        """The factor on a tiling that cuts those. A light op must not spoil the heavy ones'."""
        return 1.3 if isinstance(self.operation, isa.Product) else 8


def loops_of(access: Access) -> list[int]:
    return [index.loop for index in access if index]


def splittable(rule: Rule) -> list[int]:
    """The longest first."""
    loops = [loop for loop, size in enumerate(rule.loops) if size > 1 and loop not in rule.ordered]
    return sorted(loops, key=lambda loop: -rule.loops[loop])


def tile_extents(access: Access, shape: isa.Shape, steps: Sequence, rule: Rule) -> list:
    """Of an operand or result, if each loop runs over `steps` positions."""
    extents = []
    for index, size in zip(access, shape):
        if index is None or (index.plain and size == rule.loops[index.loop]):
            extents.append(steps[index.loop] if index else size)
        else:
            step = steps[index.loop]
            reach = np.minimum((step - 1) * index.scale + 1 + index.halo, size)
            extents.append(np.where(step < rule.loops[index.loop], reach, size))
    return extents


@functools.cache
def _stretches(side: int, inner: int, outer: int) -> list[int]:
    """For loops of these sizes: a short, a middling and a long stretch that waste least, or 0."""
    best = [(math.inf, 0)] * _STRETCH_CHOICES
    for length in (n for n in range(2, side // 2 + 1) if side % n == 0):
        tile = ceil_div(inner, length) * ceil_div(outer, side // length)
        kind = int(_STRETCH_CHOICES * math.log(length) / math.log(side))
        best[kind] = min(best[kind], (tile, length))
    return [length for _, length in best]


def _axis_options(
    rule: Rule, sides: np.ndarray, given: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The inner and outer loop of each option, and its stretch on each side, or else 0."""
    loops, reduced = sorted(splittable(rule)[:_MOST_LOOPS], reverse=True), rule.reduced
    pairs = [(i, j) for i, j in itertools.permutations(loops, 2) if j not in reduced]
    pairs += [(loop, NONE) for loop in loops if loop in reduced]
    singles, sizes = [(loop, NONE) for loop in (*loops, NONE)], (*rule.loops, 1)
    if given.any():
        lengths = [sides] * len(singles) + [np.maximum(given, 0)] * len(pairs)
        return np.array(singles + pairs), np.array(lengths)
    distinct, which = np.unique(sides, return_inverse=True)
    lengths = [
        [side] * len(singles) + [n for i, j in pairs for n in _stretches(side, sizes[i], sizes[j])]
        for side in distinct.tolist()
    ]
    return np.array(singles + [p for p in pairs for _ in range(_STRETCH_CHOICES)]), np.array(
        lengths
    )[which].T


def _rough_cycles(task: Task, target: Target, x: Sharding, y: Sharding) -> np.ndarray:
    """Over [x option, y option, rectangle]: the arithmetic, and each word that has to move."""
    operation, rule, specs = task[:3]
    across, down = (s.cuts(len(rule.loops)).astype(np.float32) for s in (x, y))
    steps = [
        np.ceil(np.float32(size) / (a[:, None] * b)) if size > 1 else size
        for size, a, b in zip(rule.loops, across, down)
    ]
    accesses = (*rule.operands, rule.result)
    tiles = [tile_extents(access, s.shape, steps, rule) for access, s in zip(accesses, specs)]
    whole = float(operation.cycles(target, [s.shape for s in specs[:-1]], specs[-1].shape))
    cycles = volume(steps) * np.float32(whole / max(volume(rule.loops), 1))
    if isinstance(operation, isa.Product):
        vector = np.maximum(*operation.dimensions(tiles[:-1], tiles[-1])[:2])
        cycles = cycles * (1 + np.float32(1.5 * operation.rate(target)) / np.maximum(vector, 1))
    least = np.float32(0)
    for number, (access, spec, tile) in enumerate(zip(accesses, specs, tiles)):
        is_result, size = number == len(rule.operands), volume(tile)
        shared = [
            s.among(rule.reduced) if is_result else ~s.among(loops_of(access)) for s in (x, y)
        ]
        a, b = (s.lengths(slots)[0].astype(np.float32) for s, slots in zip((x, y), shared))
        held = size * np.float32(isa.DTYPES[spec.dtype].itemsize)
        least = least + held / np.maximum(a[:, None], b)
        words = size * np.float32(1 / per_word(spec.dtype))
        if is_result:
            hop = np.float32(costs.hop_cycles(target))
            cycles = cycles + words * (1 + (a[:, None] * b > 1).astype(np.float32))
            cycles = cycles + hop * (np.minimum(a, 3 * a**0.5)[:, None] + np.minimum(b, 3 * b**0.5))
        else:
            cycles = cycles + (
                words * (held > target.sram_bytes // 4) if task.free[number] else words
            )
        if number == task.stationary:
            a, b = (s.leaves_copies(loops_of(access)) for s in (x, y))
            cycles = cycles * np.where(a[:, None] | b, np.float32(100), np.float32(1))
    for axis, (s, loops) in enumerate(zip((x, y), task.shunned)):
        factor = np.where(s.among(loops).any(0), np.float32(task.shunning), np.float32(1))
        cycles = cycles * (factor if axis else factor[:, None])
    over = least if task.lean else np.maximum(least - np.float32(0.7 * target.sram_bytes), 0)
    return cycles + over * np.float32(_BYTE_PRICE) * (1 + cycles / np.float32(target.sram_bytes))


@functools.lru_cache(maxsize=512)
def searched(task: Task, target: Target, rectangles: Rectangles) -> Sharding:
    """The best few if every operand had to be brought, whatever its layout."""
    axes, possible = [], []
    for sides, given in zip(rectangles.sides[:, 0], rectangles.lengths[:, 0]):
        loops, lengths = _axis_options(task.rule, sides, given)
        inner = np.where(lengths > 0, lengths, sides)
        dim, parts = np.full((4, *inner.shape), NONE), np.ones((4, *inner.shape), np.int64)
        dim[::2], parts[0], parts[2] = loops.T[:, :, None], inner, sides // inner
        axes.append(Sharding(np.where(parts > 1, dim, NONE), parts, 0 * parts))
        repeats = (sides == 1) & (np.arange(len(inner)) > 0)[:, None]
        penalty = np.where((lengths == 0) | repeats, np.inf, _STRETCH_SHARE * (inner < sides))
        possible.append(penalty.astype(np.float32))
    cycles = _rough_cycles(task, target, *axes) + np.float32(1)
    cycles = np.minimum(cycles * (1 + possible[0][:, None] + possible[1]), _NEVER)
    product = isinstance(task.operation, isa.Product | isa.Gather | isa.Scatter)
    singles, found = len(splittable(task.rule)[:_MOST_LOOPS]) + 1, []
    kept = _KEPT_OF_PRODUCT if product else _KEPT_OF_OTHER
    for table, count in zip((cycles, cycles[:singles, :singles]), kept):
        flat = table.reshape(-1, len(rectangles)).T.copy()
        for _ in range(min(count, flat.shape[1])):
            found.append(np.divmod(best := flat.argmin(1), table.shape[1]))
            flat[np.arange(len(flat)), best] = np.inf
    options, columns = np.array(found).transpose(1, 0, 2), np.arange(len(rectangles))
    dim, parts = (
        np.stack([axes[a][field][slot, options[a], columns] for slot in (0, 2) for a in (0, 1)])
        for field in (0, 1)
    )
    return Sharding.ranked(dim, parts, SLOT_ORDER)


def following(known: Sharding, access: Access, rule: Rule) -> Sharding:
    """Those that leave a tensor where it is, or move it only along stretches of one axis."""
    kept = known.renamed([index and index.loop for index in access])
    # Tiles may overlap, and loops may not.
    kept = kept._replace(parts=np.abs(kept.parts))
    lacking = [loop for loop in splittable(rule) if loop not in loops_of(access)][:2]
    if not lacking:
        return kept
    first, order = lacking[0], np.where(kept.dim == NONE, 4 + SLOT_ORDER, kept.depth)
    dim = np.where(kept.dim == NONE, first, kept.dim)
    # For each axis: the loop that takes its inner slot, and whether it takes the outer one too.
    changes = [(NONE, False), *((loop, False) for loop in lacking)]
    changes += [(first, True)] * bool((kept.parts[OUTER] > 1).any())
    table = np.array(list(itertools.product(changes, repeat=2))).transpose(2, 1, 0)[..., None]
    loops, whole = table[0], table[1] > 0
    inner, outer = kept.parts[INNER], kept.parts[OUTER]
    parts = np.concatenate([np.where(whole, inner * outer, inner), np.where(whole, 1, outer)])
    loops = np.concatenate([loops, 0 * loops + NONE])
    changed = Sharding.ranked(
        np.where(loops == NONE, dim, loops), parts, np.where(loops == NONE, order, 8 + SLOT_ORDER)
    )
    return Sharding.joined([kept, changed])
