"""Where the router tables take each flow, and how busy they keep each link."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from codegen.estimate import links
from wafer_model.loader.network import NONE, Network
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import Bus, Transfer

Point = tuple[int, int]
# Parallel stretches of links: the first one's x and y, their length, and how many lie side by side.
Bundle = tuple[int, int, int, int]
# Flows take different lanes as their spines, so that neighbours are not drawn on top of each other.
_SPINE_SHARES = (0.52, 0.68, 0.44, 0.6, 0.76)


@dataclass(frozen=True)
class Flow:
    """A bus between two kernels, which go by their index in the phase.

    `spine` has the corners of the way from one sender to one receiver, near the middle of the bus.
    `along_x` and `along_y` hold every link of every lane.
    """

    sender: int
    receiver: int
    lanes: int
    words: int
    spine: list[Point]
    along_x: list[Bundle]
    along_y: list[Bundle]


class LinkLoads(NamedTuple):
    """`cycles[y, x]` is the time that a step takes of the busiest link at that router."""

    cycles: np.ndarray
    busiest: tuple[int, int, str]


def _place(network: Network, node: int) -> Point:
    if node < len(network):
        return int(network.x[node]), int(network.y[node])
    sender = node - len(network)
    return int(network.senders.x[sender]), int(network.senders.y[sender])


def _corners(points: list[Point]) -> list[Point]:
    kept = points[:1]
    for point in points[1:]:
        if len(kept) > 1 and any(kept[-2][i] == kept[-1][i] == point[i] for i in (0, 1)):
            kept.pop()
        if point != kept[-1]:
            kept.append(point)
    return kept


def _spine(network: Network, bus: Bus, share: float) -> list[Point]:
    """Takes the lane, the sender and the receiver that lie `share` of the way through theirs."""
    lane, ends = bus.network_lanes[int(share * len(bus.network_lanes))], network.receivers
    listeners = bus.receiver_ends[network.lane[ends.node[bus.receiver_ends]] == lane]
    end, turn = listeners[int(share * len(listeners))], int(share * network.lane_senders[lane])
    node = int(ends.node[end])
    points = [(int(ends.x[end]), int(ends.y[end])), _place(network, node)]
    while node < len(network):
        feeders = [feeder for feeder in network.inputs[:, node].tolist() if feeder != NONE]
        # Inputs take their turns in order, so the wanted sender is behind the last that has begun.
        node = [feeder for feeder in feeders if network.first[feeder] <= turn][-1]
        points.append(_place(network, node))
    return _corners(points[::-1])


def _runs(line: np.ndarray, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The line, start and length of each run of consecutive positions. Neither is below -1."""
    keys = np.unique((line.astype(np.int64) + 1 << 16) + position + 1)
    starts = np.flatnonzero(np.diff(keys, prepend=-2) != 1)
    return (keys[starts] >> 16) - 1, (keys[starts] & 0xFFFF) - 1, np.diff(starts, append=len(keys))


def _bundles(along: np.ndarray, across: np.ndarray) -> list[Bundle]:
    """Links that lead from `along` to `along + 1`, as (along, across, length, count)."""
    across, along, length = _runs(across, along)
    stretch, across, count = _runs((along + 1 << 16) + length, across)
    columns = ((stretch >> 16) - 1, across, stretch & 0xFFFF, count)
    return list(zip(*(column.tolist() for column in columns)))


class _Links:
    """Both ends of every link between routers or with the host, grouped by bus."""

    def __init__(self, network: Network, buses: list[Bus]) -> None:
        number = np.full(len(network.lane_senders), NONE, np.int32)
        for index, bus in enumerate(buses):
            number[bus.network_lanes] = index
        slots, takers = np.nonzero(network.inputs != NONE)
        senders, receivers = network.senders, network.receivers
        givers = network.inputs[slots, takers]
        nodes = np.append(takers, receivers.node)
        far_x = np.append(np.append(network.x, senders.x)[givers], receivers.x)
        far_y = np.append(np.append(network.y, senders.y)[givers], receivers.y)
        owner = number[network.lane[nodes]]
        order = np.flatnonzero(owner != NONE)
        order = order[np.argsort(owner[order], kind="stable")]
        ends = np.stack([network.x[nodes], network.y[nodes], far_x, far_y])[:, order]
        self._ends = np.split(ends, np.searchsorted(owner[order], np.arange(1, len(buses))), 1)

    def bundles(self, bus: int) -> tuple[list[Bundle], list[Bundle]]:
        x, y, far_x, far_y = self._ends[bus]
        level, upright = x != far_x, y != far_y
        along_y = _bundles(np.minimum(y, far_y)[upright], x[upright])
        return (
            _bundles(np.minimum(x, far_x)[level], y[level]),
            [(left, top, length, count) for top, left, length, count in along_y],
        )


def words_of(loaded: LoadedPhase, transfer: Transfer) -> int:
    words = loaded.sent_words(transfer).ravel()[transfer.bus.lanes.senders]
    return int(words.sum()) * loaded.times(transfer)


def trace_flows(loaded: LoadedPhase) -> list[Flow]:
    """The buses between kernels or with the host. Those within one kernel are left out."""
    uses: dict[Bus, list[Transfer]] = defaultdict(list)
    for transfer in loaded.transfers:
        if transfer.sender[0] != transfer.receiver[0]:
            uses[transfer.bus].append(transfer)
    links = _Links(loaded.network, list(uses))
    return [
        Flow(
            transfers[0].sender[0],
            transfers[0].receiver[0],
            len(bus.network_lanes),
            sum(words_of(loaded, transfer) for transfer in transfers),
            _spine(loaded.network, bus, _SPINE_SHARES[index % len(_SPINE_SHARES)]),
            *links.bundles(index),
        )
        for index, (bus, transfers) in enumerate(uses.items())
    ]


def router_loads(loaded: LoadedPhase) -> LinkLoads:
    """The estimate's own loads. An I/O channel counts at the router that it serves."""
    target, totals = loaded.target, links.LinkLoads(loaded).totals
    # As `Network.link_ids` numbers them: with a column for the host at each edge.
    shape = (target.height, target.width + 2, 6)
    at_router = totals.reshape(shape).max(2)
    for edge, channel in ((1, 0), (-2, -1)):
        at_router[:, edge] = np.maximum(at_router[:, edge], at_router[:, channel])
    return LinkLoads(at_router[:, 1:-1], loaded.network.describe_link(int(totals.argmax())))
