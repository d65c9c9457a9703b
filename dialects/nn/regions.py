"""Reads a step as one list of ops, whether or not regions have been drawn around them."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.traits import OpTrait


class Inline(OpTrait):
    """The op's one block runs once, where it stands. Its terminator gives the op's results."""


def _is_inline(op: Operation) -> bool:
    return bool(op.regions) and op.has_trait(Inline)


def flat_ops(module: ModuleOp) -> Iterator[Operation]:
    """The ops in the order of the step, with each inline region's in place of their holder."""
    for op in module.ops:
        if _is_inline(op):
            yield from list(op.regions[0].ops)[:-1]
        else:
            yield op


def origin(value: SSAValue) -> SSAValue:
    """The value as one of `flat_ops` defines it."""
    while isinstance(value, OpResult) and _is_inline(value.op):
        terminator = value.op.regions[0].block.last_op
        assert terminator is not None
        value = terminator.operands[value.index]
    return value
