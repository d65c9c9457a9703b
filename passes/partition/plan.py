"""From a simplified model to the phases that the backend compiles, in one mode."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects import nn
from dialects.kernel import Execution, ExecutionOp
from dialects.nn.recomputed import is_recomputed
from passes.manager.stages import PLAN, Runner
from passes.options import CompileOptions
from passes.partition.flat_stacks import FlattenStacksPass
from passes.partition.heads import SeparateHeadsPass, has_attention_layers
from passes.partition.large_tensors import ChunkLargePass
from passes.partition.long_axes import BlockAxesPass, has_long_axes, longest_axis
from passes.partition.micro_batches import BatchIsWhole, MicroBatchPass
from passes.partition.phases import HostWork, split_phases
from passes.partition.precision import MixedPrecisionPass
from passes.partition.rematerialize import rematerialize
from passes.partition.repeats.choice import with_loops
from passes.partition.replicas import ReplicatePass, batch_of
from passes.partition.streaming.chunks import ChunkPass, most_elements
from passes.partition.streaming.sides import (
    batch_split_ops,
    input_stack_ops,
    optimizer_ops,
    weight_ops,
)
from passes.partition.streaming.store import StoreSplit
from passes.partition.unroll import UnrollPass, must_unroll
from passes.partition.wafer_chain import cut_across
from passes.partition.wafer_shares import Shares, cannot_share, size_on_each
from passes.pipeline import run_passes, with_plugins
from passes.simplify import SIMPLIFY
from passes.simplify.cache_writes import WriteCachesInPlace, writes_a_view_of_state
from passes.simplify.positions import RecomputePositions, has_cache
from wafer_model.program.kernel import WORD_BYTES
from wafer_model.runtime.store import CODE, OVERLAYS, StorePlan
from wafer_model.target import Target

# An overlay holds at least the longest loop, and the receive that brings it.
_LEAST_OVERLAY, _MOST_OVERLAY, _OVERLAY_SHARE = 12, 128, 12
# Where activations lack room, a step is long enough to bear the wait for more loads.
_TIGHT_OVERLAY = 40
_MOST_INSTRUCTIONS_AN_OP = 3
# A backward pass holds some five large tensors at once. A chunk of each has this part of memory.
_CHUNK_SHARE = 48
# A tensor that could be made again is not kept through a loop if it has this part of memory.
_REMATERIALIZED_SHARE = 500
# With so many of its elements on each PE, a resident layer's weight both matters and pads.
_FLATTENED = 0.25, 32


class Partition(NamedTuple):
    """`modules` are the phases. The rest is what the host does before, between and after them."""

    options: CompileOptions
    modules: list[ModuleOp]
    host_work: list[HostWork]
    store: StorePlan
    weights: dict[str, nn.Weight]
    results: tuple[str, ...]

    @property
    def stored(self) -> dict[str, np.ndarray]:
        """The store's `weights` that have values."""
        return {name: x.values() for name, x in self.weights.items() if x.has_values}


def partition(
    simplified: ModuleOp, target: Target, options: CompileOptions, runner: Runner | None = None
) -> Partition:
    """`simplified` is left as it is. In `options`, auto stands for one pipelined replica, with
    its whole batch."""
    streaming, replicas = options.mode == "streaming", options.least_replicas
    runner = runner or Runner()
    runner.way = "streaming" if streaming else f"{replicas} replicas" * (replicas > 1)
    runner.phase, runner.attempt = 0, 0
    if writes_a_view_of_state(simplified):
        rewrites = with_plugins([WriteCachesInPlace(), *SIMPLIFY])
        run_passes(rewrites, simplified := simplified.clone(), runner)
    simplified = with_loops(simplified, target, options, runner)
    again = any(is_recomputed(op.layer) for op in simplified.ops if isinstance(op, nn.ComputeOp))
    options = replace(options, recompute="on" if again else "off")
    passes: list[Any] = [UnrollPass(), *SIMPLIFY] * must_unroll(simplified, options)
    passes += [RecomputePositions()] * has_cache(simplified)
    batch = options.batch or batch_of(simplified)
    if options.sharers > 1:
        most = options.micro_batch if isinstance(options.micro_batch, int) else batch
        options = replace(options, micro_batch=size_on_each(batch, options.wafers, most))
    chunking = _in_chunks(target, options, batch)
    updates_in_place = not streaming and any(isinstance(op, nn.UpdateOp) for op in simplified.ops)
    # A resident training step that fits whole is short, and a further axis costs it more sums.
    gains = chunking or (has_attention_layers(simplified) and not updates_in_place)
    passes += [SeparateHeadsPass()] * bool(gains and not has_cache(simplified))
    if chunking and updates_in_place:
        passes += [FlattenStacksPass(*(int(n * target.usable_pes) for n in _FLATTENED))]
    passes += chunking
    passes += (
        [MixedPrecisionPass(half, options.short_sums)] if (half := options.mixed_format) else []
    )
    passes += [ReplicatePass(replicas, options.batch or 0)] * (replicas > 1)
    longest = longest_axis(target)
    passes += [BlockAxesPass(longest)] * has_long_axes(simplified, longest)
    passes += [ChunkPass(most_elements(target))] * streaming
    module = simplified.clone() if passes else simplified
    try:
        run_passes(with_plugins(passes), module, runner)
    except BatchIsWhole as whole:
        raise cannot_share(options.wafers, whole.cause) if options.sharers > 1 else whole from None
    return runner.stage(PLAN, module, lambda: _split(module, target, _as_applied(options, module)))


