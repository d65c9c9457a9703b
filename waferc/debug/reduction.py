"""Shrinks a failing model by delta debugging.

An op that is cut out becomes an input that is fed the op's own value, so those that remain see
the very numbers on which they failed. In a loop, that is its value in the last turn.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.diagnostics import ValidationError
from dialects.nn.interpreter import apply_numpy, run_ops
from dialects.nn.loops import Loops
from passes.analysis.validate import model_problems
from passes.partition.replicas import batch_of
from wafer_model.errors import Error
from waferc.compiler.job import Job
from waferc.compiler.reproducer import leaving_reproducer
from waferc.compiler.snapshot import IR, Snapshot, write_snapshot
from waferc.debug.arithmetic import Arrays
from waferc.debug.bisection import Finding, bisect_job
from waferc.debug.subject import subject_of
from waferc.debug.trials import feeds_for

_REMOVABLE = nn.ComputeOp | nn.HostOp | nn.UpdateOp | nn.LastOp
_COPY = nn.isa.Map("copy")


def _removable(module: ModuleOp) -> list[nn.NnOp[Any]]:
    return [op for op in module.ops if isinstance(op, _REMOVABLE)]


@dataclass(frozen=True)
class Reduction:
    """A model and inputs on which it fails. `waferc.compile` takes `module`, or the saved copy."""

    module: ModuleOp
    feeds: Arrays
    job: Job
    finding: Finding | None = None

    @property
    def ops(self) -> int:
        """Inputs, weights and outputs do not count."""
        return len(_removable(self.module))

    def save(self, path: str | os.PathLike[str]) -> None:
        failure = f"{self.finding}\n" if self.finding else ""
        snapshot = Snapshot(self.job, {IR: self.module}, feeds=self.feeds, failure=failure)
        write_snapshot(snapshot, Path(path))


def _values(case: Reduction) -> dict[SSAValue, np.ndarray]:
    found: dict[SSAValue, np.ndarray] = {}

    def kept(op: Operation, arrays: Sequence[Any]) -> list[np.ndarray]:
        found.update(zip(op.results, arrays := [np.asarray(x, order="C") for x in arrays]))
        return arrays

    def on_host(op: nn.HostOp, operands: Sequence[Any]) -> list[np.ndarray]:
        from waferc.compiler.host_ops import run_host_op  # Loads onnx.

        return kept(watched[op], run_host_op(op.record, list(operands)))

    # Carries and lasts are no computations, so they are watched through copies.
    module, watched = case.module.clone(), dict[Operation, Operation]()
    for old, op in zip(case.module.ops, list(module.ops)):
        watched[op] = old
        if isinstance(op, nn.CarryOp | nn.LastOp):
            module.body.block.insert_op_after(copy := nn.compute_op(_COPY, op.results, ""), op)
            watched[copy] = old
    run_ops(
        module,
        case.feeds,
        {},
        lambda op, operands: kept(watched.get(op, op), [apply_numpy(op, operands)])[0],
        on_host=on_host,
    )
    return found


def _fresh(stem: str, taken: set[str]) -> str:
    name = next(name for n in range(len(taken) + 1) if (name := f"{stem}{n}") not in taken)
    taken.add(name)
    return name


def _without(
    case: Reduction, values: Mapping[SSAValue, np.ndarray], cut: Collection[Operation], bridge: bool
) -> Reduction:
    """With `bridge`, the users of a cut op take an operand of the same type, if it has one."""
    copies: dict[SSAValue, SSAValue] = {}
    cut = {*cut, *(op.carry.owner for op in cut if isinstance(op, nn.LastOp))}  # pyright: ignore
    ops: list[Operation] = []
    feeds = dict(case.feeds)
    taken = {op.record.name for op in case.module.ops if isinstance(op, nn.InputOp | nn.OutputOp)}

    def stand_in(value: SSAValue) -> SSAValue:
        op = value.owner
        assert isinstance(op, nn.NnOp)
        sources = op.operands[isinstance(op, nn.CarryOp) :]
        alike = [x for x in sources if bridge and x.type == value.type]
        return stand_in(alike[0]) if op in cut and alike else value

    def copy_of(value: SSAValue) -> SSAValue:
        if (value := stand_in(value)) not in copies:
            if value in values:
                feeds[name := _fresh("in", taken)] = values[value]
                ops.append(nn.InputOp(nn.Boundary(name), (), [nn.spec_of(value)]))
            else:
                assert isinstance(value.owner, Operation)
                ops.append(value.owner.clone())
            copies[value] = ops[-1].results[0]
        return copies[value]

    for op in case.module.ops:
        if isinstance(op, _REMOVABLE | nn.OutputOp | nn.ScanOp | nn.CarryOp) and op not in cut:
            if isinstance(op, nn.OutputOp) and stand_in(op.operands[0]).owner in cut:
                continue
            ops.append(op.clone_without_regions({x: copy_of(x) for x in op.operands}))
            copies |= zip(op.results, ops[-1].results)
    loops, lost = Loops(ops), []
    for op in reversed(ops):
        # Only a last takes a value out of a loop.
        stranded = loops.changes_with(op) and not isinstance(op, nn.LastOp)
        if stranded and not any(x.first_use for x in op.results):
            op.drop_all_references()
            lost.append(op)
    ops = [op for op in ops if op not in lost]
    unread = [x for op in ops if isinstance(op, _REMOVABLE) for x in op.results if not x.first_use]
    unread = [x for x in unread if not loops.changes_with(x.owner)]
    ops += [nn.OutputOp(nn.Boundary(_fresh("out", taken)), [x]) for x in unread]
    used = {op.record.name: feeds[op.record.name] for op in ops if isinstance(op, nn.InputOp)}
    return Reduction(ModuleOp(ops), used, case.job)


# Gives the case, with its finding if it has one, if it still fails.
_Test = Callable[[Reduction], Reduction | None]


class _Shrinker:
    def __init__(self, case: Reduction, test: _Test, show: Callable[[Reduction], None]) -> None:
        self.case, self._test, self._show = case, test, show
        self._values = _values(case)

    def cut(self, ops: Collection[Operation], bridge: bool = False) -> bool:
        candidate = _without(self.case, self._values, set(ops), bridge)
        if not ops or not candidate.ops or not (smaller := self._test(candidate)):
            return False
        self.case, self._values = smaller, _values(smaller)
        self._show(smaller)
        return True

    def _sweep(self, size: int) -> bool:
        """Tries each run of ops, from the last, for those after a fault are the least needed."""
        stop, before = self.case.ops, self.case.ops
        while stop > 0:
            ops = _removable(self.case.module)[max(stop - size, 0) : stop]
            _ = self.cut(ops) or self.cut(ops, bridge=True)
            stop -= size
        return self.case.ops < before

    def shrink(self) -> None:
        if layer := self.case.finding and self.case.finding.layer:
            self.cut([op for op in _removable(self.case.module) if op.layer != layer])
        size = self.case.ops
        while size > 1:
            self._sweep(size := (min(size, self.case.ops) + 1) // 2)
        while self._sweep(1):
            pass
        for position in reversed(range(len(self._outputs()))):
            if (
                len(outputs := self._outputs()) > 1
                and outputs[position].operands[0].has_more_than_one_use()
            ):
                self.cut([outputs[position]])

    def _outputs(self) -> list[nn.OutputOp]:
        return [op for op in self.case.module.ops if isinstance(op, nn.OutputOp)]


def _symptom(finding: Finding) -> tuple[str, str, str]:
    """Two crashes are alike if the same line raises the same exception."""
    crash = re.sub(r":.* \(", " (", finding.detail) if finding.kind == "crashes" else ""
    return finding.stage, finding.kind, crash


def _fails_like(first: Finding, engines: Sequence[str]) -> _Test:
    def test(case: Reduction) -> Reduction | None:
        last = first.where.partition(" ")[0]
        try:
            found = bisect_job(case.job, case.module.clone, case.feeds, engines=engines, last=last)
        except Error:
            return None
        alike = found.finding and _symptom(found.finding) == _symptom(first)
        return dataclasses.replace(case, finding=found.finding) if alike else None

    return test


def reduce(
    model: Any,
    feeds: Mapping[str, Any] | None = None,
    *,
    fails: Callable[[Reduction], object] | None = None,
    engines: Sequence[str] | None = None,
    show: Callable[[Reduction], None] | None = None,
    **options: Any,
) -> Reduction:
    """A part of the model in which `bisect` finds the same stage at fault in the same way.

    With `fails`, it is a part for which that is true. `show` is given the model and then each
    smaller one. `options` are the keywords of `waferc.compile`.
    """
    job, source, saved = subject_of(model, options, feeds)
    with leaving_reproducer(job, source):
        module = source()
    if problems := model_problems(module, job.allow_host):
        raise ValidationError(problems)
    if job.replicas != 1:
        # The first input, which gives the batch, may be cut away.
        job = dataclasses.replace(job, batch=job.batch or batch_of(module))
    feeds = feeds_for(module, (saved or None) if feeds is None else feeds, job.seed)
    case = Reduction(module, feeds, job)
    if fails:
        if not fails(case):
            raise Error("the test says that the whole model does not fail. Check the test.")
        test: _Test = lambda case: case if fails(case) else None  # noqa: E731
    elif finding := bisect_job(job, module.clone, feeds, engines=engines).finding:
        case = dataclasses.replace(case, finding=finding)
        engine, _, is_engine = finding.stage.partition(" ")
        test = _fails_like(finding, [engine] if is_engine else [])
    else:
        raise Error(
            "bisect finds no fault in this model, so there is nothing to keep. Give the inputs "
            "and flags on which it fails, or a test of your own."
        )
    show = show or (lambda case: None)
    show(case)
    shrinker = _Shrinker(case, test, show)
    shrinker.shrink()
    return shrinker.case
