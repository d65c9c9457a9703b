"""How far a phase is from the ideal: its arithmetic spread evenly, and its shortest routes."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wafer_model import costs, isa
from wafer_model.limits import MOST_FABRIC_SIDE
from wafer_model.loader.network import Ends
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import Compute, Exchange
from wafer_model.target import Target

_NO_START_UP = {"loop_start_cycles": 0, "vector_start_cycles": 0, "issue_cycles": 0}


class Arithmetic(NamedTuple):
    """The cycles that one PE would take on the whole tensors, with no start-up and no copies, and
    the multiply-adds among that work."""

    cycles: float
    multiply_adds: float


def arithmetic(loaded: LoadedPhase) -> Arithmetic:
    """Zero weights that are skipped do not count.

    What several kernels each work out from the same resident values counts once.
    """
    ideal, total, products = loaded.target.model_copy(update=_NO_START_UP), 0.0, 0.0
    numbers: dict[Hashable, int] = {}
    for k, kernel in enumerate(loaded.kernels):
        values: dict[str, Hashable] = {
            b.name: (b.kind, b.source) if b.resident else (k, b.name) for b in kernel.buffers
        }
        for step in kernel.program:
            if isinstance(step, Exchange):
                values[step.buffer] = values[step.source]
            if not isinstance(step, Compute):
                continue
            operation, key = (
                step.operation,
                (step.operation, *(values[kernel.storage(x)] for x in step.inputs)),
            )
            copies = isinstance(operation, isa.View) or operation == isa.Map("copy")
            if key not in numbers and not copies:
                shapes = [kernel.by_name[name].shape for name in step.inputs]
                result = kernel.by_name[step.output].shape
                # Skipping zero weights saves as much here as on the busiest PE.
                unskipped = max(costs.compute_cycles(loaded.target, kernel, step), 1)
                done = loaded.compute_cycles(k, step) / unskipped
                if isinstance(operation, isa.Product):
                    products += (count := done * math.prod(operation.dimensions(shapes, result)))
                    total += count / peak_rate(ideal, operation.half, operation.run)
                else:
                    total += done * int(operation.cycles(ideal, shapes, result))
            values[kernel.storage(step.output)] = numbers.setdefault(key, len(numbers))
    return Arithmetic(total, products)


def peak_rate(target: Target, half: str | None, short_sums: int) -> int:
    """A PE's multiply-adds in a cycle."""
    if half:
        return target.short_multiply_rate if short_sums else target.half_multiply_rate
    return target.multiply_rate


class Lengths(NamedTuple):
    """Links of the lanes between kernels or with the host, and the fewest that could join the same
    ends. Both include `among_ends`, which gather from the senders and fan out to the receivers."""

    length: int
    manhattan_bound: int
    among_ends: int


def _boxes(ends: Ends, lane_of_node: np.ndarray, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest (x, y) of each lane's ends."""
    low, high = (np.full((2, lanes), start, np.int32) for start in (MOST_FABRIC_SIDE, -1))
    for axis, places in enumerate((ends.x, ends.y)):
        np.minimum.at(low[axis], lane_of_node[ends.node], places.astype(np.int32))
        np.maximum.at(high[axis], lane_of_node[ends.node], places.astype(np.int32))
    return low, high


def route_lengths(loaded: LoadedPhase) -> Lengths:
    """A lane needs a link for each sender and receiver but the first, and for the gap between."""
    network, lanes = loaded.network, len(loaded.network.lane_senders)
    counted = np.zeros(lanes, bool)
    for sender, receiver, bus in loaded.transfers:
        counted[bus.network_lanes] = sender[0] != receiver[0]
    lane_of_node = network.lane[: len(network)]
    links = np.bincount(lane_of_node, minlength=lanes) - 1
    for ends in (network.senders, network.receivers):
        channels = ends.node[ends.x != network.x[ends.node]]
        links += np.bincount(lane_of_node[channels], minlength=lanes)
    (low, high), (other_low, other_high) = (
        _boxes(ends, lane_of_node, lanes) for ends in (network.senders, network.receivers)
    )
    gaps = np.maximum(np.maximum(low - other_high, other_low - high), 0).sum(0)
    among = network.lane_senders + network.lane_receivers - 2
    return Lengths(*(int(found[counted].sum()) for found in (links, among + gaps, among)))


def bounds(phases: Sequence[LoadedPhase], target: Target, cycles: int, rate: int) -> dict[str, Any]:
    """The report's fields, for a step of `cycles` on PEs whose peak is `rate`."""
    work, pes = [arithmetic(loaded) for loaded in phases], max(target.usable_pes, 1)
    least, products = sum(x.cycles for x in work) / pes, round(sum(x.multiply_adds for x in work))
    lengths = [route_lengths(loaded) for loaded in phases]
    return {
        "usable_pes": target.usable_pes,
        "multiply_adds": products,
        "efficiency": products / (pes * rate * max(cycles, 1)),
        "lower_bound": {"cycles": least, "distance": cycles / least if least else None},
        "routes": {key: sum(getattr(found, key) for found in lengths) for key in Lengths._fields},
    }
