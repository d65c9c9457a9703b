"""What a report says in words, for the text and the page alike. Backquotes mark commands.

Stored reports of version 1 have no breakdown and no advice.
"""

from typing import Any, NamedTuple

import numpy as np

from codegen.report.breakdown import LABELS
from codegen.report.formatting import percent

Report = dict[str, Any]
_HEADLINES = {
    "compute": "One kernel's arithmetic sets the pace",
    "collectives": "Exchanges inside one kernel set the pace",
    "flows": "Moving tensors between kernels sets the pace",
    "io": "I/O with the host sets the pace",
    "link": "One link sets the pace",
    "training": "The round trip of a training step sets the pace",
    "serial": "Each step waits for the one before",
    "waiting": "Kernels spend much of a step waiting",
    "phases": "Host ops keep steps from overlapping",
    "store": "The weight store sets the pace",
    "network": "A link between wafers, or to the store, sets the pace",
    "none": "Nothing runs on the wafer",
}
_BOUNDS = {"arithmetic": "arithmetic", "io": "I/O", "path": "dependent ops"}


class Part(NamedTuple):
    key: str
    label: str
    cycles: str
    share: float


def headline(report: Report) -> str:
    return (
        "These kernels deadlock" if "fault" in report else _HEADLINES[report["bottleneck"]["kind"]]
    )


def cycles_text(cycles: float) -> str:
    """A mean over PEs may be a small part of a cycle."""
    if cycles >= 10:
        return f"{cycles:,.0f}"
    return np.format_float_positional(float(cycles), 2, fractional=False, trim="-")


def step_parts(report: Report) -> list[Part]:
    return [
        Part(key, LABELS[key], cycles_text(cycles), cycles / report["cycles_per_step"])
        for key, cycles in report.get("cycles_by_part", {}).items()
        if report["cycles_per_step"]
    ]


def bound_text(report: Report) -> str | None:
    if not (bound := report.get("step_bound")) or not bound["distance"]:
        return None
    parts = (f"{_BOUNDS[key]} {cycles_text(x)}" for key, x in bound["by_part"].items() if x)
    return (
        f"{cycles_text(bound['cycles'])} cycles ({', '.join(parts)}); "
        f"a step takes {bound['distance']:,.1f}x that"
    )


def fullest_kernel(report: Report) -> dict[str, Any] | None:
    return max(report["kernels"], key=lambda kernel: kernel["bytes_per_pe"], default=None)


def memory_text(report: Report) -> str | None:
    if not (kernel := fullest_kernel(report)):
        return None
    used, sram = kernel["bytes_per_pe"], report["target"]["sram_bytes"]
    part, size = max(kernel["bytes_by_part"].items(), key=lambda entry: entry[1])
    held = "the tensors of steps ahead" if part == "skip_buffers" else part
    return (
        f"Kernel {kernel['name']!r} is the fullest. It uses {used:,} bytes of each PE "
        f"({percent(used / sram)}), {size:,} of them for {held}."
    )


def advice_note(report: Report) -> str | None:
    """What else was tried, or how to get advice. Hand-written kernels have no options to try."""
    if "task" in report:
        return "None was checked. Plan again with other flags, and compare with `waferc diff`."
    if not (tried := report.get("advice_tried")):
        return (
            "None was checked. `waferc compile --advice`, or `advice=True` in Python, compiles "
            "with other options and states what each gains."
            if report.get("planned_cycles") != 0
            else None
        )
    offered = [advice["flags"] for advice in report["advice"]]
    others = ", ".join(f"`{flags}`" for flags in tried if flags not in offered)
    alone = "Each figure is from a compile with that one change. " * bool(offered)
    return (alone + f"These were compiled and gain too little: {others}." * bool(others)).strip()
