"""Rewrite patterns that are written with a Builder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from dialects.nn import ops
from dialects.nn.builder import Builder, Value
from wafer_model import isa

Rule = Callable[["Rewriter", isa.Operation, Sequence[Value]], Value | None]


def no_rule(*_: object) -> None:
    return None


class Rewriter(Builder):
    """A builder that inserts before the op being rewritten, and runs `tidy` on what it builds."""

    def __init__(self, module: ModuleOp, tidy: Rule = no_rule) -> None:
        super().__init__(module)
        self.tidy = tidy
        self.current: Operation = module
        self._built: list[Operation] = []
        self._rewriter: PatternRewriter

    def _add(self, op: ops.NnOp[Any]) -> list[Value]:
        self._built.append(self._rewriter.insert(op))
        return list(map(self.of, op.results))

    def apply(self, operation: isa.Operation, *operands: Value) -> Value:
        better = self.fold(operation, *operands) or self.tidy(self, operation, operands)
        return better or super().apply(operation, *operands)

    def sweep(self, rule: Rule) -> None:
        """Offers each op to the rule once, in order. What the rule builds is not offered."""
        walker = PatternRewriteWalker(RulePattern(self, rule), apply_recursively=False)
        try:
            walker.rewrite_module(self.module)
        except Exception as error:
            # xDSL's note is the text of the whole module.
            getattr(error, "__notes__", [""]).pop()
            raise

    def rewrite(self, op: ops.ComputeOp, rule: Rule, rewriter: PatternRewriter) -> None:
        self._rewriter, self._built = rewriter, []
        self.current, self.layer = op, op.layer
        operands = list(map(self.of, op.operands))
        if better := self.fold(op.record, *operands) or rule(self, op.record, operands):
            rewriter.replace_all_uses_with(op.result, better.ssa)
        # Rules count a value's users, so dead ones must go at once.
        pending: list[object] = [op, *self._built]
        while pending:
            dead = pending.pop()
            pure = isinstance(dead, ops.ComputeOp | ops.ConstantOp)
            if pure and dead.parent is not None and dead.result.first_use is None:
                pending.extend(operand.owner for operand in dead.operands)
                rewriter.erase(dead)


@dataclass
class RulePattern(RewritePattern):
    """Replaces an op with its folded value, or else with the value that a rule gives."""

    builder: Rewriter
    rule: Rule = no_rule

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, ops.ComputeOp):
            self.builder.rewrite(op, self.rule, rewriter)
