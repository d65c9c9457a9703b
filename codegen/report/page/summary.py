"""The few figures that head the page and the picture."""

from typing import Any, NamedTuple

from codegen.report.findings import fullest_kernel
from codegen.report.formatting import duration, percent, rate
from codegen.report.text import configuration_text

DISCLAIMER = "Speeds are estimates for this model of the wafer, not measurements of hardware."


class Figure(NamedTuple):
    label: str
    value: str
    note: str
    # The overlay that shows it, kernel by kernel.
    overlay: str | None = None


def setting_text(report: dict[str, Any]) -> str:
    target = report["target"]
    size = f"{target['width']}x{target['height']}"
    fabric = f"{size} PEs" if target["name"] == size else f"{target['name']} ({size} PEs)"
    return f"{configuration_text(report)}, batch {report['batch']:,}, on {fabric}"


def _tokens(report: dict[str, Any]) -> list[Figure]:
    if "tokens_per_second" not in report:
        return []
    note = f"{report['task']}, sequence {report['sequence']:,}"
    return [Figure("Tokens/s", rate(report["tokens_per_second"]), note)]


def key_figures(report: dict[str, Any]) -> list[Figure]:
    if "fault" in report:
        return []
    target, active, usable = report["target"], report["active_pes"], report["usable_pes"]
    fullest = kernel["bytes_per_pe"] if (kernel := fullest_kernel(report)) else 0
    latency = report["first_step_cycles"]
    # Version 1 counted repeated work in `utilization`, and had no `efficiency` at first.
    efficiency = [percent(report["efficiency"])] if "efficiency" in report else []
    counted = "the model's own ops" if report["version"] > 1 else "arithmetic"
    return [
        *(Figure("Efficiency", value, "of the fabric's peak") for value in efficiency),
        Figure(
            "Samples/s",
            rate(report["samples_per_second"]),
            f"at {target['clock_hz'] / 1e6:g} MHz"
            + ", without host ops" * bool(report["host_ops"]),
        ),
        *_tokens(report),
        Figure("Latency", duration(latency / target["clock_hz"]), f"{latency:,} cycles"),
        Figure(
            "Cycles a step", f"{report['cycles_per_step']:,}", f"a batch of {report['batch']:,}"
        ),
        Figure("PEs in use", percent(active / usable), f"{active:,} of {usable:,}"),
        Figure("Utilization", percent(report["utilization"]), f"on {counted}"),
        Figure(
            "Fullest PE",
            percent(fullest / target["sram_bytes"]),
            f"{fullest:,} of {target['sram_bytes']:,} bytes",
            "memory",
        ),
    ]
