"""What each state of a model is for, and whether a step has to wait for the one before."""

from collections.abc import Iterable
from typing import Literal

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from dialects import nn
from dialects.nn import isa

Role = Literal["parameter", "optimizer_slot", "cache", "other"]


def _ancestors(module: ModuleOp, ops: Iterable[Operation]) -> set[Operation]:
    lasts = {op.carry.owner: op for op in module.ops if isinstance(op, nn.LastOp)}
    found: set[Operation] = set()
    waiting: list[object] = list(ops)
    while waiting:
        if isinstance(op := waiting.pop(), Operation) and op not in found:
            found.add(op)
            waiting += [*(x.owner for x in op.operands), lasts.get(op)]
    return found


def _descendants(ops: Iterable[Operation]) -> set[Operation]:
    found, waiting = set[Operation](), list(ops)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [use.operation for result in op.results for use in result.uses]
            if isinstance(op, nn.LastOp) and isinstance(carry := op.carry.owner, Operation):
                waiting.append(carry)
    return found


def _sums(op: Operation) -> bool:
    record = op.record if isinstance(op, nn.ComputeOp) else None
    return isinstance(record, isa.Product) or getattr(record, "combine", None) == "add"


def _is_loss(output: nn.OutputOp) -> bool:
    spec = nn.spec_of(output.operands[0])
    return spec.size == 1 and spec.dtype in isa.FLOATS


def state_roles(module: ModuleOp) -> dict[str, Role]:
    """The outputs read parameters and caches. Only a parameter's update needs a gradient: a sum
    that some output which reads a state, such as the loss, does not use. A slot serves only such
    updates. Counters are "other"."""
    states = [op for op in module.ops if isinstance(op, nn.StateOp)]
    if not states:
        return {}
    updates = {op.state.owner: op for op in module.ops if isinstance(op, nn.UpdateOp)}
    outputs = [op for op in module.ops if isinstance(op, nn.OutputOp)]
    forward = _ancestors(module, outputs)
    fed = _descendants(op for op in module.ops if isinstance(op, nn.InputOp))
    parameters: set[nn.StateOp] = set()
    # Other outputs may tell of the gradients, as their norm does.
    for used in (forward, *(_ancestors(module, [op]) for op in outputs if _is_loss(op))):
        backward = _descendants(op for op in fed - used if _sums(op))
        parameters |= {op for op in states if op in used and updates.get(op) in backward}
    optimizer = _ancestors(module, (updates[op] for op in parameters))

    def role(op: nn.StateOp) -> Role:
        if op in parameters:
            return "parameter"
        if op in forward:
            return "cache" if updates.get(op) in fed else "other"
        return "optimizer_slot" if op in optimizer else "other"

    return {op.record.name: role(op) for op in states}


def feeds_on_itself(module: ModuleOp) -> bool:
    """Whether a step reads a cache: as state, or as `past` inputs that were `present` outputs.

    A step with state and no inputs has nothing else to feed on.
    """

    def has(kind: type[nn.InputOp | nn.OutputOp], prefix: str) -> bool:
        return any(isinstance(op, kind) and op.record.name.startswith(prefix) for op in module.ops)

    roles = set(state_roles(module).values())
    handed_back = has(nn.InputOp, "past") and has(nn.OutputOp, "present")
    unfed = bool(roles) and not has(nn.InputOp, "")
    return handed_back or unfed or ("cache" in roles and "parameter" not in roles)
