"""The ways to colour a floor plan."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from codegen.report.formatting import percent
from codegen.report.page.floor_plan import FloorPlan

OVERLAYS = ("kind", "busy", "utilization", "memory", "links")
INK, FABRIC, ROUTE, HOST_ROUTE, ALARM = "#16202e", "#eef1f5", "#26344a", "#7a2fc4", "#d6182b"
_KINDS = {
    "conv": "#5f9fe8",
    "fc": "#66c087",
    "attention": "#f59e4a",
    "matmul": "#eec53f",
    "embedding": "#a37fe0",
    "pool": "#3fc4c9",
    "norm": "#ec83ae",
    "loss": "#ea7b72",
}
_OTHER_KIND = "#9aa4b2"
_HEAT = ("#fff6d6", "#fdd17e", "#f79450", "#d8483f", "#7d1650")
_DARK_FROM, _PALEST = 0.68, 0.4


class Paint(NamedTuple):
    """`ink` is for the label, and `note` goes under the name."""

    fill: str
    ink: str
    note: str


@dataclass(frozen=True)
class Overlay:
    """The legend is either `swatches`, or a `ramp` from `low` to `high`."""

    name: str
    title: str
    meaning: str
    paints: dict[int, Paint]
    swatches: tuple[tuple[str, str], ...] = ()
    ramp: tuple[str, ...] = ()
    low: str = "0%"
    high: str = "100%"


def _blend(ramp: tuple[str, ...], share: float) -> str:
    stops = np.array([list(bytes.fromhex(stop[1:])) for stop in ramp])
    mixed = (np.interp(share, np.linspace(0, 1, len(stops)), channel) for channel in stops.T)
    return "#" + bytes(round(channel) for channel in mixed).hex()


def heat(share: float) -> str:
    return _blend(_HEAT, share)


def shares_of(kernel: dict[str, Any], plan: FloorPlan) -> dict[str, float]:
    """What each of the graded overlays shows of a kernel."""
    shares = {"memory": kernel["bytes_per_pe"] / plan.loaded.target.sram_bytes}
    if plan.step_cycles:
        # Reports of version 1 let a kernel's parts exceed a step, and kept no share of its own.
        shares["busy"] = min(kernel["cycles"] / plan.step_cycles, 1)
        shares["utilization"] = kernel.get(
            "utilization", min(kernel["cycles_by_part"]["compute"] / plan.step_cycles, 1)
        )
    return shares


def _by_kind(plan: FloorPlan) -> Overlay:
    fills = {k["kind"]: _KINDS.get(k["kind"], _OTHER_KIND) for k in plan.kernels.values()}
    paints = {}
    for position, (k, kernel) in enumerate(plan.kernels.items(), 1):
        depth = _PALEST + (1 - _PALEST) * position / len(plan.kernels)
        fill = _blend(("#ffffff", fills[kernel["kind"]]), depth)
        paints[k] = Paint(fill, INK, f"{kernel['width']}x{kernel['height']}")
    meaning = "Kernels by kind; paler ones come earlier in the model"
    return Overlay("kind", "Kind", meaning, paints, swatches=tuple(fills.items()))


def _graded(plan: FloorPlan, name: str, title: str, meaning: str) -> Overlay:
    shares = {k: shares_of(kernel, plan)[name] for k, kernel in plan.kernels.items()}
    paints = {
        k: Paint(heat(share), "#ffffff" if share > _DARK_FROM else INK, percent(share))
        for k, share in shares.items()
    }
    return Overlay(name, title, meaning, paints, ramp=_HEAT)


def _by_link(plan: FloorPlan) -> Overlay:
    most = round(float(plan.links.cycles.max()))
    share = f" ({percent(most / plan.step_cycles)} of a step)" if plan.step_cycles else ""
    paints = dict.fromkeys(plan.kernels, Paint("none", INK, ""))
    meaning = "Cycles a step on each router's busiest link (estimate)"
    return Overlay(
        "links", "Link load", meaning, paints, ramp=_HEAT, low="0", high=f"{most:,}{share}"
    )


def overlays_of(plan: FloorPlan) -> dict[str, Overlay]:
    found = [_by_kind(plan)]
    if plan.step_cycles:
        found += [
            _graded(plan, "busy", "Busy", "Share of a step spent working, not waiting (estimate)"),
            _graded(
                plan,
                "utilization",
                "Utilization",
                "Share of a step spent on the model's own arithmetic (estimate)",
            ),
        ]
    found += [_graded(plan, "memory", "Memory", "Share of each PE's memory in use"), _by_link(plan)]
    return {overlay.name: overlay for overlay in found}
