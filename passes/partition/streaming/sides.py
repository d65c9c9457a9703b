"""Which ops belong to the host's store rather than to the wafer."""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from passes.partition.editing import is_item, operation_of
from wafer_model import isa

# A constant this small stays on the wafer.
MOST_RESIDENT_ELEMENTS = 64


def is_layer_work(op: Operation) -> bool:
    return isinstance(op, nn.ComputeOp) and isinstance(
        op.record, isa.Product | isa.Gather | isa.Scatter
    )


def _sizes(values: Iterable[SSAValue]) -> list[int]:
    return [nn.spec_of(value).size for value in values]


def state_sizes(module: ModuleOp) -> set[int]:
    return {op.weight.spec.size for op in module.ops if isinstance(op, nn.StateOp)}


def weight_ops(module: ModuleOp) -> set[Operation]:
    """States, large constants, and what light ops make of those alone without growing."""
    found: set[Operation] = set()
    for op in module.ops:
        if isinstance(op, nn.DataOp):
            if isinstance(op, nn.StateOp) or op.weight.spec.size > MOST_RESIDENT_ELEMENTS:
                found.add(op)
        elif isinstance(op, nn.ComputeOp) and not is_layer_work(op):
            owners = [operand.owner for operand in op.operands]
            alone = all(owner in found or isinstance(owner, nn.ConstantOp) for owner in owners)
            small = nn.spec_of(op.result).size <= max(
                sum(_sizes(op.operands)), MOST_RESIDENT_ELEMENTS
            )
            if alone and small and not found.isdisjoint(owners):
                found.add(op)
    return found


def optimizer_ops(module: ModuleOp) -> set[Operation]:
    """The light ops from the gradients to the updates, which nothing on the wafer waits for."""
    found: set[Operation] = set()
    sizes = state_sizes(module)
    for op in reversed(module.ops):
        if isinstance(op, nn.UpdateOp):
            found.add(op)
        elif isinstance(op, nn.ComputeOp) and not is_layer_work(op):
            users = [
                use.operation
                for use in op.result.uses
                if not isinstance(use.operation, nn.OutputOp)
            ]
            largest = max(_sizes(op.operands), default=0)
            # A sum over the batch is the wafer's work; a sum over a gradient is the optimizer's.
            if (
                users
                and found.issuperset(users)
                and (largest <= nn.spec_of(op.result).size or largest in sizes)
            ):
                found.add(op)
    return found


def input_stack_ops(module: ModuleOp) -> set[Operation]:
    """The views that deal an input out among a loop's turns, so that each is sent its own part."""
    views: list[Operation] = []
    for op in module.ops:
        if isinstance(operation_of(op), isa.View):
            source = op.operands[0].owner
            views += [op] * (isinstance(source, nn.InputOp) or source in views)
    found: set[Operation] = set()
    for op in reversed(views):
        uses = op.results[0].uses
        if all(x.operation in found or (is_item(x.operation) and not x.index) for x in uses):
            found.add(op)
    for op in views:
        if not isinstance(source := op.operands[0].owner, nn.InputOp) and source not in found:
            found.discard(op)
    return found


def batch_split_ops(module: ModuleOp) -> set[Operation]:
    """With replicas: the slices that deal out an input, and the joins that make an output."""
    found: set[Operation] = set()
    for op in module.ops:
        if isinstance(op, nn.ComputeOp):
            deals = isinstance(op.record, isa.Slice) and isinstance(
                op.operands[0].owner, nn.InputOp
            )
            last = all(isinstance(use.operation, nn.OutputOp) for use in op.result.uses)
            if deals or (isinstance(op.record, isa.Concat) and last):
                found.add(op)
    return found
