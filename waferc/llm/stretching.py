"""From the step of a few layers to that of many: loops over stacks of the real length."""

import re
from collections import Counter
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from dialects import nn
from dialects.nn import TensorSpec, Value, isa
from passes.partition.repeats.periods import Column, RepeatedBlocks, find_runs, moving_axes
from passes.partition.repeats.roll import RolledLoop, Roller, common_name
from waferc.llm.layers import Sample

# An output with this before a state's name is that state's gradient.
GRADIENT = "gradient:"


class _Irregular(Exception):
    """Something in the step depends on how many layers were traced."""


def stretched(module: ModuleOp, sample: Sample) -> ModuleOp | None:
    """From the simplified step of a sample, that of all layers. None if its layers do not repeat.

    The layers' weights become stacks without values, and so do the outputs that are gradients.
    """

    def covers_sample(run: RepeatedBlocks) -> bool:
        most = 2 * len(run.turns) * sample.period > sample.traced
        return most and _layers_in_a_turn(run) == sample.period

    runs = find_runs(module, covers_sample)
    if not runs or any(moving_axes(ops) for run in runs for ops in run.slots()):
        return None
    counts = {run: len(run.turns) + len(sample.rest) // sample.period for run in runs}
    try:
        return _Stretcher(module, counts).rolled()
    except _Irregular:
        return None


def _layers_in_a_turn(run: RepeatedBlocks) -> int:
    """By the numbers in the names of its ops' layers."""
    steps = Counter[int]()
    for ops in run.slots():
        numbers = (map(int, re.findall(r"\d+", op.layer)) for op in ops[1:3])
        steps[sum(abs(one - other) for one, other in zip(*numbers))] += 1
    return steps.most_common(1)[0][0]


def _stack_name(names: list[str]) -> str:
    """Such as layers.[1::2].weight, where two kinds of layer take turns."""
    first, second = (re.split(r"(\d+)", name) for name in names[:2])
    if first[::2] != second[::2]:
        raise _Irregular
    parts = (x if x == y else f"[{x}::{int(y) - int(x)}]" for x, y in zip(first, second))
    return "".join(parts)


class _Stretcher(Roller):
    def __init__(self, module: ModuleOp, counts: dict[RepeatedBlocks, int]) -> None:
        super().__init__(module, list(counts))
        self._counts = counts
        outputs = (op for op in module.ops if isinstance(op, nn.OutputOp))
        self._outputs = {op.record.name: op.value for op in outputs}
        # For each stacked state, the names of all in its stack.
        self._stacked: dict[str, list[str]] = {}

    def rolled(self) -> ModuleOp:
        module = super().rolled()
        for op in list(module.ops):
            if isinstance(op, nn.StateOp) and op.record.name in self._stacked:
                if op.result.first_use:
                    raise _Irregular
                module.body.block.erase_op(op)
        return module

    def count(self, run: RepeatedBlocks) -> int:
        return self._counts[run]

    def table(self, numbers: np.ndarray) -> Value:
        raise _Irregular

    def joined(self, column: Column) -> Value:
        owners: list[Any] = [x.owner for x in column]
        kind, item = type(owners[0]), nn.spec_of(column[0])
        alike = all(type(op) is kind for op in owners) and len(set(column)) == len(column)
        counts = {count for run, count in self._counts.items() if len(run.turns) == len(column)}
        if not (alike and issubclass(kind, nn.DataOp) and len(counts) == 1):
            raise _Irregular
        names, spec = (
            [op.record.name for op in owners],
            TensorSpec((*counts, *item.shape), item.dtype),
        )
        with self.b.in_layer(common_name([op.layer for op in owners])):
            if kind is nn.ConstantOp:
                return self.b.constant(spec, common_name(names))
            if not self._stacked.keys().isdisjoint(names):
                raise _Irregular
            self._stacked |= dict.fromkeys(names, names)
            return self.b.state(_stack_name(names), spec)

    def rows(self, loop: RolledLoop, slot: int, turns: range) -> Value:
        """Only the first and the last turn are the same ones in the longer loop."""
        ends = {0: 0, len(loop.run.turns) - 1: loop.count - 1}
        if len(turns) > 1 or turns[0] not in ends:
            raise _Irregular
        return super().rows(loop, slot, range(ends[turns[0]], ends[turns[0]] + 1))

    def copy(self, op: Operation) -> None:
        name = op.record.name.removeprefix(GRADIENT) if isinstance(op, nn.OutputOp) else ""
        if not (names := self._stacked.get(name)):
            super().copy(op)
        elif name == names[0]:
            column = tuple(self._outputs.get(GRADIENT + name) for name in names)
            self.b.output(GRADIENT + _stack_name(names), self._gradients(column))

    def _gradients(self, column: tuple[Any, ...]) -> Value:
        for loop in self._loops.values():
            for found in (column, column[::-1]):
                if found in loop.values:
                    order, stack = self.kept(loop, found)
                    return stack if order == column else self.b.apply(isa.Reverse((0,)), stack)
        raise _Irregular
