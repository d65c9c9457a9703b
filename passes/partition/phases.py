"""Cuts a model into phases: between wafers, or at the ops that the host runs."""

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.fabric import TargetOp
from dialects.nn.loops import Loops, flattened
from wafer_model.target import Target


class HostWork(NamedTuple):
    """A host op, the phase that it precedes, and the names of its tensors in the host's memory."""

    op: nn.HostOp
    before: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Phases(NamedTuple):
    """`results` names the tensor in the host's memory that is each output of the model."""

    modules: list[ModuleOp]
    host_work: list[HostWork]
    results: tuple[str, ...]


class _Cutter:
    def __init__(self, module: ModuleOp, least: Mapping[Operation, int]) -> None:
        self.least = least
        self.taken = {op.record.name for op in module.ops if isinstance(op, nn.InputOp)}
        self.names: dict[SSAValue, str] = {}
        self.stage: dict[SSAValue, int] = {}
        self.blocks: dict[int, list[Operation]] = {}
        self.copies: dict[tuple[int, SSAValue], SSAValue] = {}
        self.constants = 0
        self.host_work: list[HostWork] = []
        self.results: list[str] = []
        for op in module.ops:
            if isinstance(op, nn.NnOp):
                self._visit(op)

    def _fresh(self, wish: str) -> str:
        while wish in self.taken:
            wish += "'"
        self.taken.add(wish)
        return wish

    def _visit(self, op: nn.NnOp) -> None:
        stage = max([self.least.get(op, 0), *(self.stage[operand] for operand in op.operands)])
        if isinstance(op, nn.InputOp):
            self.names[op.result] = op.record.name
            if op.operands:
                self._emit(op, stage)
        elif isinstance(op, nn.OutputOp):
            self.results.append(self._export(op.operands[0], op.record.name))
        elif isinstance(op, nn.HostOp):
            inputs = tuple(self._export(x, f"{op.layer}:in{i}") for i, x in enumerate(op.operands))
            stage += 1
            self.names |= {x: self._fresh(f"{op.layer}:out{i}") for i, x in enumerate(op.results)}
            self.host_work.append(
                HostWork(op, stage, inputs, tuple(self.names[x] for x in op.results))
            )
        elif not isinstance(op, nn.ConstantOp):
            self._emit(op, stage)
        self.stage |= dict.fromkeys(op.results, stage)

    def _emit(self, op: nn.NnOp, stage: int) -> None:
        copy = op.clone_without_regions({x: self._local(x, stage) for x in op.operands})
        self.blocks.setdefault(stage, []).append(copy)
        self.copies |= {(stage, old): new for old, new in zip(op.results, copy.results)}

    def _local(self, value: SSAValue, stage: int) -> SSAValue:
        if (stage, value) not in self.copies:
            if isinstance(owner := value.owner, nn.ConstantOp):
                # The number is how a cached artifact finds this constant's new values.
                named = nn.Named(str(self.constants))
                self.constants += 1
                op = nn.ConstantOp(named, (), [owner.weight.spec], owner.layer, owner.weight)
            else:
                name = self.names.get(value) or self._export(value, "carried")
                op = nn.InputOp(nn.Boundary(name), (), [nn.spec_of(value)])
            self.blocks.setdefault(stage, []).append(op)
            self.copies[stage, value] = op.result
        return self.copies[stage, value]

    def _export(self, value: SSAValue, wish: str) -> str:
        """Brings a value to the host's memory, unless it is there."""
        if value not in self.names:
            stage = self.stage[value]
            local = self._local(value, stage)
            self.names[value] = self._fresh(wish)
            self.blocks[stage].append(nn.OutputOp(nn.Boundary(self.names[value]), [local]))
        return self.names[value]


def _host_ops_before(module: ModuleOp) -> dict[Operation, int]:
    """How many host ops must run one after another before each op. A loop's ops wait together."""
    found: dict[object, int] = {}
    for member in Loops(module.ops).tree():
        ops = flattened([member])
        owners = [x.owner for op in ops for x in op.operands]
        waits = (found.get(x, 0) + isinstance(x, nn.HostOp) for x in owners)
        found |= dict.fromkeys(ops, max(waits, default=0))
    return {op: found[op] for op in module.ops}


def split_phases(
    module: ModuleOp, target: Target, wafer_of: Mapping[Operation, int] | None = None
) -> Phases:
    """New modules, each with the target; `module` is left as it is."""
    hosted = any(isinstance(op, nn.HostOp) for op in module.ops)
    cutter = _Cutter(module, _host_ops_before(module) if hosted else wafer_of or {})
    stages = sorted(cutter.blocks)
    modules = [ModuleOp([TargetOp(target), *cutter.blocks[stage]]) for stage in stages]
    host_work = [
        work._replace(before=sum(stage < work.before for stage in stages))
        for work in sorted(cutter.host_work, key=lambda work: work.before)
    ]
    return Phases(modules, host_work, tuple(cutter.results))
