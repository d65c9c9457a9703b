"""A builder that can add ops in the middle of a module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.nn import Builder, Value


class Inserter(Builder):
    """The order of ops is their order in time, so it decides how long each value lives."""

    def __init__(self, module: ModuleOp) -> None:
        super().__init__()
        self.module = module
        self._previous: Operation | None = None

    @contextmanager
    def after(self, op: Any) -> Iterator[None]:
        outer, self._previous = self._previous, op
        try:
            yield
        finally:
            self._previous = outer

    def value(self, ssa: SSAValue) -> Value:
        return Value(self, ssa, nn.spec_of(ssa))

    def _add(self, op: nn.NnOp[Any]) -> list[Value]:
        if self._previous is None:
            return super()._add(op)
        self.module.body.block.insert_op_after(op, self._previous)
        self._previous = op
        return [self.value(ssa) for ssa in op.results]
