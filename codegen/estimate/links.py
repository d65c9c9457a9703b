"""The cycles that flows and collectives take of the links between routers, and of I/O channels."""

import functools
from typing import NamedTuple

import numpy as np

from wafer_model import costs
from wafer_model.loader.network import NONE
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import Bus
from wafer_model.program.instructions import Collective
from wafer_model.ranges import joined_ranges


class Load(NamedTuple):
    """Links as `Network.link_ids` numbers them. One may come twice."""

    links: np.ndarray
    cycles: np.ndarray


class _Edges(NamedTuple):
    """For each use of a link by a bus: its pace, and the senders whose words cross it."""

    links: np.ndarray
    pace: np.ndarray
    first: np.ndarray
    stop: np.ndarray

    def load(self, through: np.ndarray, uses: int = 1) -> Load:
        """`through` counts the words before each sender's. Each use ends with a marker."""
        words = through[self.stop] - through[self.first]
        return Load(self.links, ((words + uses) * self.pace).astype(np.float32))


def _collective_words(loaded: LoadedPhase) -> list[tuple[np.ndarray, float]]:
    """Each set of lanes along lines, and the words that a step puts on each lane."""
    totals: dict[int, tuple[np.ndarray, float]] = {}
    for k, kernel in enumerate(loaded.kernels):
        for index, channels in loaded.line_lanes[k].items():
            if isinstance(step := kernel.program[index], Collective):
                turns = max(kernel.by_name[name].turns for name in (*step.reads, step.buffer))
                words = costs.collective_cost(loaded.target, kernel, step).words + 1
                words *= turns or 1
            else:
                words = int(loaded.shares[k, index].heard.max()) + 1
            words *= kernel.times(index)
            for lanes in channels:
                totals[id(lanes)] = lanes, totals.get(id(lanes), (lanes, 0))[1] + words
    return list(totals.values())


def fullest(cycles: np.ndarray, most: int) -> np.ndarray:
    """The places of the `most` largest. A bus loads many links alike, and those are taken at even
    steps: `argpartition` would leave the choice, and so the estimate, to the host's processor."""
    if len(cycles) <= most:
        return np.arange(len(cycles))
    least = np.partition(cycles, -most)[-most]
    above, tied = np.flatnonzero(cycles > least), np.flatnonzero(cycles == least)
    wanted = most - len(above)
    return np.append(above, tied[np.arange(wanted) * len(tied) // wanted])


class LinkLoads:
    """`totals` is what a step takes of each link. A whole wafer's buses have a million links each,
    so they are worked out one at a time. `watched` has the fullest `most` links of each."""

    def __init__(self, loaded: LoadedPhase, most: int = 0) -> None:
        self._loaded, network, target = loaded, loaded.network, loaded.target
        self._by_lane = np.argsort(network.lane[: len(network)], kind="stable").astype(np.int32)
        self._starts = np.append(0, np.bincount(network.lane[: len(network)]).cumsum())
        ends = network.receivers
        out = (ends.x < 0) | (ends.x >= target.width)
        self._outlets = (
            ends.node[out],
            network.link_ids(ends.x[out], ends.y[out], len(network.inputs)),
        )
        self.transfers_on: dict[Bus, list[int]] = {}
        for t, transfer in enumerate(loaded.transfers):
            self.transfers_on.setdefault(transfer.bus, []).append(t)
        self.totals = np.zeros(target.height * (target.width + 2) * 6)
        self.watched = np.zeros(len(self.totals), bool)
        for bus, transfers in self.transfers_on.items():
            times = [loaded.times(loaded.transfers[t]) for t in transfers]
            words = sum(n * self._through(t) for n, t in zip(times, transfers))
            links, cycles = self._edges(bus).load(np.asarray(words), sum(times))
            np.add.at(self.totals, links, cycles.astype(float))
            if most:
                self.watched[links[fullest(cycles, most)]] = True
        for lanes, words in _collective_words(loaded):
            givers, links, _ = self._uses(lanes)
            share = network.count[givers] / network.lane_senders[network.lane[givers]]
            np.add.at(self.totals, links, words * share)

    def _uses(self, lanes: np.ndarray, among: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Each link of these lanes, with the node or sender that feeds it, and its pace."""
        network = self._loaded.network
        nodes = self._by_lane[joined_ranges(self._starts[lanes], np.diff(self._starts)[lanes])]
        leaves = np.isin(network.lane[self._outlets[0]], lanes)
        entries = network.link_ids(network.x[nodes], network.y[nodes], 0)
        givers, links = [], []
        for slot in range(1, len(network.inputs)):
            feeding = network.inputs[slot].take(nodes)
            fed = np.flatnonzero(feeding != NONE)
            givers.append(feeding[fed])
            links.append(entries[fed] + slot)
        inner = sum(map(len, links))
        givers = np.concatenate([*givers, self._outlets[0][leaves]])
        links = np.concatenate([*links, self._outlets[1][leaves]])
        slow = givers >= len(network)
        slow[inner:] = True
        kept = slice(None) if among is None else np.flatnonzero(among[links])
        pace = np.where(slow[kept], self._loaded.target.io_cycles_per_word, 1)
        return givers[kept], links[kept], pace

    def _edges(self, bus: Bus, among: np.ndarray | None = None) -> _Edges:
        network = self._loaded.network
        givers, links, pace = self._uses(bus.network_lanes, among)
        before = np.zeros(len(network.lane_senders), np.int32)
        before[bus.network_lanes] = bus.lanes.starts[:-1]
        first = before[network.lane[givers]] + network.first[givers]
        return _Edges(links, pace, first, first + network.count[givers])

    def _through(self, t: int) -> np.ndarray:
        transfer = self._loaded.transfers[t]
        words = self._loaded.sent_words(transfer).ravel()[transfer.bus.lanes.senders]
        return np.append(0, np.cumsum(words))

    def of_transfers(self, among: np.ndarray) -> list[Load]:
        """What one run of each transfer takes of the links that are marked."""
        edges = functools.cache(lambda bus: self._edges(bus, among))
        return [edges(x.bus).load(self._through(t)) for t, x in enumerate(self._loaded.transfers)]
