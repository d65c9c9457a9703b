"""Turns a framework's while loop into an nn loop, where that can be done.

The body is imported as a draft until it is clear what changes, what only counts, and how many turns
there can be. What never changes stays outside, and a counter is computed from the turn.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dialects import nn
from dialects.diagnostics import limits
from dialects.nn import Value, isa
from frontends.turns import Draft, TurnBuilder, known_integer

# Up to here, flat code is better: it needs no lookups, and may spread over several kernels.
FEW_TURNS = 4


class MustUnroll(Exception):
    """The body needs its turn as a number, or changes a shape, or the loop has no evident end."""


class Turn(NamedTuple):
    """What a turn gives: the loop's changed values by position, whether another turn follows, and
    rows to be stacked."""

    changes: dict[int, Value]
    again: Value
    rows: Sequence[Value] = ()


class Looped(NamedTuple):
    changes: dict[int, Value]
    stacks: list[Value]


# Imports a turn, given the values that may differ from their first ones.
Body = Callable[[dict[int, Value]], Turn]


def roll(
    b: TurnBuilder, entered: Value, first: Callable[[int], Value], body: Body
) -> Looped | None:
    """None means that nothing was built, and that the loop is to be unrolled."""
    if known_integer(entered) != 0:
        with contextlib.suppress(MustUnroll):
            return _Roller(b, entered, first, body).roll()
    return None


class _Roller:
    def __init__(
        self, b: TurnBuilder, entered: Value, first: Callable[[int], Value], body: Body
    ) -> None:
        self.b, self.entered, self.first, self.body = b, entered, first, body
        # For each value that changes: by how much in each turn if it is a counter, or else None.
        self.steps: dict[int, int | None] = {}

    def roll(self) -> Looped:
        with self.b.draft() as draft:
            for at, new in self._changes({}, self.body({})).items():
                old = self.first(at)
                start, end = known_integer(old), known_integer(new)
                counts = start is not None and end is not None and old.dtype in isa.INTEGERS
                self.steps[at] = (end or 0) - (start or 0) if counts else None
            _check(draft)
        while (count := self._count()) is None:
            pass
        if count <= FEW_TURNS:
            raise MustUnroll
        with self.b.draft() as draft:
            looped = self._build(count)
            _check(draft)
            if count <= limits.MOST_LOOP_TURNS and _reads_only_constants(draft):
                raise MustUnroll
            draft.kept = True
        return looped

    def _changes(self, given: dict[int, Value], turn: Turn) -> dict[int, Value]:
        changes = {}
        for at, new in turn.changes.items():
            old = given.get(at) or self.first(at)
            if new.spec != old.spec:
                raise MustUnroll
            number = known_integer(new)
            if new.ssa is not old.ssa and (number is None or number != known_integer(old)):
                changes[at] = new
        return changes

    def _values_in(self, turn: Value) -> dict[int, Value]:
        return {
            at: self.b.carry(turn, self.first(at)) if step is None else self._counter(at, turn)
            for at, step in self.steps.items()
        }

    def _counter(self, at: int, turns: Value) -> Value:
        start = self.first(at)
        return self.b.convert(turns, start.dtype) * (self.steps[at] or 0) + start

    def _count(self) -> int | None:
        """The most turns. None where the draft has shown that more changes than was thought."""
        b = self.b
        with b.draft() as draft:
            turn = b.scan(limits.MOST_TURNS)
            given = self._values_in(turn)
            with b.body_of(turn, self.entered):
                result = self.body(given)
            _check(draft)
            ends = np.flatnonzero(_surely(b, result.again, False, turn))
            count = int(ends[0]) + 1 if ends.size else limits.MOST_TURNS
            changes = self._changes(given, result)
            surprises = changes.keys() - given.keys()
            for at in [at for at, step in self.steps.items() if step is not None]:
                found = b.in_each_turn(changes.get(at, given[at]), turn)
                wanted = b.in_each_turn(self._counter(at, turn + 1), turn)
                if found is None or wanted is None or (found != wanted)[:count].any():
                    surprises.add(at)
        self.steps |= dict.fromkeys(sorted(surprises))
        if not (surprises or ends.size):
            raise MustUnroll
        return None if surprises else count

    def _build(self, count: int) -> Looped:
        """Where data may end the loop early, every turn runs, and those after its end are void."""
        b = self.b
        turn = b.scan(count)
        given, running = self._values_in(turn), b.carry(turn, self.entered)
        with b.body_of(turn, running):
            result = self.body(given)
            for value in (*result.changes.values(), *result.rows):
                b.check_sum(value)
        changes = self._changes(given, result)
        whole = known_integer(self.entered) and _surely(b, result.again, True, turn)[:-1].all()
        if changes.keys() - given.keys() or (result.rows and not whole):
            raise MustUnroll
        b.last(running, running if whole else b.map("and", running, result.again))
        finals = {}
        for at, old in given.items():
            new = changes.get(at, old)
            if self.steps[at] is not None:
                if whole:
                    finals[at] = self._counter(at, b.scalar(count, "int32"))
                    continue
                old = b.carry(turn, self.first(at))
            finals[at] = b.last(old, new if whole else _if_running(running, new, old))
        return Looped(finals, [b.stack(turn, row) for row in result.rows])


def _if_running(running: Value, new: Value, old: Value) -> Value:
    b, (operation, operands) = running.builder, new.producer
    if isinstance(operation, isa.Scatter) and operands[0].ssa is old.ssa:
        # A write to no row is dropped, and the stack need not be copied.
        return b.apply(operation, old, b.map("select", running, operands[1], -1), operands[2])
    return b.map("select", running, new, old)


def _surely(b: TurnBuilder, condition: Value, truth: bool, turn: Value) -> np.ndarray:
    """The turns in which a condition has this value, whatever the data."""
    if (known := b.in_each_turn(condition, turn)) is not None:
        return known == truth
    operation, operands = condition.producer
    if operation == isa.Map("not"):
        return _surely(b, operands[0], not truth, turn)
    if operation in (isa.Map("and"), isa.Map("or")):
        x, y = (_surely(b, operand, truth, turn) for operand in operands)
        return x & y if (operation == isa.Map("and")) == truth else x | y
    if isinstance(operation, isa.Reshape):
        return _surely(b, operands[0], truth, turn)
    return _surely(b, b.scalar(not truth, "bool"), truth, turn)


def _check(draft: Draft) -> None:
    if any(isinstance(op, nn.ProblemOp | nn.HostOp) for op in draft.ops):
        raise MustUnroll


def _reads_only_constants(draft: Draft) -> bool:
    """Unrolled, such a loop folds away."""
    own: set[object] = set(draft.ops)
    read = (x.owner for op in draft.ops for x in op.operands)
    return all(op in own or isinstance(op, nn.ConstantOp) for op in read)
