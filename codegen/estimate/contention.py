"""Which transfers share links, and how much they slow one another while both run."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from wafer_model.network import NONE
from wafer_model.phase import LoadedPhase


class Contention(NamedTuple):
    """`busiest[t]` is the time that transfer t takes of its busiest link. While t and u both run,
    t needs 1 + rivals[t][u] cycles for each that it would alone."""

    busiest: list[float]
    rivals: list[dict[int, float]]


def link_loads(loaded: LoadedPhase) -> sparse.csr_array:
    """loads[transfer, link] in cycles, for the links between routers and the I/O channels."""
    network, target = loaded.network, loaded.target
    slots, nodes = np.nonzero(network.inputs[1:] != NONE)
    givers = network.inputs[1:][slots, nodes]
    links = network.link_ids(network.x[nodes], network.y[nodes], slots + 1)
    out = (network.receivers.x < 0) | (network.receivers.x >= target.width)
    pace = np.append(givers >= len(network), np.ones(out.sum(), bool))
    pace = np.where(pace, target.io_cycles_per_word, 1)
    givers = np.append(givers, network.receivers.node[out])
    links = np.append(links, network.receiver_links()[out])
    order = np.argsort(network.lane[givers], kind="stable")
    givers, links, pace = givers[order], links[order], pace[order]
    bounds = np.searchsorted(network.lane[givers], np.arange(len(network.lane_senders) + 1))
    rows = []
    for sender, _, bus in loaded.transfers:
        stream = loaded.actions[sender.kernel][sender.action].send
        assert stream is not None
        through = np.append(0, np.cumsum(stream.words.ravel()[bus.lanes.senders]))
        low, counts = bounds[bus.network_lanes], np.diff(bounds)[bus.network_lanes]
        edges = np.arange(counts.sum()) + np.repeat(low - np.cumsum(counts) + counts, counts)
        first = np.repeat(bus.lanes.starts[:-1], counts) + network.first[givers[edges]]
        words = through[first + network.count[givers[edges]]] - through[first]
        rows.append((links[edges], ((words + 1) * pace[edges]).astype(np.float32)))
    starts = np.cumsum([0] + [len(found) for found, _ in rows])
    columns, cycles = (np.concatenate([row[i] for row in rows] or [[]]) for i in (0, 1))
    shape = (len(rows), int(links.max(initial=0)) + 1)
    loads = sparse.csr_array((cycles, columns.astype(np.int64), starts), shape=shape)
    loads.sum_duplicates()
    return loads


def find_contention(loaded: LoadedPhase, durations: list[float]) -> Contention:
    loads = link_loads(loaded)
    spans = list(zip(loads.indptr, loads.indptr[1:]))
    busiest = [float(loads.data[start:stop].max(initial=0)) for start, stop in spans]
    # The share of a transfer's time for which it keeps each link busy.
    shares = loads.data / np.repeat(np.maximum(durations, busiest), np.diff(loads.indptr))
    by_link = sparse.csr_array((shares, loads.indices, loads.indptr), shape=loads.shape).T.tocsr()
    rivals: list[dict[int, float]] = []
    for t, (start, stop) in enumerate(spans):
        others = by_link[loads.indices[start:stop]]
        worst = np.zeros(len(spans))
        np.maximum.at(
            worst,
            others.indices,
            others.data * np.repeat(shares[start:stop], np.diff(others.indptr)),
        )
        worst[t] = 0
        rivals.append({int(u): float(worst[u]) for u in np.flatnonzero(worst)})
    return Contention(busiest, rivals)
