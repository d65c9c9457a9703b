"""Splits a module into what the wafer computes and what the host's store does around it."""

from collections.abc import Iterable, Mapping
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.nn.loops import Nest
from passes.partition.streaming.turns import TurnByTurn, serve_loops
from passes.simplify.cleanup import RemoveDeadCode
from wafer_model.program.instructions import Compute
from wafer_model.runtime.store import STATE_PREFIX, StorePlan, StoreProgram


def _is_from_input(value: SSAValue) -> bool:
    """Whether the store makes this from the model's inputs, and so it is no weight."""
    waiting, seen = [value], {value}
    while waiting:
        if isinstance(op := waiting.pop().owner, nn.InputOp):
            return True
        if isinstance(op, nn.ComputeOp):
            waiting += [x for x in op.operands if x not in seen]
            seen.update(op.operands)
    return False


class StoreSplit:
    """`wafer` has the rest of the ops, with an input or output wherever a tensor changes sides."""

    def __init__(self, module: ModuleOp, hosted: set[Operation], streaming: bool) -> None:
        self._module, self._hosted = module, hosted
        self._turns = serve_loops(module, hosted) if streaming else TurnByTurn({}, {})
        self._numbers: dict[Operation, int] = {op: n for n, op in enumerate(module.ops)}
        self._copies: dict[SSAValue, SSAValue] = {}
        self._ops: list[Operation] = []
        self._fed: list[SSAValue] = []
        self._returned: list[SSAValue] = []
        for op in module.ops:
            if op not in hosted and not isinstance(op, nn.OutputOp):
                self._keep(op)
            if isinstance(op, nn.OutputOp) and not self._in_host_memory(op.operands[0]):
                self._give_back(op.operands[0], op.record.name)
        self.wafer = ModuleOp(self._ops)
        if any(self._turns):
            RemoveDeadCode().apply(Context(), self.wafer)

    def _name(self, value: SSAValue) -> str:
        op = value.owner
        if isinstance(op, nn.InputOp | nn.StateOp):
            return (STATE_PREFIX if isinstance(op, nn.StateOp) else "") + op.record.name
        assert isinstance(op, Operation)
        return f"store:{self._numbers[op]}"

    def _in_host_memory(self, value: SSAValue) -> bool:
        return value.owner in self._hosted or isinstance(value.owner, nn.InputOp)

    def _feed(self, value: SSAValue, stored: SSAValue, scans: Nest = ()) -> None:
        turns = [self._copies[scan.result] for scan in scans]
        self._ops.append(nn.InputOp(nn.Boundary(self._name(stored)), turns, [nn.spec_of(value)]))
        self._copies[value] = self._ops[-1].results[0]
        self._fed.append(stored)

    def _keep(self, op: Operation) -> None:
        if op in self._turns.fed:
            self._feed(op.results[0], *self._turns.fed[op])
            return
        for operand in op.operands:
            if operand not in self._copies:
                self._feed(operand, operand)
        self._ops.append(
            copy := op.clone_without_regions({x: self._copies[x] for x in op.operands})
        )
        self._copies |= dict(zip(op.results, copy.results))
        for stack, value in self._turns.returned.items():
            if value.owner is op:
                self._copies[stack] = self._copies[value]
                self._give_back(stack, self._name(stack))
        for result in () if isinstance(op, nn.ConstantOp | nn.InputOp) else op.results:
            # A gradient leaves at once, to free its memory.
            if any(use.operation in self._hosted for use in result.uses):
                self._give_back(result, self._name(result))

    def _give_back(self, value: SSAValue, name: str) -> None:
        if value not in self._returned:
            self._returned.append(value)
            self._ops.append(nn.OutputOp(nn.Boundary(name), [self._copies[value]]))

    @property
    def streamed(self) -> tuple[str, ...]:
        """The inputs that are weights."""
        return tuple(self._name(x) for x in self._fed if not _is_from_input(x))

    def store(
        self, returned: Iterable[str]
    ) -> tuple[StorePlan, dict[str, nn.Weight], tuple[str, ...]]:
        """The store's plan and tensors, and the names of the model's results in the host's memory.

        `returned` names each output of `wafer` there.
        """
        names = dict(zip(self._returned, returned))
        ops = list(self._module.ops)
        updates = [op.operands for op in ops if isinstance(op, nn.UpdateOp) and op in self._hosted]
        outputs = [op.operands[0] for op in ops if isinstance(op, nn.OutputOp)]
        stored = {op.result for op in ops if isinstance(op, nn.StateOp) and op in self._hosted}
        before = self._program(self._fed, names, stored)
        after = self._program([*(value for _, value in updates), *outputs], names, stored)

        def name(value: SSAValue) -> str:
            return names.get(value) or self._name(value)

        data = (op for op in ops if isinstance(op, nn.DataOp) and op.result in stored)
        tensors = {name(op.result): op.weight for op in data}
        plan = StorePlan(before, after, tuple((name(old), name(new)) for old, new in updates))
        return plan, tensors, tuple(map(name, outputs))

    def _program(
        self, wanted: list[SSAValue], names: Mapping[SSAValue, str], stored: set[Any]
    ) -> StoreProgram:
        """The hosted ops that lead to these values. The weights that they read join `stored`."""
        needed, steps = set(wanted) - set(names), []
        for op in reversed(self._module.ops):
            if isinstance(op, nn.DataOp) and op.result in needed:
                stored.add(op.result)
            elif isinstance(op, nn.ComputeOp) and op.result in needed:
                needed |= set(op.operands) - set(names)
                inputs = tuple(names.get(x) or self._name(x) for x in op.operands)
                steps.append(Compute(op.record, inputs, self._name(op.result), op.layer))
        made = {step.output for step in steps}
        results = dict.fromkeys(name for x in wanted if (name := self._name(x)) in made)
        return StoreProgram(tuple(reversed(steps)), tuple(results))
