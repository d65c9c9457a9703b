"""Time as a third axis: which loop of an op runs in chunks, in how many turns, at what price."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passes.sizing.candidates import loops_of, tile_extents
from passes.sizing.sharding import pick
from wafer_model import costs, isa
from wafer_model.costs import CollectiveCost
from wafer_model.isa.operation import Access, Count, Rule, ceil_div, volume
from wafer_model.limits import MOST_TURNS
from wafer_model.program.kernel import word_aligned
from wafer_model.program.wire import word_count
from wafer_model.target import Target

# With fewer turns, the first and last transfer, which nothing hides, outweigh the rest.
_LEAST_OVERLAPPED_TURNS = 4
# A byte too many costs more than any tiling that fits.
OVERFLOW_PRICE = 1e9


class Moving(NamedTuple):
    """An operand or result that stretches of `length` gather or reduce, where that is over 1.

    `piece` is the words that one PE gives or keeps, and `tree` where a tree has routes.
    """

    access: Access
    spec: isa.TensorSpec
    kind: costs.Kind
    length: Count
    piece: Count
    tree: Count = False
    in_margin: Count = False


class Turns(NamedTuple):
    """`bytes` are those of gathered operands and partial results."""

    loop: Count
    count: Count
    overlaps: Count
    cycles: Count
    bytes: Count


def blocking_cycles(target: Target, moving: Moving, words: Count, alone: Count = True) -> Count:
    """A collective that stands `alone`, outside any loop, may be a tree."""
    piece = np.minimum(moving.piece, words)
    cost = CollectiveCost(
        target, moving.kind, "chain", moving.length, words, piece, moving.in_margin
    )
    cycles = cost.cycles
    if np.any(trees := moving.tree & alone):
        cycles = np.where(trees, np.minimum(cycles, cost._replace(algorithm="tree").cycles), cycles)
    if moving.kind == "reduce_scatter" or (moving.kind == "all_gather" and not target.color_swap):
        # In a ring no word comes back down a busy ramp, and no core has to relay at a corner.
        cycles = np.minimum(cycles, cost._replace(algorithm="ring").cycles)
    return cycles * (moving.length > 1)


class Timing:
    """An op whose loops each run over `steps` positions on a PE. `specs` ends with the result's."""

    def __init__(
        self,
        target: Target,
        operation: isa.Operation,
        rule: Rule,
        specs: Sequence[isa.TensorSpec],
        steps: Sequence[Count],
        moving: Sequence[Moving],
        in_place: bool = False,
        may_overlap: Count = True,
    ) -> None:
        self.target, self.operation, self.rule, self.specs = target, operation, rule, specs
        self.steps, self.moving = steps, moving
        self.in_place, self.may_overlap = in_place, may_overlap
        self._bytes = [
            word_aligned(self._size(m, steps), m.spec.dtype) * (m.length > 1) for m in moving
        ]

    def _size(self, moving: Moving, steps: Sequence[Count]) -> Count:
        return volume(tile_extents(moving.access, moving.spec.shape, steps, self.rule))

    def _compute(self, steps: Sequence[Count]) -> Count:
        accesses = zip((*self.rule.operands, self.rule.result), self.specs)
        *operands, result = (tile_extents(a, spec.shape, steps, self.rule) for a, spec in accesses)
        if self.in_place and isinstance(self.operation, isa.Scatter):
            return self.operation.cycles_in_place(self.target, operands)
        return costs.operation_cycles(self.target, self.operation, operands, result)

    def chosen(self, best: np.ndarray) -> "Timing":
        """For one candidate on each rectangle."""
        steps = [pick(step, best) for step in self.steps]
        moving = [Moving(*m[:3], *(pick(x, best) for x in m[3:])) for m in self.moving]
        rest = steps, moving, self.in_place, pick(self.may_overlap, best)
        return Timing(self.target, self.operation, self.rule, self.specs, *rest)

    def best(self, room: Count) -> Turns:
        """The fastest whose buffers fit in `room` bytes, or else the one that lacks least."""
        if not self.moving:
            return Turns(0, 1, False, self._compute(self.steps), 0)
        if self.in_place:
            return self._priced(0, 1, False)
        found = self._priced(*self._fewest(room, 1, 1), False)
        if isinstance(self.operation, isa.Product) or np.any(found.count > 1):
            other = self._priced(*self._fewest(room, 2, _LEAST_OVERLAPPED_TURNS), True)
            mine, theirs = (
                t.cycles + OVERFLOW_PRICE * np.maximum(t.bytes - room, 0) for t in (found, other)
            )
            better = (theirs < mine) & self.may_overlap & (other.count > 1)
            found = Turns(*(np.where(better, new, old) for old, new in zip(found, other)))
        return found

    def _fewest(self, room: Count, slots: int, least: int) -> tuple[Count, Count]:
        """The loop that needs the fewest turns to fit, and that number."""
        total, found = sum(self._bytes), (0, 1, np.inf)
        if least == 1 and np.all(total <= room):
            return 0, 1
        for loop in (loop for loop, size in enumerate(self.rule.loops) if size > 1):
            step = self.steps[loop]
            cut = sum(n for m, n in zip(self.moving, self._bytes) if loop in loops_of(m.access))
            each = slots * cut / step
            chunk = np.clip((room - total + cut) // np.maximum(each, 1e-9), 1, step).astype(
                np.int64
            )
            turns = np.maximum(ceil_div(step, chunk), np.minimum(least, step))
            turns = np.where(cut > 0, np.minimum(turns, MOST_TURNS), 1)
            chunk = ceil_div(step, turns)
            lacking = np.maximum(total - cut + each * chunk - room, 0)
            # Between equals, the loop that chunks the most words and leaves the longest chunks.
            badness = (
                lacking * MOST_TURNS
                + np.maximum(turns, least)
                - 0.9 * cut / (total + 1)
                + 0.5 / chunk
            )
            better = badness < found[2]
            found = tuple(
                np.where(better, new, old)
                for old, new in zip(found, (loop, ceil_div(step, chunk), badness))
            )
        return found[0], found[1]

    def _priced(self, loop: Count, turns: Count, overlaps: bool) -> Turns:
        target, looped = self.target, turns > 1
        steps = self.steps
        if np.any(looped):
            steps = [
                np.where(loop == n, ceil_div(step, turns), step) for n, step in enumerate(steps)
            ]
        turn = self._compute(steps) + looped * costs.turn_cycles(target)
        once, size, waits = 0, 0, [0]
        for moving in self.moving:
            inside = looped & np.isin(loop, loops_of(moving.access))
            elements, active = self._size(moving, steps), moving.length > 1
            words = word_count(elements, moving.spec.dtype)
            size = size + word_aligned(elements, moving.spec.dtype) * active * (
                1 + overlaps * inside
            )
            blocking = blocking_cycles(target, moving, words, ~inside)
            if overlaps:
                sizes = moving.length, words, moving.piece, moving.in_margin
                cost = CollectiveCost(target, moving.kind, "chain", *sizes)
                busy = cost.setup() + cost.moves(words / moving.length) + target.issue_cycles
                turn, once = turn + busy * (inside & active), once + blocking
                waits.append(blocking * inside)
            else:
                turn, once = turn + blocking * inside, once + blocking * ~inside
        cycles = turns * functools.reduce(np.maximum, waits, turn) + once
        return Turns(loop, turns, overlaps, cycles, size)
