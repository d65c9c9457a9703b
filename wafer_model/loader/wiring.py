"""Pairs each send with the receive that the routes lead it to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wafer_model.errors import Fault
from wafer_model.loader.actions import ABSENT, Action, Stream
from wafer_model.loader.network import NONE, Network
from wafer_model.program.index_maps import Lanes
from wafer_model.program.kernel import Kernel


class Site(NamedTuple):
    """An action of a kernel, both by index."""

    kernel: int
    action: int


class Side(NamedTuple):
    """The PEs at one end of a bus, and their ends in the network."""

    members: np.ndarray
    ends: np.ndarray
    lanes: np.ndarray


@dataclass(frozen=True, eq=False)
class Bus:
    """Lanes that carry one tensor together. Senders are in order of lane and then turn."""

    lanes: Lanes
    network_lanes: np.ndarray
    sender_ends: np.ndarray
    receivers: np.ndarray
    receiver_ends: np.ndarray


class Transfer(NamedTuple):
    sender: Site
    receiver: Site
    bus: Bus


def _side(network: Network, kernel: Kernel, action: Action, stream: Stream, sends: bool) -> Side:
    members = stream.members
    x, y = kernel.coordinates(members)
    table = network.senders if sends else network.receivers
    ends = table.find(x, y, stream.color)
    place, verb = kernel.place_of(action.instruction), "sends" if sends else "listens"
    if (ends == NONE).any():
        first = int(ends.argmin())
        raise Fault(
            f"{place}: PE ({x[first]}, {y[first]}) {verb} on color {stream.color}, "
            "which its router does not connect"
        )
    lanes = network.lane[table.node[ends]]
    used, present = np.unique(lanes, return_counts=True)
    if (present != (network.lane_senders if sends else network.lane_receivers)[used]).any():
        on_lanes = np.flatnonzero(np.isin(network.lane[table.node], used))
        stray = table.place_of(np.setdiff1d(on_lanes, ends)[0])
        raise Fault(f"{place}: its route also waits for the PE at {stray}, which takes no part")
    return Side(members, ends, lanes)


def _bus(network: Network, senders: Side, receivers: Side, grid: tuple[int, int]) -> Bus:
    # Lanes are numbered by their lowest sender, which no router's setting decides.
    found, first, inverse = np.unique(senders.lanes, return_index=True, return_inverse=True)
    number = np.argsort(np.argsort(first))
    order = np.lexsort((network.first[len(network) + senders.ends], number[inverse]))
    starts = np.append(0, np.cumsum(np.bincount(number[inverse])))
    listens = np.full(grid, ABSENT, np.int32)
    listens.ravel()[receivers.members] = number[np.searchsorted(found, receivers.lanes)]
    lanes = Lanes(senders.members[order].astype(np.int32), starts.astype(np.int32), listens)
    by_number = found[np.argsort(number)]
    return Bus(lanes, by_number, senders.ends[order], receivers.members, receivers.ends)


def connect(
    network: Network, kernels: Sequence[Kernel], actions: Sequence[Sequence[Action]]
) -> list[Transfer]:
    """The n-th send on a bus meets the n-th receive on it."""
    uses: dict[bytes, tuple[list[Site], list[Site]]] = defaultdict(lambda: ([], []))
    sides: dict[tuple[bytes, bool], Side] = {}
    known: dict[tuple[int, int, bool, bytes], bytes] = {}
    for k, kernel in enumerate(kernels):
        for a, action in enumerate(actions[k]):
            for sends, stream in ((True, action.send), (False, action.recv)):
                if stream is None:
                    continue
                memo = (k, stream.color, sends, (stream.words != ABSENT).tobytes())
                if memo not in known:
                    side = _side(network, kernel, action, stream, sends)
                    known[memo] = np.unique(side.lanes).tobytes()
                    sides[known[memo], sends] = side
                uses[known[memo]][not sends].append(Site(k, a))

    def place(site: Site) -> str:
        return kernels[site.kernel].place_of(actions[site.kernel][site.action].instruction)

    transfers = []
    for key, (sent, received) in uses.items():
        if len(received) > len(sent):
            raise Fault(f"{place(received[len(sent)])}: waits for words that no kernel sends it")
        if len(sent) > len(received):
            raise Fault(f"{place(sent[len(received)])}: sends words that no kernel receives")
        # A spread sends and receives in one action, so its two ends keep step at any lead.
        if sent != received and len({actions[k][a].lead for k, a in received}) > 1:
            raise Fault(f"{place(received[0])}: the receives that share a route need one lead")
        bus = _bus(network, sides[key, True], sides[key, False], kernels[received[0].kernel].grid)
        transfers += [Transfer(*pair, bus) for pair in zip(sent, received)]
    return transfers
