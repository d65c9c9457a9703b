"""Edits a module that has loops: adds ops anywhere, and then puts them in an order that can run."""

from collections.abc import Mapping
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.nn import Value
from dialects.nn.loops import Loops, flattened
from passes.simplify.cleanup import RemoveDeadCode
from wafer_model import isa


class Inserter(nn.Builder):
    """Adds its ops before `place`."""

    def __init__(self, place: Operation) -> None:
        super().__init__()
        self.place = place

    def _add(self, op: nn.NnOp[Any]) -> list[Value]:
        assert self.place.parent is not None
        self.place.parent.insert_op_before(op, self.place)
        return list(map(self.of, op.results))

    def filled(self, number: float, spec: nn.TensorSpec) -> Value:
        return self.broadcast(self.scalar(number, spec.dtype), spec.shape)

    def apply(self, operation: isa.Operation, *operands: Value) -> Value:
        if isinstance(operation, isa.Reshape):
            inner, sources = operands[0].producer
            operands = tuple(sources) if isinstance(inner, isa.Reshape) else operands
        return super().apply(operation, *operands)


def operation_of(op: object) -> isa.Operation | None:
    return op.record if isinstance(op, nn.ComputeOp) else None


def is_item(op: Operation) -> bool:
    return operation_of(op) == isa.Gather(0) and not nn.spec_of(op.operands[1]).rank


def last_of(carry: nn.CarryOp) -> nn.LastOp:
    users = (use.operation for use in carry.result.uses if use.index == 0)
    return next(op for op in users if isinstance(op, nn.LastOp))


def stacked_by(op: object) -> nn.ComputeOp | None:
    """If this is the `last` of a stack that its loop only writes, the scatter that does."""
    if isinstance(op, nn.LastOp) and operation_of(write := op.value.owner) == isa.Scatter(0, "set"):
        assert isinstance(write, nn.ComputeOp)
        alone = {use.operation for use in op.carry.uses} == {op, write}
        return write if alone and write.result.has_one_use() else None
    return None


def fed_values(module: ModuleOp) -> set[SSAValue]:
    """What depends on an input."""
    waiting: list[SSAValue] = [op.result for op in module.ops if isinstance(op, nn.InputOp)]
    found: set[SSAValue] = set()
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            for op in (use.operation for use in value.uses):
                waiting += [*op.results, *([op.carry] if isinstance(op, nn.LastOp) else [])]
    return found


def is_zeros(value: SSAValue) -> bool:
    """Whether this is a literal 0 that was stretched, with which a sum or a stack begins."""
    while isinstance(op := value.owner, nn.ComputeOp):
        if not isinstance(op.record, isa.Broadcast | isa.Reshape):
            return False
        value = op.operands[0]
    if not isinstance(op, nn.ConstantOp) or op.weight.opaque:
        return False
    literal = all(n == 1 or a in op.weight.repeats for a, n in enumerate(op.weight.spec.shape))
    return literal and not op.weight.values().any()


def replace_values(module: ModuleOp, replacements: Mapping[SSAValue, SSAValue]) -> None:
    """What is left without a use goes. The rest keeps its order as far as its operands allow."""
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    # The order of the scans says which is the outer one.
    placed: dict[Operation, None] = {op: None for op in module.ops if isinstance(op, nn.ScanOp)}
    waiting: list[Any] = list(reversed(module.ops))
    while waiting:
        if needed := [x.owner for x in waiting[-1].operands if x.owner not in placed]:
            waiting += reversed(needed)
        else:
            placed[waiting.pop()] = None
    _reorder(module, list(placed))
    RemoveDeadCode().apply(Context(), module)
    _reorder(module, flattened(Loops(module.ops).tree()))


def _reorder(module: ModuleOp, order: list[Operation]) -> None:
    for op in order:
        op.detach()
    module.body.block.add_ops(order)


def is_product(op: object) -> bool:
    return isinstance(operation_of(op), isa.Product)
