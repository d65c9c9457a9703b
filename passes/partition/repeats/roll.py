"""Rolls repeated blocks into loops, so that each is compiled once."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Value, isa
from dialects.nn.weights import is_data
from passes.partition.cutting import sliced
from passes.partition.repeats.periods import (
    LEAST_TURNS,
    Column,
    RepeatedBlocks,
    find_runs,
    moving_axes,
    operand_columns,
    signature,
)
from passes.simplify.cleanup import RemoveDeadCode


@dataclass(frozen=True)
class RollPass(ModulePass):
    """Without `layers`, only recurrences are rolled: their turns share all weights."""

    name = "roll-repeats"
    least_turns: int = LEAST_TURNS
    layers: bool = True

    def runs(self, module: ModuleOp) -> list[RepeatedBlocks]:
        runs = [run for run in find_runs(module) if len(run.turns) >= self.least_turns]
        return runs if self.layers else [run for run in runs if not _has_own_weights(run)]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if runs := self.runs(op):
            rolled = Roller(op, runs).rolled()
            op.body.erase_block(0, safe_erase=False)
            op.body.add_block(rolled.body.detach_block(0))


def _has_own_weights(run: RepeatedBlocks) -> bool:
    columns = (column for ops in run.slots() for column in operand_columns(ops))
    return any(
        isinstance(x.owner, nn.DataOp) and is_data(x.owner.weight.spec) and x is not y
        for *_, x, y in columns
    )


def common_name(names: Sequence[str]) -> str:
    """The first name, with a star for each number in which the last one differs; or else both."""
    first, last = (re.split(r"(\d+)", name) for name in (names[0], names[-1]))
    if first[::2] != last[::2]:
        return "..".join(filter(None, (names[0], names[-1])))
    return "".join(one if one == other else "*" for one, other in zip(first, last))


@dataclass(eq=False)
class RolledLoop:
    """A run in the new module. `values` has what stands for each column in a turn.

    A loop goes `backwards` if it reads stacks from their ends, and then it fills its own so too.
    """

    run: RepeatedBlocks
    count: int
    turn: Value
    countdown: Value
    backwards: bool = False
    values: dict[Column, Value] = field(default_factory=dict)
    varying: set[SSAValue] = field(default_factory=set)
    lasts: dict[Column, Value] = field(default_factory=dict)


class Roller:
    """Copies a module, with a loop in place of each run."""

    def __init__(self, module: ModuleOp, runs: Sequence[RepeatedBlocks]) -> None:
        self._module, self.b = module, nn.Builder(ModuleOp([], dict(module.attributes)))
        self._runs = {value: run for run in runs for value in run.places}
        self._loops: dict[RepeatedBlocks, RolledLoop] = {}
        self._copies: dict[SSAValue, Value] = {}
        self._stacks: dict[Column, Value] = {}

    def rolled(self) -> ModuleOp:
        waiting: list[Operation] = []
        for op in self._module.ops:
            if run := self._runs.get(op.results[0]) if op.results else None:
                if op is run.turns[-1][-1]:
                    self._roll(run)
            elif op.results:
                self.copy(op)
            else:
                waiting.append(op)
            while waiting and all(map(self._is_ready, waiting[0].operands)):
                self.copy(waiting.pop(0))
        RemoveDeadCode().apply(Context(), self.b.module)
        return self.b.module

    def _is_ready(self, value: SSAValue) -> bool:
        return value not in self._runs or self._runs[value] in self._loops

    def copy(self, op: Operation) -> None:
        b = self.b
        b.layer = getattr(op, "layer", "")
        record, column = getattr(op, "record", None), tuple(op.operands)
        alike = len({x.type for x in column}) == 1 and len(column) >= LEAST_TURNS
        if isinstance(record, isa.Concat) and alike and self._source(column[1])[0]:
            joined = _moved(self.stack(column), 0, record.axis)
            self._copies[op.results[0]] = b.reshape(joined, nn.spec_of(op.results[0]).shape)
            return
        clone = op.clone_without_regions({x: self.outside(x).ssa for x in op.operands})
        b.module.body.block.add_op(clone)
        self._copies |= {old: b.of(new) for old, new in zip(op.results, clone.results)}

    def count(self, run: RepeatedBlocks) -> int:
        return len(run.turns)

    def _roll(self, run: RepeatedBlocks) -> None:
        b, count = self.b, self.count(run)
        b.layer = common_name([block[0].layer for block in run.turns])
        turn = b.scan(count)
        loop = self._loops[run] = RolledLoop(run, count, turn, count - 1 - turn)
        loop.varying |= {turn.ssa, loop.countdown.ssa}
        for ops in run.slots():
            self._compute(loop, ops)
        for column, carry in list(loop.values.items()):
            if column[0] not in run.places and column[1] in run.places:
                following = run.column(run.places[column[1]][1])
                loop.lasts[following] = b.last(carry, loop.values[following])

    def _compute(self, loop: RolledLoop, ops: Sequence[nn.ComputeOp]) -> Value:
        with self.b.in_layer(common_name([op.layer for op in ops])):
            operands = [self._inside(loop, column) for column in operand_columns(ops)]
            if moving := moving_axes(ops):
                ((axis, positions),) = moving.items()
                operands.append(self._numbers(loop, positions, "int32"))
                loop.varying.add(operands[-1].ssa)
                result = _window(ops[0], axis, *operands)
            else:
                result = self.b.apply(ops[0].record, *operands)
        if any(x.ssa in loop.varying for x in operands):
            loop.varying.add(result.ssa)
        loop.values[tuple(op.result for op in ops)] = result
        return result

    def _inside(self, loop: RolledLoop, column: Column) -> Value:
        """What stands for a column in a turn."""
        if column in loop.values:
            return loop.values[column]
        owners: list[Any] = [x.owner for x in column]
        if column[1] in loop.run.places:
            found = self.b.carry(loop.turn, self.outside(column[0]))
        elif len(set(column)) == 1 or len(set(numbers := _scalars(owners))) == 1:
            return self.outside(column[0])
        elif numbers and nn.spec_of(column[0]).dtype in ("int32", "uint32"):
            words = [int(op.weight.values()) for op in owners]
            found = self._numbers(loop, words, nn.spec_of(column[0]).dtype)
        elif _are_alike(owners, isa.View | isa.Broadcast) and len(moving_axes(owners)) < 2:
            # A view costs less to take again than to keep.
            return self._compute(loop, owners)
        else:
            known = (self._stacks, *(other.values for other in self._loops.values()))
            backwards = any(column[::-1] in columns for columns in known)
            column_in_order = column[::-1] if backwards else column
            for other in self._loops.values():
                if (x := other.values.get(column_in_order)) and x.ssa not in other.varying:
                    return x
            loop.backwards |= backwards
            index = loop.countdown if backwards else loop.turn
            found = self.b.item(self.stack(column_in_order), index)
        loop.varying.add(found.ssa)
        loop.values[column] = found
        return found

    def _numbers(self, loop: RolledLoop, numbers: Sequence[int], dtype: str) -> Value:
        """A slice's position, or the number of a random draw."""
        first, step = numbers[0], numbers[1] - numbers[0]
        if any(number != first + step * turn for turn, number in enumerate(numbers)):
            return self.b.item(self.table(np.array(numbers, dtype)), loop.turn)
        turn = self.b.convert(loop.turn, dtype)
        if step == -1:
            return first - turn
        scaled = turn if step == 1 else turn * step
        return scaled + first if first else scaled

    def table(self, numbers: np.ndarray) -> Value:
        return self.b.constant(numbers)

    def outside(self, value: SSAValue) -> Value:
        """What stands for a value once its loop, if it has one, is over."""
        if value in self._copies:
            return self._copies[value]
        loop = self._loops[self._runs[value]]
        turn, slot = loop.run.places[value]
        column = loop.run.column(slot)
        if (inner := loop.values[column]).ssa not in loop.varying:
            return inner
        users = (use.operation for x in column[:-1] for use in x.uses)
        only_last = all(user.results and user.results[0] in loop.run.places for user in users)
        if value is column[-1] and column in loop.lasts:
            found = loop.lasts[column]
        elif only_last:
            with self.b.after(inner.ssa.owner):
                blank = self.b.broadcast(self.b.scalar(0, inner.dtype), inner.shape)
                found = self.b.last(self.b.carry(loop.turn, blank), inner)
        else:
            found = self.b.reshape(self.rows(loop, slot, range(turn, turn + 1)), inner.shape)
        self._copies[value] = found
        return found

    def kept(self, loop: RolledLoop, column: Column) -> tuple[Column, Value]:
        """A loop's stack of a column's values, and their order in it."""
        order = column[::-1] if loop.backwards else column
        if order not in self._stacks:
            value, index = loop.values[column], loop.countdown if loop.backwards else loop.turn
            varies = value.ssa in loop.varying
            last: Any = (value if varies and value is not loop.turn else loop.countdown).ssa.owner
            with self.b.after(last if varies else None), self.b.in_layer(last.layer):
                self._stacks[order] = self.b.stack(loop.turn, value, index)
        return order, self._stacks[order]

    def rows(self, loop: RolledLoop, slot: int, turns: range) -> Value:
        """A slot's values in some turns that follow one another, up or down."""
        stack = self.kept(loop, loop.run.column(slot))[1]
        first, last = (loop.count - 1 - t if loop.backwards else t for t in (turns[0], turns[-1]))
        found = sliced(self.b, stack, 0, range(min(first, last), max(first, last) + 1))
        return self.b.apply(isa.Reverse((0,)), found) if first > last else found

    def stack(self, column: Column) -> Value:
        """Any values of one type, along a new first axis."""
        for loop in self._loops.values():
            if column in loop.values and not loop.backwards and column not in self._stacks:
                self.kept(loop, column)
        if column not in self._stacks:
            self._stacks[column] = self.joined(column)
        return self._stacks[column]

    def _source(self, value: SSAValue) -> tuple[RepeatedBlocks | None, int, int]:
        """The run, slot and turn of a value, or of the one that it reshapes."""
        owner = value.owner
        if value not in self._runs and isinstance(getattr(owner, "record", None), isa.Reshape):
            value = cast(Operation, owner).operands[0]
        run = self._runs.get(value)
        turn, slot = run.places[value] if run else (0, 0)
        return run, slot, turn

    def joined(self, column: Column) -> Value:
        shape, pieces = nn.spec_of(column[0]).shape, []
        for (run, slot), group in itertools.groupby(column, lambda x: self._source(x)[:2]):
            values = list(group)
            turns = [self._source(x)[2] for x in values]
            step = 1 if turns[0] < turns[-1] else -1
            if run and turns == list(span := range(turns[0], turns[-1] + step, step)):
                pieces.append(
                    self.b.reshape(self.rows(self._loops[run], slot, span), (len(span), *shape))
                )
            else:
                pieces += [self.b.reshape(self.outside(x), (1, *shape)) for x in values]
        return self.b.concat(pieces, 0)


