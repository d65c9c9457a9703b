"""Proves that the routes of each collective join just the PEs that it expects, in order."""

import numpy as np

from wafer_model.errors import Fault
from wafer_model.loader.network import Network
from wafer_model.loader.wiring import connected_ends
from wafer_model.program.collectives import ABSENT, Channel, channels, line_work
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import Axis, across


def _traced(
    network: Network, kernel: Kernel, place: str, axis: Axis, channel: Channel
) -> np.ndarray:
    """The network's lanes for a channel, on every line."""
    lines, found = np.arange(kernel.grid.length(across(axis)))[:, None], []
    for sends, numbers, colors in ((True, *channel[::2]), (False, *channel[1::2])):
        positions = np.flatnonzero(numbers != ABSENT)
        x, y = (positions, lines) if axis == "x" else (lines, positions)
        ends = connected_ends(network, place, kernel.x + x, kernel.y + y, colors[positions], sends)
        table = network.senders if sends else network.receivers
        _, first, which, counts = np.unique(numbers[positions], True, True, True)
        lanes = network.lane[table.node[ends]]
        found.append(lanes[:, first])
        totals = network.lane_senders if sends else network.lane_receivers
        sound = (lanes == found[0][:, which]).all() and (totals[found[0]] == counts).all()
        if sends:
            turns = np.arange(len(positions)) - first[which]
            sound = sound and (network.first[len(network) + ends] == turns).all()
        if not sound:
            raise Fault(f"{place}: the routes join other PEs, or in another order, than it expects")
    return found[0].ravel()


def trace_collectives(network: Network, kernel: Kernel) -> dict[int, list[np.ndarray]]:
    """For each instruction that works along lines, the lanes of each of its channels."""
    known: dict[tuple[Axis, bytes], np.ndarray] = {}
    traced: dict[int, list[np.ndarray]] = {}
    for index, step in enumerate(kernel.program):
        if work := line_work(step):
            for channel in channels(work, kernel.grid.length(work.axis)):
                if (key := (work.axis, np.array(channel).tobytes())) not in known:
                    known[key] = _traced(
                        network, kernel, kernel.place_of(index), work.axis, channel
                    )
                traced.setdefault(index, []).append(known[key])
    return traced
