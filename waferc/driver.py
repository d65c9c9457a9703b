"""From a model to a Program: import, validate, simplify, compile each phase, emit."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from codegen.emit import emit_phase, interface_of
from codegen.report import build_report, stalled_report
from codegen.report_text import format_report
from dialects import nn
from dialects.diagnostics import ValidationError
from dialects.pe import ProgramOp
from dialects.text import read_module
from passes.allocate import AllocatePass
from passes.balance import BalancePass
from passes.match import MatchPass
from passes.phases import Phases, split_phases
from passes.pipeline import BACKEND, run_backend, run_passes
from passes.place import PlacePass
from passes.simplify import SIMPLIFY
from passes.sizing.tables import size_groups
from passes.sizing.verdict import Verdict, judge
from passes.validate import model_problems
from wafer_model.artifact import Artifact, HostStep, Interface, Port
from wafer_model.errors import Error, Fault
from wafer_model.phase import LoadedPhase
from wafer_model.target import Target, resolve_target
from waferc import cache
from waferc.models import import_model
from waferc.program import Program
from waferc.progress import Update, progress_bar

TargetLike = str | Path | Target


@dataclass(frozen=True)
class Validation:
    """A model that passed. Unless `certain`, memory is too close to call without placing it."""

    target: Target
    certain: bool
    weight_bytes: int
    host_ops: tuple[str, ...]

    def __str__(self) -> str:
        target = self.target
        memory = target.width * target.height * target.sram_bytes
        verdict = (
            "It fits." if self.certain else "Memory is too close to call: only a compile can tell."
        )
        hosted = f" {len(self.host_ops)} op(s) will run on the host." if self.host_ops else ""
        return (
            f"The model is valid for {target.name}: {self.weight_bytes:,} bytes of weights and "
            f"state, on a fabric of {memory:,} bytes. {verdict}{hosted}"
        )


def _check_settings(mode: str, precision: str) -> None:
    for what, value, built, planned in (
        ("mode", mode, ("auto", "pipelined"), "streaming"),
        ("precision", precision, ("fp32",), "mixed"),
    ):
        if value.lower() not in built:
            cause = "is not implemented" if value.lower() == planned else "is unknown"
            raise Error(f"{what} {value!r} {cause}. Use {' or '.join(built)}.")


def _verdicts(phases: Phases) -> list[Verdict]:
    modules = [module.clone() for module in phases.modules]
    for module in modules:
        run_passes([MatchPass()], module)
    return [judge(size_groups(module)) for module in modules]


def _prepare(module: ModuleOp, target: Target, allow_host: bool, show: Update) -> Phases:
    """The simplified phases. A model with other problems is still judged for memory."""
    problems = model_problems(module, allow_host)
    run_passes(SIMPLIFY, module, lambda step: show(step.name, 0))
    phases = split_phases(module, target)
    if problems:
        raise ValidationError(problems + [p for found in _verdicts(phases) for p in found.problems])
    return phases


def _interface(module: ModuleOp, phases: Phases) -> Interface:
    def port(name: str, value: Any, declared: str | None = None) -> Port:
        spec = nn.spec_of(value)
        return Port(name, spec.shape, spec.dtype, declared)

    def ports(kind: type[nn.InputOp | nn.OutputOp]) -> tuple[Port, ...]:
        ops = (op for op in module.ops if isinstance(op, kind))
        return tuple(
            port(op.record.name, (*op.results, *op.operands)[0], op.record.declared) for op in ops
        )

    steps = tuple(
        HostStep(
            before,
            op.layer,
            op.record.op_type,
            op.record.reason,
            op.record.model,
            inputs,
            tuple(map(port, outputs, op.results)),
        )
        for op, before, inputs, outputs in phases.host_work
    )
    return Interface(ports(nn.InputOp), ports(nn.OutputOp), phases.results, steps)


def _program(
    loaded: list[LoadedPhase], interface: Interface, target: Target, report: dict[str, Any]
) -> Program:
    phases = tuple(found.phase for found in loaded)
    return Program(Artifact(target, interface, phases, report, format_report(report)), loaded)


def validate(
    model: Any,
    target: TargetLike = "wse2",
    *,
    example_inputs: Sequence[Any] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    mode: str = "auto",
    precision: str = "fp32",
    allow_host: bool = False,
) -> Validation:
    """Checks a model without placing it. A ValidationError lists every problem found."""
    _check_settings(mode, precision)
    target = resolve_target(target)
    with progress_bar(None) as show:
        show("import", 0)
        phases = _prepare(
            import_model(model, example_inputs, dims, shapes), target, allow_host, show
        )
        show("size", 0)
        verdicts = _verdicts(phases)
    if problems := [problem for verdict in verdicts for problem in verdict.problems]:
        raise ValidationError(problems)
    certain = all(verdict.certain for verdict in verdicts)
    hosted = tuple(work.op.layer for work in phases.host_work)
    return Validation(target, certain, sum(verdict.weight_bytes for verdict in verdicts), hosted)


def compile(
    model: Any,
    target: TargetLike = "wse2",
    *,
    example_inputs: Sequence[Any] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    mode: str = "auto",
    precision: str = "fp32",
    allow_host: bool = False,
    batch: int | None = None,
    effort: int = PlacePass.effort,
    seed: int = 0,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Program:
    """Compiles an ONNX model or file, a JAX or TensorFlow function, or a Keras or torch model.

    `batch` is the number of samples in a step, by default the first input's first dimension.
    With `cache_dir`, a model of the same structure is placed only once, whatever its floats.
    """
    _check_settings(mode, precision)
    target = resolve_target(target)
    place = PlacePass(effort=effort, seed=seed)
    with progress_bar(len(BACKEND) + 2) as show:
        show("import", 0)
        module = import_model(model, example_inputs, dims, shapes)
        phases = _prepare(module, target, allow_host, show)
        interface = _interface(module, phases)
        # Steps of a model with several phases never overlap, so there is nothing to balance.
        passes = [place if isinstance(step, PlacePass) else step for step in BACKEND]
        passes = [p for p in passes if len(phases.modules) == 1 or not isinstance(p, BalancePass)]
        names = [step.name for step in BACKEND]

        def build() -> Program:
            loaded = []
            for phase in phases.modules:
                placed = run_backend(passes, phase, lambda p: show(p.name, 1 + names.index(p.name)))
                show("emit", len(BACKEND) + 1)
                loaded.append(emit_phase(placed))
            return _program(
                loaded, interface, target, build_report(loaded, interface, target, batch)
            )

        if cache_dir is None:
            return build()
        return cache.fetch(Path(cache_dir), phases.modules, (interface, place, batch), build)


def assemble(ir: str | os.PathLike[str] | ModuleOp) -> Program:
    """A Program from hand-written fabric and pe IR. Addresses and index maps are filled in."""
    module = ir.clone() if isinstance(ir, ModuleOp) else read_module(Path(ir))
    if not any(isinstance(op, ProgramOp) for op in module.ops):
        raise Error(
            "the IR has no pe.program. Write one for each kernel, or compile a model instead."
        )
    run_passes([AllocatePass()], module)
    loaded = emit_phase(module)
    interface = interface_of(loaded.phase)
    try:
        report = build_report([loaded], interface, loaded.target, batch=1)
    except Fault as deadlock:
        # The author may still want to watch it happen on the cycle engine.
        report = stalled_report(loaded.target, str(deadlock))
    return _program([loaded], interface, loaded.target, report)
