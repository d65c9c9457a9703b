"""What differs between two artifacts: settings, speed, memory, kernels and weights."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from codegen.report.data import Configuration, memory_by_part
from codegen.report.page.listing import shape_text
from wafer_model.artifact import folder as artifact
from wafer_model.artifact.contents import Artifact
from wafer_model.isa.halves import FORMAT_1_HALVES
from wafer_model.program.kernel import Kernel
from waferc.program import Program
from waferc.tools.differences.text import format_difference
from waferc.tools.differences.weights import Weights, compare_weights, weights_of

_SETTINGS = (
    *("mode", "precision", "half", "short_sums", "replicas", "wafers", "objective", "batch"),
    *("micro_batch", "chunk", "recompute", "assumed_sparsity"),
)
_SPEEDS = (
    "efficiency",
    "samples_per_second",
    "first_step_cycles",
    "cycles_per_step",
    "active_pes",
    "utilization",
)


@dataclass(frozen=True)
class Difference:
    """`found` is what `waferc diff --json` prints. Its pairs are [in A, in B]."""

    found: dict[str, Any]

    @property
    def same(self) -> bool:
        return self.found["same"]

    def __str__(self) -> str:
        return format_difference(self.found)


class _Side(NamedTuple):
    name: str
    artifact: Artifact
    weights: Weights


def _side(given: Program | str | os.PathLike[str]) -> _Side:
    if isinstance(given, Program):
        state = given.get_state() if given.has_weights else {}
        return _Side("a program", found := given._current(), weights_of(found, state))
    found = artifact.load(os.fspath(given))
    return _Side(os.fspath(given), found, weights_of(found, {}))


def _settings(found: Artifact) -> dict[str, Any]:
    interface, target = found.interface, found.target
    ports = {
        f"{kind} {port.name}": f"{shape_text(port.shape)} {port.declared or port.dtype}"
        for kind, ports in (("input", interface.inputs), ("output", interface.outputs))
        for port in ports
    }
    constants = target.model_dump() | {"unusable": ", ".join(map(str, target.unusable)) or None}
    return {
        **{key: found.report.get(key, Configuration._field_defaults[key]) for key in _SETTINGS},
        **{f"target.{key}": value for key, value in constants.items()},
        **ports,
        "host_ops": ", ".join(step.layer for step in interface.host_steps) or None,
    }


def _speed(found: Artifact) -> dict[str, Any]:
    limit = found.report.get("bottleneck", {})
    speeds = {key: found.report.get(key) for key in _SPEEDS}
    if found.report.get("version") == 1:
        speeds["utilization"] = None  # It counted repeated work, so it cannot be compared.
    return speeds | {
        "bottleneck": limit.get("kind"),
        "busiest_kernel": limit.get("kernel"),
    }


def _memory(found: Artifact) -> dict[str, Any]:
    parts, fullest = Counter[str](), 0
    for kernel in (k for phase in found.phases for k in phase.kernels if not k.on_host):
        sizes, pes = memory_by_part(kernel, found.target), kernel.width * kernel.height
        parts.update({part: size * pes for part, size in sizes.items()})
        fullest = max(fullest, sum(sizes.values()))
    return {**parts, "total": parts.total(), "fullest_pe": fullest / found.target.sram_bytes}


def _kernels(found: Artifact) -> dict[str, dict[str, Any]]:
    cycles = {(k["phase"], k["name"]): k["cycles"] for k in found.report["kernels"]}

    def facts(phase: int, kernel: Kernel) -> dict[str, Any]:
        return {
            "rectangle": f"{kernel.width}x{kernel.height} at {kernel.x},{kernel.y}",
            "cycles": cycles.get((phase, kernel.name)),
            "bytes_per_pe": kernel.bytes_per_pe(found.target),
        }

    return {
        kernel.name + f" (phase {number})" * (number > 0): facts(number, kernel)
        for number, phase in enumerate(found.phases)
        for kernel in phase.kernels
        if not kernel.on_host
    }


def _half(found: Artifact) -> Any:
    half: Any = found.report.get("half")
    return FORMAT_1_HALVES.get(half, half) if found.report.get("version") == 1 else half


def _paired(a: dict[str, Any], b: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: [a.get(key), b.get(key)] for key in a | b}


def _compare_kernels(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    both = [name for name in a if name in b]
    changed = [{"name": name, **_paired(a[name], b[name])} for name in both if a[name] != b[name]]
    changed.sort(key=lambda kernel: -abs((kernel["cycles"][1] or 0) - (kernel["cycles"][0] or 0)))
    return {
        "same": len(both) - len(changed),
        "changed": changed,
        "only_a": [name for name in a if name not in b],
        "only_b": [name for name in b if name not in a],
    }


def diff(a: Program | str | os.PathLike[str], b: Program | str | os.PathLike[str]) -> Difference:
    """Compares two Programs, or the folders of two artifacts."""
    sides = _side(a), _side(b)
    one, other = (side.artifact for side in sides)
    settings = _paired(_settings(one), _settings(other))
    settings = {key: pair for key, pair in settings.items() if pair[0] != pair[1]}
    halves = _half(one), _half(other)
    weights = compare_weights(sides[0].weights, sides[1].weights, halves)
    programs = [([p.kernels for p in x.phases], x.interface.store) for x in (one, other)]
    same_programs = programs[0] == programs[1]
    same_routes = len(one.phases) == len(other.phases) and all(
        np.array_equal(x.routes, y.routes) for x, y in zip(one.phases, other.phases)
    )
    same_weights = not any(weights[key] for key in ("changed", "only_a", "only_b"))
    return Difference(
        {
            "a": sides[0].name,
            "b": sides[1].name,
            "same": not settings and same_programs and same_routes and same_weights,
            "settings": settings,
            "speed": _paired(_speed(one), _speed(other)),
            "cycles_by_part": _paired(*(x.report.get("cycles_by_part", {}) for x in (one, other))),
            "memory": _paired(_memory(one), _memory(other)),
            "kernels": _compare_kernels(_kernels(one), _kernels(other)),
            "weights": weights,
            "same_programs": same_programs,
            "same_routes": same_routes,
        }
    )
