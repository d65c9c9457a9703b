"""The entry points: validate a model, compile it, or assemble hand-written kernels."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from codegen.emit import emit_phase, fill_in_tables, interface_of
from codegen.report.data import Configuration
from dialects.diagnostics import ValidationError
from dialects.pe import ProgramOp
from dialects.text import read_module, verify
from passes.lowering.allocate import AllocatePass
from passes.manager.stages import Instrument
from passes.pipeline import run_passes
from wafer_model.errors import Error
from wafer_model.target import Target, resolve_target
from waferc.compiler.advice import Wanted, add_advice, parse_advice
from waferc.compiler.job import Job, Source
from waferc.compiler.models import import_model
from waferc.compiler.reproducer import leaving_reproducer
from waferc.program import Program, reported
from waferc.signatures import with_compile_options

TargetLike = str | Path | Target


@dataclass(frozen=True)
class Validation:
    """A model that passed. Unless `certain`, memory or colors are too close to call."""

    target: Target
    certain: bool
    weight_bytes: int
    host_ops: tuple[str, ...]
    streams: bool
    wafers: int = 1

    def __str__(self) -> str:
        target = self.target
        memory = target.usable_pes * target.sram_bytes * self.wafers
        verdict = (
            "It fits." if self.certain else "It is too close to call: only a compile can tell."
        )
        streamed = " Its weights will stream from the host." if self.streams else ""
        hosted = f" {len(self.host_ops)} op(s) will run on the host." if self.host_ops else ""
        fabric = f"{self.wafers} fabrics of together" if self.wafers > 1 else "a fabric of"
        return (
            f"The model is valid for {target.name}: {self.weight_bytes:,} bytes of weights and "
            f"state, on {fabric} {memory:,} bytes.{streamed} {verdict}{hosted}"
        )


@with_compile_options()
def validate(
    model: Any,
    target: TargetLike = "wse2",
    *,
    example_inputs: Sequence[Any] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    bind: Mapping[str, Any] | None = None,
    weights: Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    no_weights: bool = False,
    instruments: Sequence[Instrument] = (),
    **options: Any,
) -> Validation:
    """Checks a model without placing it. A ValidationError lists every problem found."""
    job = Job(resolve_target(target)).updated(options)
    source = functools.partial(
        import_model, model, example_inputs, dims, shapes, bind, weights, state, no_weights
    )
    with leaving_reproducer(job, source):
        parts, verdicts = job.verdicts(source, instruments)
    if problems := [problem for verdict in verdicts for problem in verdict.problems]:
        raise ValidationError(problems)
    stored = sum(weight.spec.nbytes for weight in parts.weights.values())
    size = stored + sum(verdict.weight_bytes for verdict in verdicts)
    hosted = tuple(work.op.layer for work in parts.host_work)
    certain = all(verdict.certain for verdict in verdicts)
    streams = parts.options.mode == "streaming"
    return Validation(job.target, certain, size, hosted, streams, job.wafers)


def _imported_once(source: Source) -> Source:
    imported = functools.cache(source)
    return lambda: imported().clone()


@with_compile_options()
def compile(
    model: Any,
    target: TargetLike = "wse2",
    *,
    example_inputs: Sequence[Any] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    bind: Mapping[str, Any] | None = None,
    weights: Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    no_weights: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    advice: Wanted = False,
    instruments: Sequence[Instrument] = (),
    **options: Any,
) -> Program:
    """Compiles an ONNX model or file, a JAX or TensorFlow function, or a Keras or torch model.

    docs/using/usage.md has the options. With `cache_dir`, a model of the same structure is placed
    only once, whatever its floats. `instruments`, such as those of `waferc.debug`, watch every
    stage, so with them the cache is not used. With `advice`, further compiles try other options,
    and the report states what each gains; "auto" tries the likeliest, and only on a small model.
    """
    job, advice = Job(resolve_target(target)).updated(options), parse_advice(advice)
    source = functools.partial(
        import_model, model, example_inputs, dims, shapes, bind, weights, state, no_weights
    )
    folder = None if cache_dir is None or instruments else Path(cache_dir)
    if advice:
        source = _imported_once(source)
    with leaving_reproducer(job, source):
        program = job.program(source, instruments, folder)
    add_advice(program, job, source, advice, folder)
    return program


def assemble(ir: str | os.PathLike[str] | ModuleOp) -> Program:
    """A Program from hand-written fabric and pe IR. Addresses and index maps are filled in."""
    module = ir.clone() if isinstance(ir, ModuleOp) else read_module(Path(ir))
    if not any(isinstance(op, ProgramOp) for op in module.ops):
        raise Error(
            "the IR has no pe.program. Write one for each kernel, or compile a model instead."
        )
    verify(module)
    fill_in_tables(module)
    run_passes([AllocatePass()], module)
    loaded = emit_phase(module)
    return reported(
        loaded.target, interface_of(loaded.phase), [loaded], {}, Configuration(), may_stall=True
    )
