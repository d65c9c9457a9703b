"""A builder that knows a loop's counters in every turn, and can take back what it has built."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.nn import TensorSpec, Value, isa
from frontends.checks import CheckingBuilder

_KEEP_AN_ELEMENT = (isa.Reshape, isa.Transpose, isa.Broadcast, isa.Slice, isa.Reduce)


class _Series(NamedTuple):
    turn: Value
    elements: np.ndarray


def known_integer(x: Value) -> int | None:
    """The one element of an integer or bool constant, if every compile of the model has it."""
    if x.spec.size != 1 or x.dtype in isa.FLOATS or not x.weight or x.weight.opaque:
        return None
    return int(x.weight.values().item())


class TurnBuilder(CheckingBuilder):
    """An integer that follows from a turn alone is worked out for every turn. So a clamp or a test
    that never bites is left out, and an index comes out as plain as it can."""

    def __init__(self) -> None:
        super().__init__()
        self._series: dict[SSAValue, _Series] = {}
        self._first_with: dict[Hashable, Value] = {}
        # The loops whose bodies are being imported.
        self.open_scans: list[object] = []

    def scan(self, count: int, over: Any = None) -> Value:
        turn = super().scan(count, over)
        return self._noted(turn, _Series(turn, np.arange(count, dtype=np.int32)))

    def follows_a_turn(self, x: Value) -> bool:
        return x.ssa in self._series

    def in_each_turn(self, x: Value, turn: Value) -> np.ndarray | None:
        """A single element's value, turn by turn, if it follows from that turn alone."""
        if (number := known_integer(x)) is not None:
            return np.full(len(self._series[turn.ssa].elements), number, isa.DTYPES[x.dtype])
        series = self._series.get(x.ssa)
        return series.elements if series and series.turn is turn else None

    def apply(self, operation: isa.Operation, *operands: Value) -> Value:
        result = super().apply(operation, *operands)
        series = next((self._series[x.ssa] for x in operands if x.ssa in self._series), None)
        if not series or result.spec.size != 1 or result.dtype in isa.FLOATS:
            return result
        arrays = [self.in_each_turn(x, series.turn) for x in operands]
        if len(known := [x for x in arrays if x is not None]) < len(operands):
            return result
        if isinstance(operation, isa.Map | isa.Convert):
            spec = TensorSpec(series.elements.shape, result.dtype)
            series = series._replace(elements=isa.evaluate(operation, known, spec))
        elif not isinstance(operation, _KEEP_AN_ELEMENT):
            return result
        if (series.elements == series.elements[0]).all():
            return self.constant(series.elements[:1].reshape(result.shape).copy())
        return self._noted(result, series)

    def _noted(self, x: Value, series: _Series) -> Value:
        key = series.turn.ssa, x.spec, series.elements.tobytes()
        if earlier := self._first_with.get(key):
            return earlier
        self._first_with[key], self._series[x.ssa] = x, series
        self._ranges[x.ssa] = int(series.elements.min()), int(series.elements.max())
        return x

    @contextlib.contextmanager
    def draft(self) -> Iterator["Draft"]:
        """What is built within is taken back, unless the draft is kept."""
        draft, failures = Draft(self, self.module.body.block.last_op), dict(self._failures)
        unchecked = dict(self._unchecked)
        try:
            yield draft
        finally:
            if not draft.kept:
                self._failures, self._unchecked = failures, unchecked
                # Constants stay, for an importer may have remembered them.
                for op in reversed(draft.ops):
                    if not isinstance(op, nn.ConstantOp):
                        self.module.body.block.erase_op(op)
                        for result in op.results:
                            self._series.pop(result, None)
                self._first_with = {
                    key: x for key, x in self._first_with.items() if x.ssa in self._series
                }

    @contextlib.contextmanager
    def body_of(self, turn: Value, running: Value) -> Iterator[None]:
        """A check within fails the step if it fails in any turn that counts."""
        outer, self._failures = self._failures, {}
        self.open_scans.append(turn.ssa.owner)
        try:
            yield
        finally:
            self.open_scans.pop()
            inner, self._failures = self._failures, outer
        for name, failed in inner.items():
            so_far = self.carry(turn, self.scalar(False, "bool"))
            ever = self.last(so_far, self.map("or", so_far, self.map("and", failed, running)))
            self._add_failure(name, ever)


class Draft:
    def __init__(self, builder: TurnBuilder, mark: Operation | None) -> None:
        self._builder, self._mark, self.kept = builder, mark, False

    @property
    def ops(self) -> list[Operation]:
        found, op = [], self._builder.module.body.block.last_op
        while op and op is not self._mark:
            found.append(op)
            op = op.prev_op
        return found[::-1]
