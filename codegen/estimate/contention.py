"""Which transfers share links, and how much they slow one another while both run."""

import itertools
from collections.abc import Set
from typing import TYPE_CHECKING, Any

import numpy as np

from wafer_model import costs
from wafer_model.loader.network import NONE
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.ranges import joined_ranges
from wafer_model.program.instructions import Collective

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def _collective_words(loaded: LoadedPhase) -> list[tuple[np.ndarray, float]]:
    """Each set of lanes along lines, and the words that a step puts on each lane."""
    totals: dict[int, tuple[np.ndarray, float]] = {}
    for k, kernel in enumerate(loaded.kernels):
        for index, channels in loaded.line_lanes[k].items():
            if isinstance(step := kernel.program[index], Collective):
                turns = max(kernel.by_name[name].turns for name in (*step.reads, step.buffer))
                words = (costs.collective_cost(loaded.target, kernel, step).words + 1) * (
                    turns or 1
                )
            else:
                words = int(loaded.shares[k, index].heard.max()) + 1
            words *= kernel.times(index)
            for lanes in channels:
                totals[id(lanes)] = lanes, totals.get(id(lanes), (lanes, 0))[1] + words
    return list(totals.values())


def link_loads(loaded: LoadedPhase) -> "csr_array":
    """loads[transfer, link] in cycles, for the links between routers and the I/O channels.

    After the transfers comes a row for each set of lanes that collectives use.
    """
    # Imported here, since running an artifact needs no SciPy.
    from scipy.sparse import csr_array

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
    for transfer in loaded.transfers:
        bus = transfer.bus
        through = np.append(0, np.cumsum(loaded.sent_words(transfer).ravel()[bus.lanes.senders]))
        low, counts = bounds[bus.network_lanes], np.diff(bounds)[bus.network_lanes]
        edges = joined_ranges(low, counts)
        first = np.repeat(bus.lanes.starts[:-1], counts) + network.first[givers[edges]]
        words = through[first + network.count[givers[edges]]] - through[first]
        rows.append((links[edges], ((words + 1) * pace[edges]).astype(np.float32)))
    for lanes, words in _collective_words(loaded):
        edges = joined_ranges(bounds[lanes], np.diff(bounds)[lanes])
        share = network.count[givers[edges]] / network.lane_senders[network.lane[givers[edges]]]
        rows.append((links[edges], (words * share).astype(np.float32)))
    starts = np.cumsum([0] + [len(found) for found, _ in rows])
    columns, cycles = (np.concatenate([row[i] for row in rows] or [[]]) for i in (0, 1))
    shape = (len(rows), int(links.max(initial=0)) + 1)
    loads = csr_array((cycles, columns.astype(np.int64), starts), shape=shape)
    loads.sum_duplicates()
    return loads


class Contention:
    """`busiest[t]` is the time that transfer t takes of its busiest link. No step can be shorter
    than `link_cycles`, what all transfers together take of the link numbered `link`."""

    def __init__(self, loaded: LoadedPhase, durations: list[float]) -> None:
        every = link_loads(loaded)
        times = np.ones(every.shape[0])  # pyright: ignore[reportOptionalSubscript]
        times[: len(durations)] = list(map(loaded.times, loaded.transfers))
        totals = times @ every
        self.link, self.link_cycles = int(totals.argmax()), float(totals.max())
        loads: Any = every[: len(durations)]
        spans = itertools.pairwise(loads.indptr)
        self.busiest = [float(loads.data[start:stop].max(initial=0)) for start, stop in spans]
        # The share of a transfer's time for which it keeps each link busy.
        loads.data /= np.repeat(np.maximum(durations, self.busiest), np.diff(loads.indptr))
        self._links = _contested(loads.T.tocsr())
        self._links_of: list[list[int]] = [[] for _ in durations]
        self.rivals: list[set[int]] = [set() for _ in durations]
        for number, shares in enumerate(self._links):
            for t in shares:
                self._links_of[t].append(number)
                self.rivals[t] |= shares.keys() - {t}
        self._known: dict[frozenset[int], dict[int, float]] = {}

    def speeds_around(self, changed: int, active: Set[int]) -> dict[int, float]:
        """New speeds, as shares of full speed, for the transfers that a start or an end affects."""
        joined, waiting = set(), [changed]
        while waiting:
            found = (self.rivals[waiting.pop()] & active) - joined
            joined |= found
            waiting += found
        return self.speeds(frozenset(joined | ({changed} & active)))

    def speeds(self, running: frozenset[int]) -> dict[int, float]:
        if running not in self._known:
            self._known[running] = self._fair_speeds(running)
        return self._known[running]

    def _fair_speeds(self, running: frozenset[int]) -> dict[int, float]:
        """All speed up together; those on a link that fills up stay at that speed."""
        numbers = sorted({number for t in running for number in self._links_of[t]})
        links = [{t: x for t, x in self._links[n].items() if t in running} for n in numbers]
        speeds: dict[int, float] = {}
        while links := [link for link in links if len(link) > 1 and link.keys() - speeds.keys()]:
            limits = [
                (1 - sum(x * speeds.get(t, 0) for t, x in link.items()))
                / sum(x for t, x in link.items() if t not in speeds)
                for link in links
            ]
            if (limit := min(limits)) >= 1:
                break
            speeds = dict.fromkeys(links[limits.index(limit)], limit) | speeds
        return dict.fromkeys(running, 1.0) | speeds


def _contested(by_link: "csr_array") -> list[dict[int, float]]:
    """Of the links that the same transfers would overfill, the fullest: its share of each."""
    totals, links = by_link.sum(1), np.arange(by_link.shape[0])  # pyright: ignore[reportOptionalSubscript]
    links = links[totals > 1.001]
    marks = np.random.default_rng(0).integers(1, 2**40, by_link.shape[1])  # pyright: ignore[reportOptionalSubscript]
    users = np.append(0, np.cumsum(marks[by_link.indices]))[by_link.indptr]
    links = links[np.argsort(-totals[links], kind="stable")]
    fullest = links[np.unique(np.diff(users)[links], return_index=True)[1]]
    spans = (slice(by_link.indptr[link], by_link.indptr[link + 1]) for link in fullest)
    return [dict(zip(by_link.indices[s].tolist(), by_link.data[s].tolist())) for s in spans]
