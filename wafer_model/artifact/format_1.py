"""Reads format 1 as format 2. Only this module knows how they differ."""

from typing import Any

import numpy as np

from wafer_model.isa.halves import FORMAT_1_HALVES

_ROUTE_COLUMNS = 9
# What its targets left unsaid, and which any system that it ran on may therefore have.
LATER_CONSTANTS = frozenset({
    "input_queues", "output_queues", "microthreads", "filters", "color_swap", "rearm_cycles",
    "rebind_cycles", "short_multiply_rate", "link_bytes_per_second", "link_latency_ns",
    "store_bytes_per_second", "fixed_colors",
})  # fmt: skip


def _halves(plain: Any) -> Any:
    """cbfloat16 had another bias, with which the stored bits were written."""
    if isinstance(plain, list):
        return [_halves(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    return {
        key: FORMAT_1_HALVES.get(value, value)
        if key == "half" and isinstance(value, str)
        else _halves(value)
        for key, value in plain.items()
    }


def manifest(plain: dict[str, Any]) -> dict[str, Any]:
    """Its target has no rules on queues and switches. It was routed by a WSE-2's, the defaults."""
    return plain | {"interface": _halves(plain["interface"])}


def routes(table: np.ndarray) -> np.ndarray:
    """No core relayed a lane."""
    return np.pad(table, [(0, 0), (0, 1)]) if table.shape[1:] == (_ROUTE_COLUMNS,) else table


def phases(plain: Any) -> Any:
    """No memory was set aside for index tables."""
    return [{**_halves(phase), "untabled": True} for phase in plain]
