"""The compile report, as plain data. docs/using/usage.md explains each field."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from codegen.estimate import Estimate, Occupation, estimate
from codegen.estimate.bounds import Lengths, io_cycles, peak_rate, route_lengths
from codegen.report.arithmetic import Arithmetic
from codegen.report.bottleneck import bottleneck, slowest_wafer, trains
from codegen.report.breakdown import Share, breakdown, within
from codegen.report.system import describe_system, system_bottleneck
from wafer_model.artifact.contents import Interface
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import Compute
from wafer_model.program.kernel import Kernel
from wafer_model.system import System
from wafer_model.target import Target

REPORT_VERSION = 2


def memory_by_part(kernel: Kernel, target: Target) -> dict[str, int]:
    def held(*kinds: str) -> int:
        return sum(buffer.bytes_per_pe for buffer in kernel.buffers if buffer.kind in kinds)

    skips = sum(
        buffer.bytes_per_pe for buffer in kernel.buffers if buffer.slots > 1 and not buffer.turns
    )
    parts = {
        "code": kernel.code_bytes(target),
        "constants": held("constant"),
        "state": held("state"),
    }
    parts["skip_buffers"] = skips
    return parts | {"activations": kernel.bytes_per_pe(target) - sum(parts.values())}


def describe_kernel(kernel: Kernel, phase: int, work: Occupation, target: Target) -> dict[str, Any]:
    layers = (step.layer for step in kernel.program if isinstance(step, Compute) and step.layer)
    return {
        "name": kernel.name,
        "kind": kernel.kind,
        "phase": phase,
        **{key: getattr(kernel, key) for key in ("x", "y", "width", "height")},
        "cycles": round(work.total),
        "cycles_by_part": {part: round(cycles) for part, cycles in asdict(work).items()},
        "bytes_per_pe": kernel.bytes_per_pe(target),
        "bytes_by_part": memory_by_part(kernel, target),
        "source_ops": list(dict.fromkeys(layers)),
    }


class Configuration(NamedTuple):
    """The options as the compiler settled them. `mode_reason` says why the weights stream, and
    `planned_cycles` is what the planner expected of a step. A `serial` step feeds on the result of
    the one before, so no two overlap. Where copies share a batch, the model's own work is at most
    that of `one_copy`."""

    mode: str = "pipelined"
    mode_reason: str = ""
    precision: str = "fp32"
    half: str | None = None
    replicas: int = 1
    batch: int = 1
    micro_batch: int | None = None
    chunk: str = "off"
    recompute: str = "off"
    short_sums: int = 0
    objective: str = "throughput"
    planned_cycles: int = 0
    wafers: int = 1
    assumed_sparsity: float = 0.0
    serial: bool = False
    state_roles: dict[str, str] = {}  # noqa: RUF012
    one_copy: dict[str, int] | None = None


ADDED_SINCE_FORMAT_1 = (
    "micro_batch",
    "chunk",
    "recompute",
    "short_sums",
    "objective",
    "planned_cycles",
    "wafers",
    "assumed_sparsity",
    "serial",
    "state_roles",
    "one_copy",
)


def _heading(target: Target, configuration: Configuration) -> dict[str, Any]:
    described = target.model_dump(mode="json") | {"origins": target.origins()}
    return {"version": REPORT_VERSION, "target": described, **configuration._asdict()}


def stalled_report(target: Target, configuration: Configuration, fault: str) -> dict[str, Any]:
    """For hand-written kernels that can deadlock: they have no speed to estimate."""
    speeds = dict.fromkeys(("cycles_per_step", "samples_per_second"))
    return (
        _heading(target, configuration) | speeds | {"fault": fault, "host_ops": [], "kernels": []}
    )


def _step_cycles(found: Estimate, overlap: bool) -> int:
    """A period taken over a few steps can come out a little under a kernel's own arithmetic."""
    computing = max((kernel.compute for kernel in found.kernels), default=0)
    return max(round(found.period if overlap else found.latency), math.ceil(computing))


