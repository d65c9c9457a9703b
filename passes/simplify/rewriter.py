"""What a simplification's rule is written with. `Rewriter.sweep` runs it as an xDSL pattern."""

from dialects import nn
from dialects.nn import Value
from dialects.nn.rewriter import Rewriter, Rule, RulePattern, no_rule

__all__ = ["Rewriter", "Rule", "RulePattern", "has_one_user", "layer_of", "no_rule"]


def has_one_user(value: Value) -> bool:
    first = value.ssa.first_use
    return first is None or all(use.operation is first.operation for use in value.ssa.uses)


def layer_of(value: Value) -> str:
    owner = value.ssa.owner
    return owner.layer if isinstance(owner, nn.NnOp) else ""
