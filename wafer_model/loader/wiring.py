"""Pairs each send with the receive that the routes lead it to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wafer_model.errors import Fault
from wafer_model.loader.network import NONE, Network
from wafer_model.loader.streams import send_of
from wafer_model.program.collectives import ABSENT
from wafer_model.program.index_maps import Lanes
from wafer_model.program.instructions import Recv
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import AXES, axes_of

# An instruction of a kernel, both by index.
InstructionKey = tuple[int, int]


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
    receiver_ends: np.ndarray

    @property
    def merges(self) -> bool:
        return len(self.sender_ends) > self.lanes.size


class Transfer(NamedTuple):
    sender: InstructionKey
    receiver: InstructionKey
    bus: Bus


def connected_ends(
    network: Network, place: str, x: np.ndarray, y: np.ndarray, color: np.ndarray | int, sends: bool
) -> np.ndarray:
    """The network's ends of the PEs that send, or listen, on a color."""
    x, y, color = np.broadcast_arrays(x, y, color)
    ends = (network.senders if sends else network.receivers).find(x, y, color)
    if (ends == NONE).any():
        first, verb = int(ends.argmin()), "sends" if sends else "listens"
        raise Fault(
            f"{place}: PE ({x.flat[first]}, {y.flat[first]}) {verb} on color {color.flat[first]}, "
            "which its router does not connect"
        )
    return ends


def _side(
    network: Network, kernel: Kernel, index: int, color: int, axes: frozenset[str], sends: bool
) -> Side:
    """Those take part that are first on each axis other than `axes`."""
    height, width = (n if axis in axes else 1 for n, axis in zip(kernel.grid, "yx"))
    members = (np.arange(height)[:, None] * kernel.width + np.arange(width)).ravel()
    place, table = kernel.place_of(index), network.senders if sends else network.receivers
    ends = connected_ends(network, place, *kernel.coordinates(members), color, sends)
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
    return Bus(lanes, found[np.argsort(number)], senders.ends[order], receivers.ends)


def connect(network: Network, kernels: Sequence[Kernel]) -> list[Transfer]:
    """The n-th send on a bus meets the n-th receive on it."""
    uses: dict[bytes, tuple[list[InstructionKey], list[InstructionKey]]] = defaultdict(
        lambda: ([], [])
    )
    sides: dict[tuple[bytes, bool], Side] = {}
    known: dict[tuple[int, int, frozenset[str], bool], bytes] = {}

    def use(k: int, index: int, color: int, axes: frozenset[str], sends: bool) -> None:
        if (memo := (k, color, axes, sends)) not in known:
            side = _side(network, kernels[k], index, color, axes, sends)
            known[memo] = np.unique(side.lanes).tobytes()
            sides[known[memo], sends] = side
        uses[known[memo]][not sends].append((k, index))

    for k, kernel in enumerate(kernels):
        for index, step in enumerate(kernel.program):
            if send := send_of(step):
                axes = AXES if send.everyone else axes_of(kernel.by_name[send.buffer].layout)
                use(k, index, send.color, frozenset(axes), True)
            if isinstance(step, Recv):
                use(k, index, step.color, frozenset(AXES), False)

    def place(key: InstructionKey) -> str:
        return kernels[key[0]].place_of(key[1])

    transfers = []
    for key, (sent, received) in uses.items():
        if len(received) > len(sent):
            raise Fault(f"{place(received[len(sent)])}: waits for words that no kernel sends it")
        if len(sent) > len(received):
            raise Fault(f"{place(sent[len(received)])}: sends words that no kernel receives")
        if len({getattr(kernels[k].program[index], "lead", 0) for k, index in received}) > 1:
            raise Fault(
                f"{place(received[0])}: the receives that share a route need one prefetch depth"
            )
        bus = _bus(network, sides[key, True], sides[key, False], kernels[received[0][0]].grid)
        transfers += [Transfer(*pair, bus) for pair in zip(sent, received)]
    return transfers
