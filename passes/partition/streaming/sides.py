"""Which ops belong to the host's store rather than to the wafer."""

import math
from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue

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


def _gradient_like(module: ModuleOp) -> set[SSAValue]:
    """What has a state's size, a loop's stack of such, and what light ops make of those alone."""
    found: set[SSAValue] = set()
    sizes = state_sizes(module)
    for op in module.ops:
        for result in op.results:
            spec = nn.spec_of(result)
            stacks = isinstance(op, nn.LastOp) and math.prod(spec.shape[1:]) in sizes
            light = isinstance(op, nn.ComputeOp) and not is_layer_work(op)
            alone = all(x in found or isinstance(x.owner, nn.ConstantOp) for x in op.operands)
            small = spec.size <= sum(_sizes(op.operands))
            if spec.size in sizes or stacks or (light and alone and small):
                found.add(result)
    return found


def _gradient_norms(module: ModuleOp, optimizer: set[Operation]) -> set[Operation]:
    """The ops that end in one number made of the gradients alone, as for a log."""
    gradients = {
        x
        for op in optimizer
        for x in op.operands
        if isinstance(x.owner, nn.LastOp) and nn.spec_of(x).size > MOST_RESIDENT_ELEMENTS
    }
    for op in module.ops:
        operands = {x for x in op.operands if not isinstance(x.owner, nn.DataOp)}
        if operation_of(op) and not is_layer_work(op) and operands and operands <= gradients:
            gradients.update(op.results)
    ends = (op.operands[0] for op in module.ops if isinstance(op, nn.OutputOp))
    return {x.op for x in ends if isinstance(x, OpResult) and x in gradients and _sizes([x]) == [1]}


def optimizer_ops(module: ModuleOp) -> set[Operation]:
    """The light ops from the gradients to the updates, which nothing on the wafer waits for."""
    found: set[Operation] = {op for op in module.ops if isinstance(op, nn.UpdateOp)}
    gradients = _gradient_like(module)

    def extend(ends: set[Operation]) -> None:
        for op in reversed(module.ops):
            if isinstance(op, nn.ComputeOp) and not is_layer_work(op):
                users = [x.operation for x in op.result.uses]
                users = [x for x in users if not isinstance(x, nn.OutputOp)]
                size = nn.spec_of(op.result).size
                # A sum over the batch is the wafer's work, and one over a gradient is not.
                light = all(x in gradients or nn.spec_of(x).size <= size for x in op.operands)
                if (users or op in ends) and found.issuperset(users) and light:
                    found.add(op)

    extend(set())
    if norms := _gradient_norms(module, found):
        extend(norms)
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