def _bounds(
    phases: Sequence[LoadedPhase], counts: list[Arithmetic], pes: int, cycles: int, overlap: bool
) -> dict[str, Any]:
    """Where steps `overlap`, the only chain that holds the next one up is that through a state."""
    arithmetic = sum(work.own for count in counts for work in count.kernels) / pes
    ios, path = list(map(io_cycles, phases)), sum(count.path for count in counts)
    io = max(ios) if overlap else sum(ios)
    loop = max((count.loop for count in counts), default=0)
    parts = {"arithmetic": arithmetic, "io": io, "path": loop if overlap else path}
    lengths = [route_lengths(loaded) for loaded in phases]

    def bound(least: float) -> dict[str, Any]:
        return {"cycles": least, "distance": cycles / least if least else None}

    return {
        "step_bound": bound(max(parts.values())) | {"by_part": parts},
        # A step's outputs need not wait for the work that only updates its state.
        "first_step_bound": path if overlap and trains(phases[0]) else max(arithmetic, io, path),
        "lower_bound": bound(arithmetic),
        "routes": {key: sum(getattr(found, key) for found in lengths) for key in Lengths._fields},
    }


def build_report(
    phases: Sequence[LoadedPhase],
    interface: Interface,
    target: Target,
    configuration: Configuration,
    streamed: Mapping[str, Any],
    system: System,
) -> dict[str, Any]:
    """`streamed` holds the weights that stream."""
    batch, pes = configuration.batch, max(target.usable_pes, 1) * system.wafers
    # The wafers that run each phase.
    copies = 1 if system.chained else system.wafers
    overlap = (len(phases) == 1 or system.chained) and configuration.mode != "streaming"
    serial = overlap and configuration.serial
    overlap = overlap and not serial
    estimates: list[Estimate] = [estimate(loaded) for loaded in phases]
    counts = [Arithmetic(loaded, streamed) for loaded in phases]
    products = round(sum(count.multiply_adds for count in counts)) * copies
    peak = peak_rate(target, configuration.half, configuration.short_sums)
    # Hand-written kernels have no configuration that tells their precision.
    peak = max([peak, *(count.rate for count in counts)])
    if most := configuration.one_copy:
        products = min(products, most["multiply_adds"])
        counts[0].limit((products / peak + most["other_cycles"]) / copies)
    latency = system.latency([found.latency for found in estimates])
    spans = [_step_cycles(found, overlap) for found in estimates]
    cycles, kernels, shares = round(system.period(spans)), [], []
    if serial:
        # A state may be written after the outputs have left.
        cycles = round(max(system.latency(spans), *(found.period for found in estimates)))
    for number, loaded in enumerate(phases):
        for kernel, busy, work in zip(
            loaded.kernels, estimates[number].kernels, counts[number].kernels
        ):
            if not kernel.on_host:
                size, busy = kernel.width * kernel.height, within(busy, spans[number])
                held = cycles if system.chained or len(phases) == 1 else spans[number]
                shares += [Share(size, held, busy, work)] * copies
                own = {"utilization": work.own / max(size * cycles, 1)}
                kernels.append(describe_kernel(kernel, number, busy, target) | own)

    def rate(cycles: float) -> float:
        return batch * target.clock_hz / max(cycles, 1)

    def on_each_phase(measure: Any) -> list[int]:
        return [sum(measure(k) for k in kernels if k["phase"] == n) for n in range(len(phases))]

    used = on_each_phase(lambda k: k["width"] * k["height"])
    active = sum(used) if system.chained else max(used, default=0) * copies
    computing = [k["cycles_by_part"]["compute"] for k in kernels]
    moving = [k["cycles"] - compute for k, compute in zip(kernels, computing)]
    moving += [found.link_cycles for found in estimates]
    moving += [system.link_cycles, system.store_cycles]
    return {
        **_heading(target, configuration),
        "phases": len(phases),
        "efficiency": products / (pes * peak * max(cycles, 1)),
        "multiply_adds": products,
        "peak_multiply_adds": pes * peak,
        "cycles_per_step": cycles,
        "first_step_cycles": round(latency) if overlap else cycles,
        "samples_per_second": rate(cycles),
        "compute_samples_per_second": rate(max(computing, default=0)),
        "transmission_samples_per_second": rate(max(moving, default=0)),
        "active_pes": active,
        "usable_pes": target.usable_pes * system.wafers,
        "utilization": sum(share.work.own for share in shares) / max(active * cycles, 1),
        "cycles_by_part": breakdown(shares, cycles, pes, products / peak),
        **_bounds(phases, counts, pes // copies, cycles, overlap),
        "bottleneck": system_bottleneck(system, spans)
        or (
            slowest_wafer(kernels, spans, phases, estimates)
            if system.chained and not serial
            else bottleneck(kernels, sum(spans), phases, estimates, serial)
        ),
        "system": describe_system(system, spans),
        "advice": [],
        "advice_tried": [],
        "host_ops": [
            {"name": s.layer, "op": s.op_type, "reason": s.reason} for s in interface.host_steps
        ],
        "kernels": kernels,
    }
