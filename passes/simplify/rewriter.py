"""One forward sweep over a module, which replaces each op that a rule has a better form for."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from dialects import nn
from dialects.nn import Builder, Value, isa

Rule = Callable[["Rewriter", isa.Operation, Sequence[Value]], Value | None]


def no_rule(*_: object) -> None:
    return None


class Rewriter(Builder):
    """A builder that inserts before the op being rewritten, and runs `tidy` on what it builds."""

    def __init__(self, module: ModuleOp, tidy: Rule = no_rule) -> None:
        super().__init__()
        self.module = module
        self.tidy = tidy
        self.current: Operation = module
        self._built: list[Operation] = []

    def _add(self, op: nn.NnOp[Any]) -> list[Value]:
        assert self.current.parent is not None
        self.current.parent.insert_op_before(op, self.current)
        self._built.append(op)
        return [Value(self, ssa, nn.spec_of(ssa)) for ssa in op.results]

    def apply(self, operation: isa.Operation, *operands: Value) -> Value:
        better = self.fold(operation, *operands) or self.tidy(self, operation, operands)
        return better or super().apply(operation, *operands)

    def sweep(self, rule: Rule) -> None:
        for op in [op for op in self.module.walk() if isinstance(op, nn.ComputeOp)]:
            self.current, self.layer = op, op.layer
            operands = [Value(self, ssa, nn.spec_of(ssa)) for ssa in op.operands]
            better = self.fold(op.record, *operands) or rule(self, op.record, operands)
            if better:
                op.result.replace_all_uses_with(better.ssa)
            # Rules count a value's users, so dead ones must go at once.
            erase_unused([op, *self._built])
            self._built = []


def erase_unused(candidates: Sequence[Operation]) -> None:
    """Erases those that nothing reads, and then whatever only they read."""
    pending: list[object] = list(candidates)
    while pending:
        op = pending.pop()
        if not isinstance(op, nn.ComputeOp | nn.ConstantOp) or op.parent is None:
            continue
        if op.result.first_use is None:
            pending.extend(operand.owner for operand in op.operands)
            op.parent.erase_op(op)


def has_one_user(value: Value) -> bool:
    first = value.ssa.first_use
    return first is None or all(use.operation is first.operation for use in value.ssa.uses)


def layer_of(value: Value) -> str:
    owner = value.ssa.owner
    return owner.layer if isinstance(owner, nn.NnOp) else ""
