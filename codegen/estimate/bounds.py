"""The least that a phase could take: of a PE's cycles, of the I/O channels and of links."""

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from wafer_model.limits import MOST_FABRIC_SIDE
from wafer_model.loader.network import Ends
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import Recv, Send
from wafer_model.target import Target


def peak_rate(target: Target, half: str | None, short_sums: int) -> int:
    """A PE's multiply-adds in a cycle."""
    if half:
        return target.short_multiply_rate if short_sums else target.half_multiply_rate
    return target.multiply_rate


@functools.cache
def summing_cycles(terms: int, rate: int) -> float:
    """The least time to join all terms but the first, on the PEs within some hops of the result."""
    hops = np.arange(MOST_FABRIC_SIDE)
    return float(np.min(hops + max(terms - 1, 0) / rate / (2 * hops * (hops + 1) + 1)))


def io_cycles(loaded: LoadedPhase) -> float:
    """Each tensor once, over all channels of both edges. A channel works both ways at once."""
    inward, outward = Counter[str](), Counter[str]()
    for transfer in loaded.transfers:
        for (k, index), tensors in zip(transfer[:2], (inward, outward)):
            port, step = loaded.kernels[k], loaded.kernels[k].program[index]
            if port.on_host and isinstance(step, Send | Recv):
                buffer = port.by_name[step.buffer]
                source, count = buffer.source, math.prod(filter(None, buffer.stacked))
                words = loaded.sent_words(transfer).ravel()[transfer.bus.lanes.senders].sum()
                tensors[source] = max(tensors[source], int(words) * count)
    channels = 2 * len(loaded.target.channel_rows)
    return max(inward.total(), outward.total()) * loaded.target.io_cycles_per_word / channels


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
