"""What a placement costs, and whether it is legal."""

from typing import NamedTuple

import numpy as np

from passes.placement.problem import Placement, Problem, Rect


class Cost(NamedTuple):
    total: float
    time: float
    wirelength: float
    adapters: int


def cost(problem: Problem, placement: Placement) -> Cost:
    times = [float(k.times[p.shape]) for k, p in zip(problem.kernels, placement)]
    time = max(times, default=0.0) if problem.time == "max" else sum(times)
    wirelength, adapters = 0.0, 0
    for source, sink, weight in problem.edges:
        wirelength += weight * distance(placement[source].rect, placement[sink].rect)
        outputs, inputs = problem.kernels[source].outputs, problem.kernels[sink].inputs
        if outputs is not None and inputs is not None:
            differs = outputs[placement[source].shape] != inputs[placement[sink].shape]
            adapters += int(np.count_nonzero(differs))
    total = (
        problem.time_weight * max(time, problem.time_floor)
        + problem.wire_weight * wirelength
        + problem.adapter_weight * adapters
    )
    return Cost(total, time, wirelength, adapters)


def distance(a: Rect, b: Rect) -> float:
    """The Manhattan distance between two centres."""
    across = abs(2 * (a.x - b.x) + a.width - b.width)
    down = abs(2 * (a.y - b.y) + a.height - b.height)
    return (across + down) / 2


def overlaps(rects: np.ndarray, rect: Rect) -> np.ndarray:
    """Which rows (x, y, width, height) of `rects` share a PE with `rect`."""
    x, y, width, height = rects.T
    across = (x < rect.x + rect.width) & (rect.x < x + width)
    return across & (y < rect.y + rect.height) & (rect.y < y + height)


def violation(problem: Problem, placement: Placement) -> str | None:
    """The first rule that the placement breaks, if any."""
    if len(placement) != len(problem.kernels):
        return f"{len(placement)} of {len(problem.kernels)} kernels are placed"
    rects = np.array([p.rect for p in placement]).reshape(-1, 4)
    blocked = np.array(problem.blocked).reshape(-1, 4)
    for index, (shapes, (shape, rect)) in enumerate(zip(problem.kernels, placement)):
        if (rect.width, rect.height) != (shapes.widths[shape], shapes.heights[shape]):
            return f"kernel {index} does not have the size of its shape"
        inside_across = 0 <= rect.x <= problem.width - rect.width
        if not (inside_across and 0 <= rect.y <= problem.height - rect.height):
            return f"kernel {index} leaves the fabric"
        if overlaps(blocked, rect).any():
            return f"kernel {index} covers a blocked region"
        if (others := np.flatnonzero(overlaps(rects[:index], rect))).size:
            return f"kernels {others[0]} and {index} overlap"
    return None
