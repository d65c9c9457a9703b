"""Finds every reason that a model cannot be compiled, before anything is placed."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects import nn
from dialects.diagnostics import Problem, ValidationError


def model_problems(module: ModuleOp, allow_host: bool) -> list[Problem]:
    """What the frontend could not import, and what only the host could run."""
    problems = [op.record for op in module.ops if isinstance(op, nn.ProblemOp)]
    stateful = any(isinstance(op, nn.StateOp) for op in module.ops)
    for op in module.ops:
        if isinstance(op, nn.HostOp) and (stateful or not allow_host):
            remedy = "Replace it" + (
                "" if stateful else ", or pass --allow-host to run it on the host"
            )
            problems.append(
                Problem(f"node {op.layer!r} ({op.record.op_type})", op.record.reason, remedy)
            )
    return problems


@dataclass(frozen=True)
class ValidatePass(ModulePass):
    """Memory is judged once the ops are matched: see `passes.sizing.verdict`."""

    name = "validate"
    allow_host: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if problems := model_problems(op, self.allow_host):
            raise ValidationError(problems)
