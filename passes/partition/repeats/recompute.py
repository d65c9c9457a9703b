"""Has a backward loop run each layer's forward ops again, from the layer's input alone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Value, isa
from dialects.nn.loops import Loops, scan_of
from dialects.nn.recomputed import recomputed
from passes.simplify.cleanup import RemoveDeadCode


class _Read(NamedTuple):
    """`item` takes from a stack the `value` that `scan` computed in the turn `item.operands[1]`."""

    item: nn.ComputeOp
    scan: nn.ScanOp
    value: SSAValue


def _record(value: SSAValue) -> Any:
    return getattr(value.owner, "record", None)


def _operands(value: SSAValue) -> list[SSAValue]:
    return list(value.owner.operands) if isinstance(value.owner, Operation) else []


def _turns(index: SSAValue) -> tuple[int, int] | None:
    """The least and the greatest value of an index that follows from turns by sums."""
    owner, record = index.owner, _record(index)
    if isinstance(owner, nn.ScanOp):
        return 0, owner.record.count - 1
    if isinstance(owner, nn.ConstantOp) and not owner.weight.opaque:
        return int(owner.weight.values()), int(owner.weight.values())
    if record in (isa.Map("add"), isa.Map("sub")):
        one, other = map(_turns, _operands(index))
        if one and other:
            low, high = other if record.name == "add" else (-other[1], -other[0])
            return one[0] + low, one[1] + high
    return None


def _as_read(op: Operation) -> _Read | None:
    if not isinstance(op, nn.ComputeOp) or op.record != isa.Gather(0):
        return None
    last, index = op.operands[0].owner, op.operands[1]
    if not isinstance(last, nn.LastOp) or _record(last.value) != isa.Scatter(0, "set"):
        return None
    scan, (table, row, value) = scan_of(last), _operands(last.value)
    reach = None if nn.spec_of(index).rank else _turns(index)
    within = reach and reach[0] < reach[1] and reach[0] >= 0 and reach[1] < scan.record.count
    return _Read(op, scan, value) if within and table is last.carry and row is scan.result else None


class _Stacks:
    """The stacks that later loops read of one loop, and the carries from which they follow."""

    def __init__(self, loops: Loops, scan: nn.ScanOp, reads: list[_Read]) -> None:
        self._loops, self.scan, self.reads = loops, scan, reads
        self.sources = self._sources()

    def is_inside(self, value: SSAValue) -> bool:
        return self.scan in self._loops.changes_with(value.owner)

    def _sources(self) -> list[SSAValue]:
        """What cannot be worked out again: carries, and the results of inner loops."""
        seen: dict[SSAValue, None] = {}
        pending = [read.value for read in self.reads]
        while pending:
            if (value := pending.pop()) not in seen and self.is_inside(value):
                seen[value] = None
                pending += _operands(value) if isinstance(value.owner, nn.ComputeOp) else []
        return [x for x in seen if not isinstance(x.owner, nn.ComputeOp | nn.ScanOp)]

    def saved_bytes(self) -> int:
        before = sum(nn.spec_of(x).nbytes for x in {read.value for read in self.reads})
        after = sum(nn.spec_of(x).nbytes for x in self.sources)
        return (before - after) * self.scan.record.count


def _worth_recomputing(module: ModuleOp) -> list[_Stacks]:
    loops = Loops(module.ops)
    reads = [read for op in module.ops if (read := _as_read(op))] if loops.scans else []
    found = (
        _Stacks(loops, scan, [read for read in reads if read.scan is scan]) for scan in loops.scans
    )
    return [stacks for stacks in found if stacks.saved_bytes() > 0]


def saved_bytes(module: ModuleOp) -> int:
    """By how much recomputation would shrink a step's stacks."""
    return sum(stacks.saved_bytes() for stacks in _worth_recomputing(module))


@dataclass(frozen=True)
class RecomputePass(ModulePass):
    """With `half`, each layer's input is kept in that format, and both passes use it so rounded."""

    name = "recompute"
    half: isa.Half | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        done: set[nn.ScanOp] = set()
        # The latest loop goes first, for its copies may read an earlier one's stacks.
        while found := [x for x in _worth_recomputing(op) if x.scan not in done]:
            done.add(found[-1].scan)
            _Replay(op, found[-1], self.half).replace_reads()
            RemoveDeadCode().apply(ctx, op)


class _Replay:
    def __init__(self, module: ModuleOp, stacks: _Stacks, half: isa.Half | None) -> None:
        self._b, self._stacks = nn.Builder(module), stacks
        self._half: isa.Half | None = half
        self._order = {op: position for position, op in enumerate(module.ops)}
        self._copies: dict[tuple[SSAValue, SSAValue], Value] = {}
        self._kept: dict[SSAValue, Value] = {}
        # The rounded form of each source, and the source.
        self._rounded: dict[SSAValue, SSAValue] = {}

    def _keep(self, source: SSAValue) -> None:
        b, owner, turn = self._b, source.owner, self._b.of(self._stacks.scan.result)
        assert isinstance(owner, nn.NnOp)
        value, uses = b.of(source), list(source.uses)
        with b.after(owner), b.in_layer(owner.layer):
            if self._half and value.dtype == "float32" and value.rank:
                value = b.apply(isa.Narrow(self._half), value)
                rounded = b.apply(isa.Widen(self._half), value).ssa
                self._rounded[rounded] = source
                for use in uses:
                    if not isinstance(use.operation, nn.LastOp) or use.index:
                        use.operation.operands[use.index] = rounded
            self._kept[source] = b.stack(turn, value)

    def replace_reads(self) -> None:
        """Each value is worked out just before its first use, so that few are live at once."""
        for source in self._stacks.sources:
            self._keep(source)
        reads = {read.item.result: read for read in self._stacks.reads}
        for op in self._order:
            for position, operand in enumerate(op.operands):
                if read := reads.get(operand):
                    with self._b.after(op.prev_op):
                        op.operands[position] = self._again(read.value, read.item.operands[1])

    def _again(self, wanted: SSAValue, index: SSAValue) -> SSAValue:
        b, stacks = self._b, self._stacks
        self._copies[stacks.scan.result, index] = b.of(index)

        def copy_of(value: SSAValue) -> Value | None:
            value = self._rounded.get(value, value)
            return self._copies.get((value, index)) if stacks.is_inside(value) else b.of(value)

        missing: dict[SSAValue, Any] = {}
        pending = [wanted]
        while pending:
            value = self._rounded.get(pending[-1], pending.pop())
            if value not in missing and copy_of(value) is None:
                missing[value] = value.owner
                pending += [] if value in self._kept else _operands(value)
        for value, op in sorted(missing.items(), key=lambda entry: self._order[entry[1]]):
            b.layer = recomputed(op.layer)
            if value in self._kept:
                copy = b.item(self._kept[value], b.of(index))
                if self._half and value in self._rounded.values():
                    copy = b.apply(isa.Widen(self._half), copy)
            else:
                copy = b.apply(op.record, *filter(None, map(copy_of, op.operands)))
            self._copies[value, index] = copy
        found = copy_of(wanted)
        assert found is not None
        return found.ssa
