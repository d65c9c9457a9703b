"""Deals the turns of a streamed step's loop over micro-batches to several wafers.

Each wafer runs the same phase on its own run of turns. The store hands it its share of the inputs,
joins what the wafers give, and does all that follows from that, such as the optimizer.
"""

from dataclasses import replace
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.diagnostics import Problem, ValidationError
from dialects.nn import Value
from passes.partition.cutting import divisors
from passes.partition.editing import Inserter, last_of, operation_of
from passes.partition.streaming.sides import is_layer_work
from passes.simplify.cleanup import RemoveDeadCode
from wafer_model import isa
from wafer_model.runtime.store import WAFER, StorePlan

_PARTS = "store:parts:"


def cannot_share(wafers: int, cause: str, remedy: str = "Use one wafer") -> ValidationError:
    return ValidationError([Problem(f"{wafers} wafers", cause, remedy)])


def size_on_each(batch: int, wafers: int, most: int) -> int:
    """The largest micro-batch up to `most` of which each wafer gets a whole number."""
    if batch % wafers:
        cause = f"they cannot share a batch of {batch} evenly"
        raise cannot_share(wafers, cause, "Make the batch a multiple of --wafers")
    return max(size for size in divisors(batch // wafers) if size <= most)


def _sources(value: SSAValue) -> list[Operation] | None:
    """The ops that make a value from the inputs, if that is light work that the store may do."""
    found: dict[Operation, None] = {}
    waiting: list[object] = [value.owner]
    while waiting:
        op = waiting.pop()
        light = isinstance(op, nn.ComputeOp) and not is_layer_work(op)
        if not (light or isinstance(op, nn.InputOp | nn.ConstantOp)):
            return None
        if isinstance(op, Operation) and op not in found:
            found[op] = None
            waiting += [x.owner for x in op.operands]
    return list(found) if any(isinstance(op, nn.InputOp) for op in found) else None


class Shares:
    """Rewrites the module into one wafer's step. `hosted` are the ops that the store must run.

    Each wafer's parts are extra outputs, and the stacks of all wafers' parts are extra inputs.
    """

    def __init__(self, module: ModuleOp, wafers: int) -> None:
        self._module, self._wafers = module, wafers
        self.hosted: set[Operation] = set()
        self._joins: list[str] = []
        scans = [
            x for x in module.ops if isinstance(x, nn.ScanOp) and x.record.over == "micro_batches"
        ]
        if len(scans) != 1:
            cause = "the step needs a sum over the whole batch before it can go on"
            raise cannot_share(wafers, cause if scans else "the step has no batch to share")
        (scan,) = scans
        self._turns = scan.record.count // wafers
        scan.record = nn.Scan(self._turns, scan.record.over)
        users = list(dict.fromkeys(use.operation for use in scan.result.uses))
        b = self._after(scan)
        self._turn, self._wafer = b.of(scan.result), b.input(WAFER, isa.TensorSpec((), "int32"))
        overall = self._wafer * self._turns + self._turn
        carries = [op for op in users if isinstance(op, nn.CarryOp)]
        updates = {last_of(op).value.owner for op in carries}
        for op in users:
            if not (op in carries or op in updates or self._deal(op)):
                op.operands = [overall.ssa if x is scan.result else x for x in op.operands]
        for carry in carries:
            self._join(carry)
        RemoveDeadCode().apply(Context(), module)

    def _after(self, op: nn.NnOp) -> Inserter:
        assert op.next_op is not None
        b = Inserter(op.next_op)
        b.layer = op.layer
        return b

    def _deal(self, item: Operation) -> bool:
        """Whether this takes a turn's part of an input, which the store now cuts out for it."""
        sources = _sources(item.operands[0]) if operation_of(item) == isa.Gather(0) else None
        b, copies = Inserter(item), dict[SSAValue, SSAValue]()
        if not sources or nn.spec_of(item.operands[0]).shape[0] != self._wafers * self._turns:
            return False
        before, block = item.prev_op, self._module.body.block
        for op in [op for op in self._module.ops if op in sources]:
            if not isinstance(op, nn.InputOp):
                block.insert_op_before(op.clone(copies), item)
        whole = b.of(copies.get(item.operands[0], item.operands[0]))
        shares = b.reshape(whole, (self._wafers, self._turns, *whole.shape[1:]))
        item.operands[0] = b.item(shares, self._wafer).ssa
        while before and (before := before.next_op) and before is not item:
            self.hosted.add(before)
        return True

    def _join(self, carry: nn.CarryOp) -> None:
        last, name = last_of(carry), f"{_PARTS}{len(self._joins)}"
        b, update, spec = self._after(last), last.value.owner, nn.spec_of(last.result)
        assert isinstance(update, nn.ComputeOp)
        users, part = [use.operation for use in last.result.uses], b.of(last.result)
        if stacks := isinstance(update.record, isa.Scatter):
            part = b.stack(self._turn, b.of(update.operands[2]))
        b.output(name, part)
        parts = b.input(name, isa.TensorSpec((self._wafers, *part.shape), part.dtype))
        combine: Any = getattr(update.record, "function", "add")
        whole = b.reshape(parts, spec.shape) if stacks else b.reduce(combine, parts, [0])
        for op in users:
            op.operands = [whole.ssa if x is last.result else x for x in op.operands]
        self._joins.append(name)
        self._host_all_after(parts)

    def _host_all_after(self, parts: Value) -> None:
        waiting: list[object] = [parts.ssa.owner]
        while waiting:
            op = waiting.pop()
            if op in self.hosted or not isinstance(op, nn.NnOp) or isinstance(op, nn.OutputOp):
                continue
            if isinstance(op, nn.CarryOp | nn.LastOp) or isinstance(operation_of(op), isa.Product):
                cause = (
                    f"{op.name} in {op.layer!r} follows from the whole batch, and the store runs "
                    "neither products nor loops"
                )
                raise cannot_share(self._wafers, cause)
            self.hosted.add(op)
            waiting += [use.operation for x in op.results for use in x.uses]

    def joined(
        self, plan: StorePlan, results: tuple[str, ...]
    ) -> tuple[StorePlan, tuple[str, ...]]:
        """The store's plan and the model's results, from those that have the parts as outputs."""
        outputs = (op.record.name for op in self._module.ops if isinstance(op, nn.OutputOp))
        named = dict(zip(outputs, results))
        joins = tuple((named.pop(name), name) for name in self._joins)
        collect = plan.after.only(part for part, _ in joins)
        after = plan.after.only(dict.fromkeys([*named.values(), *(x for _, x in plan.updates)]))
        return replace(plan, collect=collect, joins=joins, after=after), tuple(named.values())
