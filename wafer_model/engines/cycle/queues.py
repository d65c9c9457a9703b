"""The routers and ramps in use, as a graph of queues."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from wafer_model.loader.network import NONE, Network
from wafer_model.target import Target

_LATER = 64


class Queues(NamedTuple):
    """A queue's edges are first_edge[q]:first_edge[q + 1], and lead to the queues that it feeds."""

    first_edge: np.ndarray
    # How many queues of two wavelets, one after another, it stands for.
    depth: np.ndarray
    taker: np.ndarray
    # The taker's turn in which it listens to this edge.
    turn: np.ndarray
    # The link that an edge has to win, or NONE if it has one to itself; and its color there.
    link: np.ndarray
    color: np.ndarray
    # The core that passes an edge's words on, or NONE.
    relay: np.ndarray
    link_pace: np.ndarray
    # The queue that each sender fills, and the one that each receiver empties.
    inlet: np.ndarray
    outlet: np.ndarray


class Hops(NamedTuple):
    """The network's number of a link, and the queue whose wavelets all cross it."""

    link: np.ndarray
    queue: np.ndarray


def _pace(x: np.ndarray, target: Target) -> np.ndarray:
    return np.where((x < 0) | (x >= target.width), target.io_cycles_per_word, 1)


def build_queues(network: Network, core_at: np.ndarray) -> tuple[Queues, Hops]:
    target, routers = network.target, len(network)
    relays, ramp = np.flatnonzero(network.relay), target.ramp_cycles
    counts = (len(network.senders), len(network.receivers), len(relays))
    depths, rows, start = (ramp, ramp, 2 * ramp + 1), [], routers
    for count, depth in zip(counts, depths):
        rows.append(start + np.arange(count * depth).reshape(count, depth))
        start += count * depth
    up, down, detour = rows
    # What a router or a sender gives comes from its own queue, or from the end of its ramp.
    giver_of = np.append(np.arange(routers), up[:, -1])
    giver_of[relays] = detour[:, -1]
    slots, nodes = np.nonzero(network.inputs != NONE)
    givers, ends = network.inputs[slots, nodes], network.receivers
    turns = (np.cumsum(network.inputs != NONE, 0, np.int8) - 1)[slots, nodes]
    paces = _pace(np.append(network.x, network.senders.x)[givers], target)
    chains = [up, down, np.column_stack([relays, detour])]
    giver = np.concatenate(
        [giver_of[givers], giver_of[ends.node], *(c[:, :-1].ravel() for c in chains)]
    )
    taker = np.concatenate([nodes, down[:, 0], *(c[:, 1:].ravel() for c in chains)])

    def padded(*columns: np.ndarray, filler: int = 0) -> np.ndarray:
        found = np.concatenate(columns)
        return np.append(found, np.full(len(giver) - len(found), filler, found.dtype))

    links = network.link_ids(network.x[nodes], network.y[nodes], slots)
    link_ids = padded(links, network.receiver_links(), filler=NONE)
    pace = padded(paces, _pace(ends.x, target), filler=1)
    _, number, users = np.unique(link_ids, return_inverse=True, return_counts=True)
    # A core takes one word a cycle from all its queues, so its ramp down needs no arbiter.
    contested = (pace > 1) | ((users[number] > 1) & (np.arange(len(giver)) < len(nodes)))
    _, number = np.unique(link_ids[contested], return_inverse=True)
    link, link_pace = (
        np.full(len(giver), NONE, np.int32),
        np.ones(number.max(initial=0) + 1, np.int32),
    )
    link[contested], link_pace[number] = number, pace[contested]
    relay = np.full(start, NONE, np.int32)
    relay[detour[:, ramp]] = core_at[network.y[relays], network.x[relays]]
    ramp_colors = (network.senders.color, ends.color, network.color[relays])
    colors = np.concatenate([network.color, *map(np.repeat, ramp_colors, depths)])
    fan_in = np.append(network.fan_in, np.ones(start - routers, np.int8))
    plain = (np.bincount(giver, minlength=start)[giver] == 1) & (fan_in[taker] == 1)
    plain &= (link == NONE) & (relay[taker] == NONE)
    # Those that only a core empties come last, since routers need never look at them.
    emptied = np.bincount(giver[~plain], minlength=start) > 0
    place = _joined(giver[plain], taker[plain], colors, emptied)
    depth, kept = np.bincount(place), np.flatnonzero(~plain)
    order = kept[np.argsort(place[giver[kept]], kind="stable")]
    queues = Queues(
        np.searchsorted(place[giver[order]], np.arange(len(depth) + 1)).astype(np.int32),
        depth,
        place[taker[order]],
        padded(turns)[order],
        link[order],
        padded(network.color[nodes], ends.color).astype(np.int8)[order],
        relay[taker[order]],
        link_pace,
        place[up[:, 0]],
        place[down[:, -1]],
    )
    return queues, Hops(link_ids[real := link_ids != NONE], place[giver[real]])


def _joined(
    giver: np.ndarray, taker: np.ndarray, colors: np.ndarray, emptied: np.ndarray
) -> np.ndarray:
    """A number for each queue, which those that these edges join have in common.

    Numbered color by color, the queues that are busy at one time lie close in the host's memory.
    """
    edges = coo_array((np.ones(len(giver), bool), (giver, taker)), (len(colors),) * 2)
    count, run = connected_components(edges, directed=False)
    color, number = np.empty(count, np.int8), np.empty(count, np.int32)
    color[run] = colors + _LATER
    color[run[emptied]] -= _LATER
    number[np.argsort(color, kind="stable")] = np.arange(count)
    return number[run]
