"""Whether a language model fits and how fast it runs, from a compile of its step."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from wafer_model.errors import Error
from wafer_model.isa import TensorSpec
from wafer_model.runtime.store import STATE_PREFIX
from wafer_model.spelling import chosen_word
from wafer_model.target import resolve_target
from waferc.compiler.driver import TargetLike, compile
from waferc.compiler.job import Job
from waferc.llm.configs import build_module, positions, read_config, require_count
from waferc.program import Program
from waferc.signatures import with_compile_options

_TASKS = {"train": "train", "prefill": "prefill", "decode": "decode"}


@with_compile_options("batch")
def plan(
    model: str | os.PathLike[str],
    target: TargetLike = "wse2",
    *,
    task: str,
    batch: int,
    sequence: int,
    **options: Any,
) -> Program:
    """Compiles one step of a Hugging Face config without weights. See docs/using/planning.md."""
    task = chosen_word(task, _TASKS, "task")
    require_count("batch", batch)
    # A mistake in the options should not wait for the tracing.
    quiet = {name: options[name] for name in options.keys() - {"half"}}
    job = Job(resolve_target(target)).updated(quiet)
    module = _module(model, sequence)
    if task == "decode":
        from waferc.llm.decode_plan import plan_decoding

        return plan_decoding(module, job, batch, sequence, options)
    program = compile(_step(module, task, batch, sequence, job), target, batch=batch, **options)
    report = program.report
    facts = {
        "task": task,
        "architecture": type(module).__name__,
        "parameters": sum(x.numel() for x in module.parameters()),
        "sequence": sequence,
        "tokens_per_second": report["samples_per_second"] * sequence,
    }
    if program.streams:
        facts["stored_bytes"] = _stored_bytes(program)
    if task == "prefill":
        facts["seconds_to_first_token"] = report["first_step_cycles"] / program.target.clock_hz
    program._set_report(report | facts)
    return program


def _stored_bytes(program: Program) -> dict[str, int]:
    """By role. A tensor that is no state is a parameter that the step leaves as it is."""
    roles, found = program.report["state_roles"], Counter[str]()
    for port in program._artifact.interface.absent:
        role = roles.get(port.name.removeprefix(STATE_PREFIX), "parameter")
        found[role] += TensorSpec(port.shape, port.dtype).nbytes
    return dict(found)


def steps_by_batch(
    model: Any, task: Any, sequence: Any, job: Job
) -> Callable[[int | None], ModuleOp]:
    """For a sweep. Without a batch, a step has one sequence."""
    if task is None or sequence is None:
        raise Error("a sweep of a language model needs both task and sequence. Give the two.")
    task = chosen_word(task, {name: name for name in ("train", "prefill")}, "task")
    module = _module(model, sequence)
    return lambda batch: _step(module, task, batch or 1, sequence, job)


def _module(model: str | os.PathLike[str], sequence: int) -> Any:
    require_count("sequence", sequence)
    config = read_config(model)
    if sequence > (most := positions(config) or sequence):
        raise Error(
            f"sequence {sequence:,}: {model} has positions for {most:,} tokens. Shorten the "
            "sequence, or raise that limit in the config."
        )
    return build_module(config, model)


def _step(module: Any, task: str, batch: int, sequence: int, job: Job) -> ModuleOp:
    from waferc.llm import steps

    step = steps.training_step if task == "train" else steps.prefill_step
    return step(module, batch, sequence, as_loops=job.roll != "off")
