"""The report as one HTML file that needs nothing else."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from codegen.fingerprint import fingerprint
from codegen.report import findings
from codegen.report.formatting import printable
from codegen.report.page import overlays
from codegen.report.page.busiest_link import busiest_link_users
from codegen.report.page.floor_plan import FloorPlan
from codegen.report.page.listing import Listing
from codegen.report.page.packing import pack
from codegen.report.page.stages import read_stages
from codegen.report.page.summary import DISCLAIMER, key_figures, setting_text
from codegen.report.page.timeline import read_timeline
from wafer_model.target import Target

# In the order in which they are joined into one script.
SCRIPTS = (
    "common",
    "table",
    "labels",
    "legend",
    "plan",
    "export",
    "details",
    "search",
    "timeline",
    "stages",
    "main",
)
_LOAD_LEVELS = 255


def _asset(name: str) -> str:
    return resources.files("codegen.report.page").joinpath("assets", name).read_text("utf-8")


def _readable(value: Any) -> Any:
    """The same data, with the control characters of every string spelled out."""
    if isinstance(value, str):
        return value if value.isprintable() else printable(value)
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items()}
    return list(map(_readable, value)) if isinstance(value, list | tuple) else value


def _links(plan: FloorPlan) -> dict[str, Any]:
    """`levels` has a byte for each PE, row by row: 0 for no load, up to 255 for `most` cycles."""
    cycles, most = plan.links.cycles, float(plan.links.cycles.max())
    levels = np.ceil(cycles / max(most, 1) * _LOAD_LEVELS).astype(np.uint8)
    return {
        "levels": pack(levels.tobytes()),
        "most": round(most),
        "busiest": plan.links.busiest,
        "users": [user._asdict() for user in busiest_link_users(plan.loaded)],
    }


def _phase(plan: FloorPlan) -> dict[str, Any]:
    listing = Listing(plan.loaded, plan.step_cycles)
    return {
        "kernels": [
            {"index": k, "names": plan.names[k], "shares": overlays.shares_of(entry, plan)}
            | entry
            | listing.of_kernel(k)
            for k, entry in plan.kernels.items()
        ],
        "flows": [vars(flow) for flow in plan.flows],
        "used": plan.used,
        "links": _links(plan),
        "overlays": {name: asdict(found) for name, found in overlays.overlays_of(plan).items()},
    }


def _target(target: Target) -> dict[str, Any]:
    constants = [
        (key, getattr(target, key), origin, Target.model_fields[key].description)
        for key, origin in target.origins().items()
    ]
    return target.model_dump() | {"constants": constants, "channels": list(target.channel_rows)}


def _content(
    name: str, report: dict[str, Any], target: Target, plans: Sequence[FloorPlan]
) -> dict[str, Any]:
    why = report["fault"] if "fault" in report else report["bottleneck"]["text"]
    streams = report["mode"] == "streaming"
    return {
        "name": name,
        "setting": setting_text(report),
        "disclaimer": DISCLAIMER,
        "figures": [figure._asdict() for figure in key_figures(report)],
        "headline": findings.headline(report),
        "why": why.split("\n") if "fault" in report else [why],
        "busiest": report.get("bottleneck", {}).get("kernel"),
        "link_bound": report.get("bottleneck", {}).get("kind") in ("link", "io"),
        "streams_because": report["mode_reason"] if streams else None,
        "memory": findings.memory_text(report),
        "bound": findings.bound_text(report),
        "step_parts": [part._asdict() for part in findings.step_parts(report)],
        "advice": report.get("advice", []),
        "advice_note": findings.advice_note(report),
        "step_cycles": report["cycles_per_step"],
        "host_ops": report["host_ops"],
        "target": _target(target),
        "phases": [_phase(plan) for plan in plans],
        "heat": [overlays.heat(level / _LOAD_LEVELS) for level in range(_LOAD_LEVELS + 1)],
        "colors": {
            "ink": overlays.INK,
            "fabric": overlays.FABRIC,
            "route": overlays.ROUTE,
            "host": overlays.HOST_ROUTE,
            "alarm": overlays.ALARM,
        },
    }


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def render_page(
    name: str,
    report: dict[str, Any],
    target: Target,
    plans: Sequence[FloorPlan],
    trace: Path | None = None,
    ir: Path | None = None,
) -> str:
    kernels = dict.fromkeys(kernel.name for plan in plans for kernel in plan.loaded.kernels)
    build = fingerprint([plan.loaded for plan in plans])
    extras = {
        "timeline": read_timeline(trace, kernels, build) if trace else None,
        "stages": read_stages(ir, build) if ir else None,
    }
    content = _readable(_content(name, report, target, plans)) | extras
    style = _asset("page.css")
    script = "\n".join(['"use strict";', *(_asset(f"{part}.js") for part in SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(name)),
        style=style,
        style_digest=_digest(style),
        script=script,
        script_digest=_digest(script),
        content=pack(json.dumps(content, separators=(",", ":")).encode()),
    )
