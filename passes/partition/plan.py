"""From a simplified model to the phases that the backend compiles, for one way of running it."""

from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.kernel import CODE, Execution, ExecutionOp
from passes.manager.stages import PLAN, Runner
from passes.partition.phases import HostWork, split_phases
from passes.partition.precision import MixedPrecisionPass
from passes.partition.replicas import ReplicatePass
from passes.partition.streaming.chunks import ChunkPass, most_elements
from passes.partition.streaming.sides import dealing_ops, optimizer_ops, weight_ops
from passes.partition.streaming.store import Parting
from passes.pipeline import run_passes, with_plugins
from wafer_model import isa
from wafer_model.runtime.store import StorePlan
from wafer_model.target import Target

_MOST_OVERLAY, _OVERLAY_SHARE = 128, 12


class Way(NamedTuple):
    streaming: bool = False
    half: isa.Half | None = None
    replicas: int = 1

    def __str__(self) -> str:
        return "streaming" if self.streaming else f"{self.replicas} replicas" * (self.replicas > 1)


class Plan(NamedTuple):
    """`modules` are the phases. The rest is what the host does before, between and after them."""

    way: Way
    modules: list[ModuleOp]
    host_work: list[HostWork]
    store: StorePlan
    stored: dict[str, np.ndarray]
    results: tuple[str, ...]


def make_plan(
    simplified: ModuleOp, target: Target, way: Way, batch: int = 0, runner: Runner | None = None
) -> Plan:
    """`simplified` is left as it is."""
    runner = runner or Runner()
    runner.way, runner.phase, runner.attempt = str(way), 0, 0
    passes: list[Any] = [MixedPrecisionPass(way.half)] if way.half else []
    passes += [ReplicatePass(way.replicas, batch)] * (way.replicas > 1)
    passes += [ChunkPass(most_elements(target))] * way.streaming
    module = simplified.clone() if passes else simplified
    run_passes(with_plugins(passes), module, runner)
    return runner.stage(PLAN, module, lambda: _parted(module, target, way))


def _parted(module: ModuleOp, target: Target, way: Way) -> Plan:
    hosted = dealing_ops(module) if way.replicas > 1 else set()
    if way.streaming:
        hosted = weight_ops(module) | optimizer_ops(module)
    parting = Parting(module, hosted)
    phases = split_phases(parting.wafer, target)
    store, stored, results = parting.store(phases.results)
    execution = Execution(way.half)
    if way.streaming:
        overlay = target.sram_bytes // _OVERLAY_SHARE // max(target.instruction_bytes, 1)
        overlay = min(max(overlay, 2), _MOST_OVERLAY)
        execution = Execution(way.half, overlay, parting.streamed)
        # No engine reads these words; they stand for the code's time and memory.
        stored[CODE] = np.zeros(execution.code_words(target), np.uint32)
    for phase in phases.modules:
        phase.body.block.add_op(ExecutionOp(execution))
    return Plan(way, phases.modules, phases.host_work, store, stored, results)


def has_weights(module: ModuleOp) -> bool:
    return any(isinstance(op, nn.DataOp) for op in weight_ops(module))
