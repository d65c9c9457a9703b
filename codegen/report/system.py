"""What the report says of wafers, links and the weight store."""

from collections.abc import Sequence
from typing import Any

from wafer_model.system import System


def describe_system(system: System, periods: Sequence[int]) -> dict[str, Any]:
    return {
        "wafer_cycles": list(periods) if system.chained else [sum(periods)] * system.wafers,
        "link_bytes": system.link_bytes,
        "link_cycles": round(system.link_cycles),
        "crossing_cycles": round(system.crossing_cycles),
        "store_bytes": system.store_bytes,
        "store_cycles": round(system.store_cycles),
    }


def system_bottleneck(system: System, periods: Sequence[int]) -> dict[str, Any] | None:
    """None where a wafer sets the pace."""
    if system.period(periods) > max(system.store_cycles, system.link_cycles):
        return None
    if system.store_cycles >= system.link_cycles:
        kind, moved = "store", system.store_bytes
        text = f"The weight store needs {system.store_cycles:,.0f} cycles a step to read and write"
    else:
        kind, moved = "network", system.link_bytes
        text = f"A wafer's link needs {system.link_cycles:,.0f} cycles a step to carry"
    return {"kind": kind, "kernel": None, "text": f"{text} {moved:,} bytes."} if moved else None


def system_text(report: dict[str, Any]) -> dict[str, str]:
    """Reports from before systems were modelled have none."""
    facts, system = {}, report.get("system")
    if system and report["wafers"] > 1:
        each = ", ".join(f"{cycles:,}" for cycles in system["wafer_cycles"])
        facts["Wafers"] = (
            f"{report['wafers']}, each on {report['batch'] // report['wafers']:,} of the batch"
            if report["mode"] == "streaming"
            else f"{report['wafers']} in a chain, which work for {each} cycles a step"
        )
        facts["Links"] = (
            f"the busiest carries {system['link_bytes']:,} bytes a step in "
            f"{system['link_cycles']:,} cycles; crossing adds {system['crossing_cycles']:,} cycles"
        )
    if system and system["store_bytes"]:
        facts["Weight store"] = (
            f"{system['store_bytes']:,} bytes a step in {system['store_cycles']:,} cycles, "
            "beside the wafer's work"
        )
    return facts