def _scalars(owners: Sequence[Operation]) -> list[bytes]:
    """The bits of numbers that a model's code states. A weight is never among them."""
    weights = [op.weight for op in owners if isinstance(op, nn.ConstantOp)]
    plain = len(weights) == len(owners) and not any(x.opaque or x.spec.rank for x in weights)
    return [x.values().tobytes() for x in weights] if plain else []


def _are_alike(ops: Sequence[Any], kinds: Any) -> bool:
    fit = all(isinstance(op, nn.ComputeOp) and isinstance(op.record, kinds) for op in ops)
    return fit and len(set(map(signature, ops))) == 1


def _moved(x: Value, axis: int, place: int) -> Value:
    order = [other for other in range(x.rank) if other != axis]
    return x.builder.transpose(x, [*order[:place], axis, *order[place:]])


def _window(op: nn.ComputeOp, axis: int, x: Value, position: Value) -> Value:
    """A slice or a pad whose one row along `axis` is at `position`."""
    b, record, shape = x.builder, op.record, nn.spec_of(op.result).shape

    def but(numbers: Sequence[int], number: int) -> list[int]:
        return [*numbers[:axis], number, *numbers[axis + 1 :]]

    if isinstance(record, isa.Slice):
        bounds = but(record.starts, 0), but(record.limits, x.shape[axis]), but(record.strides, 1)
        return b.reshape(b.item(_moved(b.slice(x, *bounds), axis, 0), position), shape)
    assert isinstance(record, isa.Pad)
    row = b.pad(x, but(record.low, 0), but(record.high, 0), record.interior, record.value)
    here = b.map("eq", b.iota(but([1] * x.rank, shape[axis]), axis), position)
    return b.map("select", here, row, record.value)
