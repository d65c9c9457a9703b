"""What the page and the picture both draw: each phase's kernels, flows and link loads."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from codegen.estimate import Occupation
from codegen.report.data import describe_kernel
from codegen.report.page.labels import brief_names
from codegen.report.page.routes import Flow, LinkLoads, router_loads, trace_flows
from wafer_model.loader.phase import LoadedPhase

# The west, north, east and south edges of a part of the fabric.
Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class FloorPlan:
    """One phase. `kernels` has the report's entries, by their index in the phase.

    `step_cycles` is None for hand-written kernels that deadlock, which have no estimate.
    """

    loaded: LoadedPhase
    kernels: dict[int, dict[str, Any]]
    step_cycles: int | None

    @functools.cached_property
    def names(self) -> dict[int, list[str]]:
        """Each kernel's brief name, and any shorter forms of it."""
        return dict(zip(self.kernels, brief_names([k["name"] for k in self.kernels.values()])))

    @functools.cached_property
    def flows(self) -> list[Flow]:
        return trace_flows(self.loaded)

    @functools.cached_property
    def links(self) -> LinkLoads:
        return router_loads(self.loaded)

    @functools.cached_property
    def used(self) -> Box:
        """The box around the kernels and the flows between them.

        Flows with the host are left out, as one may cross a whole wafer to reach a small model.
        """
        target, kernels = self.loaded.target, self.kernels.values()
        corners = [(k["x"], k["y"]) for k in kernels]
        corners += [(k["x"] + k["width"] - 1, k["y"] + k["height"] - 1) for k in kernels]
        inner = (f for f in self.flows if f.sender in self.kernels and f.receiver in self.kernels)
        corners += [point for flow in inner for point in flow.spine]
        xs, ys = zip(*(corners or [(0, 0), (target.width - 1, target.height - 1)]))
        return min(xs), min(ys), max(xs) + 1, max(ys) + 1


def floor_plans(phases: Sequence[LoadedPhase], report: dict[str, Any]) -> list[FloorPlan]:
    entries = {(entry["phase"], entry["name"]): entry for entry in report["kernels"]}
    plans = []
    for number, loaded in enumerate(phases):
        kernels = {
            k: entries.get((number, kernel.name))
            or describe_kernel(kernel, number, Occupation(), loaded.target)
            for k, kernel in enumerate(loaded.kernels)
            if not kernel.on_host
        }
        plans.append(FloorPlan(loaded, kernels, report["cycles_per_step"]))
    return plans
