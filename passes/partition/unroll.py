"""Writes out every turn of every loop, for what cannot take one, and as a check on what can."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.diagnostics import Error, limits
from dialects.nn import Builder, Value, isa
from dialects.nn.loops import Body, Loops, flattened
from passes.options import CompileOptions
from passes.partition.cutting import sliced


@dataclass(eq=False)
class _Rows:
    """A stack with some rows replaced. It is joined only when something needs all of it."""

    base: Value
    written: dict[int, Value] = field(default_factory=dict)
    joined: Value | None = None

    def row(self, at: int) -> Value:
        b, base = self.base.builder, self.base
        return self.written.get(at) or b.reshape(
            sliced(b, base, 0, range(at, at + 1)), base.shape[1:]
        )

    def whole(self) -> Value:
        if not self.joined:
            b, parts, done = self.base.builder, [], 0
            for at, row in [*sorted(self.written.items()), (self.base.shape[0], None)]:
                parts += [sliced(b, self.base, 0, range(done, at))] if done < at else []
                parts += [b.reshape(row, (1, *row.shape))] if row else []
                done = at + 1
            self.joined = b.concat(parts, 0)
        return self.joined


class _Unroller:
    def __init__(self, module: ModuleOp) -> None:
        self.b = Builder()
        self.b.module = module
        self.values: dict[SSAValue, Value | _Rows] = {}

    def _held(self, ssa: SSAValue) -> Value | _Rows:
        return self.values.get(ssa) or Value(self.b, ssa, nn.spec_of(ssa))

    def whole(self, ssa: SSAValue) -> Value:
        held = self._held(ssa)
        return held.whole() if isinstance(held, _Rows) else held

    def loop(self, body: Body) -> None:
        lasts = [op for op in body.members if isinstance(op, nn.LastOp)]
        carries = [op for op in body.members if isinstance(op, nn.CarryOp)]
        self.values |= {op.result: self._held(op.first) for op in carries}
        for turn in range(body.scan.record.count):
            self.values[body.scan.result] = self.b.scalar(turn, "int32")
            for member in body.members:
                self._member(member)
            self.values |= {op.carry: self._held(op.value) for op in lasts}
        self.values |= {op.result: self.values[op.carry] for op in lasts}

    def _member(self, op: Operation | Body) -> None:
        if isinstance(op, Body):
            self.loop(op)
        elif isinstance(op, nn.ComputeOp):
            self.b.layer = op.layer
            self.values[op.result] = self._on_row(op.record, op.operands) or self.b.apply(
                op.record, *map(self.whole, op.operands)
            )
        elif isinstance(op, nn.HostOp):
            self.b.layer = op.layer
            operands, specs = list(map(self.whole, op.operands)), list(map(nn.spec_of, op.results))
            self.values.update(zip(op.results, self.b.host(op.record, operands, specs)))
        elif not isinstance(op, nn.CarryOp | nn.LastOp):
            raise Error(f"{op.name} uses a value of a loop's turn. Take it from an nn.last.")

    def _on_row(
        self, operation: isa.Operation, operands: Sequence[SSAValue]
    ) -> Value | _Rows | None:
        """A known row is read by a slice and written by a concatenation, which cost no lookup."""
        if operation not in (isa.Gather(0), isa.Scatter(0, "set")):
            return None
        index, stack = self.whole(operands[1]), self._held(operands[0])
        if index.rank or not index.weight or index.weight.opaque:
            return None
        rows = stack if isinstance(stack, _Rows) else _Rows(stack)
        if not 0 <= (at := int(index.weight.values())) < rows.base.shape[0]:
            return None
        if isinstance(operation, isa.Gather):
            return rows.row(at)
        return _Rows(rows.base, rows.written | {at: self.whole(operands[2])})


@dataclass(frozen=True)
class UnrollPass(ModulePass):
    name = "unroll"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        loops = Loops(op.ops)
        if sum(map(loops.times, loops.ops)) > limits.MOST_STABLEHLO_OPS:
            raise Error(
                "the model, with its loops unrolled, is past the limit of "
                f"{limits.MOST_STABLEHLO_OPS:,} ops. Shorten its loops, or do without replicas, "
                "a chain of wafers and host ops."
            )
        tree, unroller = loops.tree(), _Unroller(op)
        for member in loops.ops:
            member.detach()
        for member in tree:
            if not isinstance(member, Body):
                op.body.block.add_op(member)
                continue
            unroller.loop(member)
            for last in member.members:
                if isinstance(last, nn.LastOp):
                    unroller.b.layer = last.layer
                    last.result.replace_all_uses_with(unroller.whole(last.result).ssa)
            for old in flattened([member]):
                old.drop_all_references()


def must_unroll(module: ModuleOp, options: CompileOptions) -> bool:
    """A loop lies in one kernel. So it holds no host op, replicas cannot share it, and a chain of
    wafers cannot share the layers that it runs in turn."""
    loops = Loops(module.ops)
    inside = [op for op in loops.ops if loops.varies[op]]
    if options.wafers > 1 and options.mode != "streaming":
        lookups = (op for op in inside if isinstance(op, nn.ComputeOp) and op.name == "nn.gather")
        return any(
            isinstance(op.operands[0].owner, nn.DataOp)
            and nn.spec_of(op.operands[0]).rank > 2
            and not nn.spec_of(op.operands[1]).shape
            for op in lookups
        )
    return any(options.least_replicas > 1 or isinstance(op, nn.HostOp) for op in inside)
