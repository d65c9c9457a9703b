"""`waferc plan --task decode`: tokens a second, the longest context and the fewest wafers."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.diagnostics import ValidationError
from passes.analysis.state import state_roles
from passes.lowering.allocate import OutOfMemory
from wafer_model import isa
from wafer_model.limits import MOST_WAFERS
from waferc.compiler.job import Job
from waferc.llm.configs import positions
from waferc.llm.decoding import compile_decoder, decoding_step
from waferc.program import Program

# Rectangles leave gaps between them, and tiles of unequal size leave memory unused.
_PACKING = 0.8
# A PE's share of code and activations, and what attention's scores add to a cache's bytes.
_BUFFER_BYTES, _SCORES = 6144, 1.5
_MOST_TRIES = 4


def _held_bytes(step: ModuleOp, mixed: bool) -> tuple[int, int]:
    """Those of the weights, and of the cache. A tied table is held by each op that uses it."""
    roles, weights, cache = state_roles(step), 0, 0
    for op in step.ops:
        if isinstance(op, nn.StateOp) and roles[op.record.name] == "cache":
            cache += op.weight.spec.nbytes
        elif isinstance(op, nn.ConstantOp):
            for user in (use.operation for use in op.result.uses):
                halved = mixed and isinstance(getattr(user, "record", None), isa.Product)
                weights += op.weight.spec.nbytes // (1 + halved)
    return weights, cache


def _on_fewest_wafers(
    module: Any, step: ModuleOp, job: Job, batch: int, options: Mapping[str, Any]
) -> Program:
    """Counts up from the number of wafers whose memory could just hold the weights and cache."""
    target = job.target
    memory = max(target.free_bytes, 1)
    least = max(math.ceil(sum(_held_bytes(step, bool(job.mixed_format))) / memory), 1)
    counts = range(min(least, MOST_WAFERS), min(least + _MOST_TRIES, MOST_WAFERS + 1))
    failures: list[Exception] = []
    for wafers in counts:
        try:
            return compile_decoder(module, step, target, batch, {**options, "wafers": wafers})
        except (ValidationError, OutOfMemory) as error:
            failures.append(error)
    raise failures[0]


def _longest_context(step: ModuleOp, job: Job, wafers: int, length: int) -> int:
    """From the memory that the weights leave. docs/using/generating.md says how it was checked."""
    target, (weights, cache) = job.target, _held_bytes(step, bool(job.mixed_format))
    free = target.sram_bytes - target.runtime_bytes - _BUFFER_BYTES
    room = _PACKING * wafers * target.usable_pes * free - weights
    return int(room / (_SCORES * cache / length))


def plan_decoding(
    module: Any, job: Job, batch: int, sequence: int, options: Mapping[str, Any]
) -> Program:
    """The cache holds `sequence` tokens, and has room for the one that the step adds."""
    half = dataclasses.replace(job, half=options.get("half", job.half)).mixed_format
    step = decoding_step(module, batch, sequence + 1, half=half)
    facts: dict[str, Any] = {"sequence": sequence, "fewest_wafers": None, "longest_context": None}
    if "wafers" in options or job.mode == "streaming" or job.least_replicas > 1 or job.allow_host:
        program = compile_decoder(module, step, job.target, batch, options)
    else:
        program = _on_fewest_wafers(module, step, job, batch, options)
        facts["fewest_wafers"] = program.report["wafers"]
    if not program.streams and program.report["replicas"] == 1:
        fitting = max(_longest_context(step, job, program.report["wafers"], sequence + 1), sequence)
        most = positions(module.config)
        facts["longest_context"] = min(fitting, most or fitting)
        facts["context_limit"] = "positions" if most and most <= fitting else "memory"
    program._set_report(program.report | facts)
    return program
