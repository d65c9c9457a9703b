"""Whether a language model fits and how fast it runs, from a compile of all its layers."""

import os
from typing import Any

from frontends.extras import require
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word
from wafer_model.target import resolve_target
from waferc.compiler.driver import TargetLike, compile
from waferc.compiler.job import Job
from waferc.llm.configs import build_module, read_config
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
    """Compiles one step of a Hugging Face config without weights. docs/planning.md has more."""
    task = chosen_word(task, _TASKS, "task")
    for name, count in (("batch", batch), ("sequence", sequence)):
        if type(count) is not int or count < 1:
            raise Error(f"{name} is {count!r}. Give a whole number of 1 or more.")
    # A mistake in the options should not wait for the tracing.
    Job(resolve_target(target)).updated({name: options[name] for name in options.keys() - {"half"}})
    require("transformers")
    from waferc.llm import steps

    config = read_config(model)
    if sequence > (most := getattr(config, "max_position_embeddings", None) or sequence):
        raise Error(
            f"sequence {sequence:,}: {model} has positions for {most:,} tokens. Shorten the "
            "sequence, or raise that limit in the config."
        )
    module = build_module(config, model)
    if task == "decode":
        from waferc.llm.decode_plan import plan_decoding

        return plan_decoding(module, target, batch, sequence, options)
    step = steps.training_step if task == "train" else steps.prefill_step
    program = compile(step(module, batch, sequence), target, batch=batch, **options)
    facts = {
        "task": task,
        "architecture": type(module).__name__,
        "parameters": sum(x.numel() for x in module.parameters()),
        "sequence": sequence,
        "tokens_per_second": program.report["samples_per_second"] * sequence,
    }
    program._set_report(program.report | facts)
    return program
