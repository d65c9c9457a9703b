"""What the store does for a loop: it sends each turn its weights, and collects its gradients."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.nn.loops import Loops, Nest, scan_of
from passes.partition.editing import Inserter
from wafer_model import isa


class TurnByTurn(NamedTuple):
    """Each op in `fed` stands for a turn's item of a tensor that the store has made. Each value in
    `returned` is a stack of what the wafer gives back of another in each turn."""

    fed: dict[Operation, tuple[SSAValue, Nest]]
    returned: dict[SSAValue, SSAValue]


def _counted(value: SSAValue, scans: Nest) -> np.ndarray | None:
    """A scalar in every turn of these loops, if it follows from them and from constants alone."""
    op, shape = value.owner, tuple(scan.record.count for scan in scans)
    if nn.spec_of(value).shape or nn.spec_of(value).dtype in isa.FLOATS:
        return None
    if isinstance(op, nn.ScanOp):
        return np.indices(shape, np.int32)[scans.index(op)] if op in scans else None
    if isinstance(op, nn.ConstantOp) and not op.weight.opaque:
        return np.broadcast_to(op.weight.values(), shape)
    if not (isinstance(op, nn.ComputeOp) and isinstance(op.record, isa.Elementwise)):
        return None
    operands = [found for x in op.operands if (found := _counted(x, scans)) is not None]
    spec = isa.TensorSpec(shape, nn.spec_of(value).dtype)
    return isa.evaluate(op.record, operands, spec) if len(operands) == len(op.operands) else None


def _only_user(value: SSAValue) -> Operation | None:
    return value.first_use.operation if value.first_use and value.has_one_use() else None


def _filling(value: SSAValue) -> SSAValue | None:
    """The constant that a carry begins as."""
    if isinstance(op := value.owner, nn.ComputeOp) and isinstance(op.record, isa.Broadcast):
        return _filling(op.operands[0])
    return value if isinstance(op, nn.ConstantOp) else None


class _StoreInserter(Inserter):
    """Marks its ops as the store's."""

    def __init__(self, before: nn.NnOp, hosted: set[Operation]) -> None:
        super().__init__(before)
        self._hosted, self.layer = hosted, before.layer

    def _add(self, op: nn.NnOp) -> list[nn.Value]:
        self._hosted.add(op)
        return super()._add(op)


class _Collector(NamedTuple):
    """A carry that adds up `value`, or with an `order` stacks it, and does nothing else."""

    update: nn.ComputeOp
    value: SSAValue
    first: SSAValue
    order: int | None


def _collector(last: nn.LastOp, loops: Loops) -> _Collector | None:
    carry, update = last.carry.owner, last.value.owner
    assert isinstance(carry, nn.CarryOp)
    alone = _only_user(last.value) is last and {x.operation for x in carry.result.uses} == {
        update,
        last,
    }
    if not (alone and isinstance(update, nn.ComputeOp) and (first := _filling(carry.first))):
        return None
    others, scan = [x for x in update.operands if x is not carry.result], scan_of(last)
    if not others or loops.changes_with(others[-1].owner).isdisjoint([scan]):
        return None
    if update.record == isa.Map("add") and nn.spec_of(others[0]) == nn.spec_of(last.result):
        # The store would be sent a whole gradient for each small chunk.
        return None if scan.record.over == "chunks" else _Collector(update, others[0], first, None)
    if update.record == isa.Scatter(0, "set") and update.operands[0] is carry.result:
        index, turns = _counted(others[0], (scan,)), np.arange(nn.spec_of(last.result).shape[0])
        for order in (1, -1):
            if index is not None and np.array_equal(index, turns[::order]):
                return _Collector(update, others[1], first, order)
    return None


def _collected(b: _StoreInserter, stack: nn.Value, collectors: Sequence[_Collector]) -> nn.Value:
    """`stack` has an axis for each of the `collectors`, of which the innermost comes first."""
    for axis, found in zip(reversed(range(len(collectors))), collectors):
        if found.order is None:
            stack = b.reduce("add", stack, [axis]) + b.of(found.first)
        elif found.order < 0:
            stack = b.apply(isa.Reverse((axis,)), stack)
    return stack


def serve_loops(module: ModuleOp, hosted: set[Operation]) -> TurnByTurn:
    """Rewrites the module, and adds the store's new ops to `hosted`."""
    loops, found = Loops(module.ops), TurnByTurn({}, {})
    known: dict[Hashable, nn.ComputeOp] = {}
    for op in loops.ops if loops.scans else ():
        if isinstance(op, nn.ComputeOp) and op.record == isa.Gather(0) and loops.varies[op]:
            table, scans = op.operands[0], tuple(x for x in loops.nest(op) if x in loops.varies[op])
            in_store = table.owner in hosted or isinstance(table.owner, nn.InputOp)
            if in_store and (index := _counted(op.operands[1], scans)) is not None:
                # A recomputed layer asks for its weights once more.
                first = known.setdefault((table, loops.nest(op), scans, index.tobytes()), op)
                if first is not op:
                    op.result.replace_all_uses_with(first.result)
                    continue
                b = _StoreInserter(op, hosted)
                items = b.of(table)
                if index.ndim > 1 or not np.array_equal(index, np.arange(items.shape[0])):
                    items = b.item(items, b.constant(np.ascontiguousarray(index)))
                found.fed[op] = items.ssa, scans
    collectors = {x: _collector(x, loops) for x in loops.ops if isinstance(x, nn.LastOp)}
    for last, outermost in collectors.items():
        users = (use.operation for use in last.result.uses)
        leaves = all(x in hosted or isinstance(x, nn.OutputOp) for x in users)
        if not (outermost and leaves and len(loops.nest(last)) == 1):
            continue
        chain, inner = [outermost], last
        while (deeper := collectors.get(op := chain[0].value.owner)) and _only_user(chain[0].value):  # pyright: ignore
            assert isinstance(op, nn.LastOp)
            if loops.nest(op)[:-1] != loops.nest(inner):
                break
            chain, inner = [deeper, *chain], op
        value = chain[0].value
        if value.owner in found.fed:
            continue
        b, counts = _StoreInserter(last, hosted), [scan.record.count for scan in loops.nest(inner)]
        spec = nn.spec_of(value)
        stack = b.input(
            f"turns:{len(found.returned)}", isa.TensorSpec((*counts, *spec.shape), spec.dtype)
        )
        found.returned[stack.ssa] = value
        last.result.replace_all_uses_with(_collected(b, stack, chain).ssa)
    return found
