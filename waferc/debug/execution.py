"""Runs one step of an nn module, an op at a time, through an Arithmetic."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.nn.interpreter import Stacks, Turn, run_ops
from wafer_model import isa
from waferc.debug.arithmetic import Arithmetic, Arrays, Outcome, Tensor, Tensors, Work


class TensorStacks(Stacks):
    """The host's stacks are read and joined by ops, so that what is noted of a value follows it."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic

    def _apply(self, operation: isa.Operation, *operands: Tensor) -> Tensor:
        return self._arithmetic.apply(
            Work(f"{operation.name} on the host", "", operation), operands
        )

    def number(self, turn: int) -> Tensor:
        return self._arithmetic.made(Work("a loop's turn"), np.int32(turn))

    def repeat(self, count: int, turn: Turn, carried: list[Tensor]) -> list[Tensor]:
        for number in range(count):
            carried = turn(self.number(number), carried)
        return carried

    def item(self, stack: Tensor, turns: Sequence[Tensor]) -> Tensor:
        return self.item_at(stack, [int(x.array) for x in turns])

    def item_at(self, stack: Tensor, at: Sequence[int]) -> Tensor:
        rest = stack.array.shape[len(at) :]
        starts, limits = (*at, *[0] * len(rest)), (*(n + 1 for n in at), *rest)
        part = self._apply(isa.Slice(starts, limits, (1,) * len(starts)), stack)
        return self._apply(isa.Reshape(rest), part)

    def stacked(self, items: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        shape = items[0].array.shape
        rows = (self._apply(isa.Reshape((1, *shape)), x) for x in items)
        return self._apply(isa.Reshape((*counts, *shape)), self._apply(isa.Concat(0), *rows))


def run_module(module: ModuleOp, arithmetic: Arithmetic, inputs: Tensors, state: Arrays) -> Outcome:
    def apply(op: nn.ComputeOp, operands: Sequence[Tensor]) -> Tensor:
        return arithmetic.apply(Work(op.record.name, op.layer, op.record, op), operands)

    def load(op: nn.DataOp, array: np.ndarray) -> Tensor:
        if isinstance(op, nn.StateOp):
            return arithmetic.made(Work(f"state {op.record.name!r}"), array)
        return arithmetic.made(Work("constant", op.layer), array)

    def on_host(op: nn.HostOp, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return arithmetic.on_host(op.record, op.layer, operands)

    turns = TensorStacks(arithmetic)
    outputs, states = run_ops(module, inputs, state, apply, load, on_host, turns.repeat, turns)
    outcome = Outcome(outputs)
    for op, value in states.items():
        outcome.state.setdefault(op.record.name, []).append(value)
    return outcome