def _in_chunks(target: Target, options: CompileOptions, batch: int) -> list[ModulePass]:
    size = options.micro_batch if isinstance(options.micro_batch, int) else batch
    most = target.free_bytes // _CHUNK_SHARE // WORD_BYTES if options.chunk == "auto" else 1
    passes: list[ModulePass] = [MicroBatchPass(size, batch)] * (size < batch)
    return passes + [ChunkLargePass(most)] * (options.chunk != "off")


def _as_applied(options: CompileOptions, module: ModuleOp) -> CompileOptions:
    """A pass that finds nothing to split leaves its option off."""
    loops = {op.record.over for op in module.ops if isinstance(op, nn.ScanOp)}
    size = options.micro_batch if "micro_batches" in loops else "off"
    return replace(options, micro_batch=size, chunk="on" if "chunks" in loops else "off")


def _split(module: ModuleOp, target: Target, options: CompileOptions) -> Partition:
    streaming, half = options.mode == "streaming", options.mixed_format
    hosted = batch_split_ops(module) if options.least_replicas > 1 else set()
    shares = Shares(module := module.clone(), options.wafers) if options.sharers > 1 else None
    if streaming:
        hosted = weight_ops(module) | optimizer_ops(module) | input_stack_ops(module)
        hosted |= shares.hosted if shares else set()
    split = StoreSplit(module, hosted, streaming)
    on_wafers, wafer_of = split.wafer, None
    if options.micro_batch != "off" or options.chunk == "on":
        rematerialize(on_wafers, target.free_bytes // _REMATERIALIZED_SHARE)
    if options.wafers > 1 and not streaming:
        on_wafers, wafer_of = cut_across(on_wafers, target, options.wafers)
    phases = split_phases(on_wafers, target, wafer_of)
    store, stored, results = split.store(phases.results)
    if shares:
        store, results = shares.joined(store, results)
    execution = Execution(half)
    overlay = target.sram_bytes // _OVERLAY_SHARE // max(target.instruction_bytes, 1)
    tight = options.micro_batch != "off" or options.chunk == "on"
    overlay = min(max(overlay, _LEAST_OVERLAY), _TIGHT_OVERLAY if tight else _MOST_OVERLAY)
    if not streaming and _is_long_training_step(module, target):
        execution = Execution(half, spare_overlay=overlay)
    if streaming:
        execution = Execution(half, overlay, split.streamed)
    if execution.overlay or execution.spare_overlay:
        # No engine reads these words; they stand for the code's time and memory.
        words = np.zeros(execution.code_words(target), np.uint32)
        stored[CODE if streaming else OVERLAYS] = nn.Weight(nn.isa.spec_of_array(words), words)
    for phase in phases.modules:
        phase.body.block.add_op(ExecutionOp(execution))
    return Partition(options, phases.modules, phases.host_work, store, stored, results)


def _is_long_training_step(module: ModuleOp, target: Target) -> bool:
    ops = list(module.ops)
    long = _MOST_INSTRUCTIONS_AN_OP * len(ops) * target.instruction_bytes > target.sram_bytes
    return (
        long
        and not has_cache(module)
        and any(isinstance(op, nn.UpdateOp | nn.ScanOp) for op in ops)
    )


def has_weights(module: ModuleOp) -> bool:
    return any(isinstance(op, nn.DataOp) for op in weight_ops(module))
