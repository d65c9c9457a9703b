"""What the target's routers and queues allow. docs/using/targets.md lists the rules."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wafer_model.errors import Fault
from wafer_model.loader.checks.overlap import Overlap
from wafer_model.loader.network import Network
from wafer_model.program.kernel import Kernel
from wafer_model.target import Target

RELAY_NEEDS = ("microthreads", "input_queues", "output_queues")


class Relays(NamedTuple):
    """The routers whose core passes a lane's words on to another color, and those lanes."""

    x: np.ndarray
    y: np.ndarray
    lanes: np.ndarray

    def within(self, kernel: Kernel) -> "Relays":
        x, y = self.x - kernel.x, self.y - kernel.y
        inside = (x >= 0) & (x < kernel.width) & (y >= 0) & (y < kernel.height)
        return Relays(x[inside], y[inside], self.lanes[inside])

    def most_on_a_pe(self, chosen: np.ndarray | slice = slice(None)) -> int:
        places = (self.y.astype(np.int64) << 16) + self.x
        return int(np.unique(places[chosen], return_counts=True)[1].max(initial=0))


def unrelayed_swaps(network: Network, target: Target) -> np.ndarray:
    """The routers that change a color though the target's cannot."""
    swaps = (network.color != network.out_color) & ~network.relay
    return np.flatnonzero(swaps & (not target.color_swap))


def fixed_merges(network: Network, target: Target) -> np.ndarray:
    merges = np.flatnonzero(network.fan_in > 1)
    return merges[np.isin(network.color[merges], target.fixed_colors)]


def check_routers(network: Network) -> Relays:
    target = network.target
    swaps, fixed = unrelayed_swaps(network, target), fixed_merges(network, target)
    network.refuse(swaps, f"routers of a {target.name} cannot swap colors. Have its core relay")
    network.refuse(fixed, f"merges on a color that a {target.name} cannot switch")
    nodes = np.flatnonzero(network.relay)
    relays = Relays(network.x[nodes], network.y[nodes], network.lane[nodes])
    if (most := relays.most_on_a_pe()) > min(getattr(target, name) for name in RELAY_NEEDS):
        raise Fault(f"a PE relays {most} lanes, which is more than it has queues for")
    return relays


class QueueUse(NamedTuple):
    """The most of each of `Needs` at once. With more colors than queues, a kernel `rebinds`."""

    most: Counter[str]
    rebinds: bool


def needs_at_once(
    overlap: Overlap, relays: Relays, running: Mapping[int, np.ndarray]
) -> Iterator[tuple[int, Counter[str]]]:
    """What each set of transfers needs with its relays, and the instruction that starts its last.

    `running` marks the relays that run only with an instruction. The others always run.
    """
    always = ~np.logical_or.reduce([np.zeros(len(relays.x), bool), *running.values()])
    known: dict[bytes, Counter[str]] = {}
    for indices, last in overlap.together.items():
        active = np.logical_or.reduce([always, *(running[i] for i in indices & running.keys())])
        if (key := active.tobytes()) not in known:
            known[key] = Counter(dict.fromkeys(RELAY_NEEDS, relays.most_on_a_pe(active)))
        yield last, overlap.needs(indices) + known[key]


def check_queues(
    kernel: Kernel,
    target: Target,
    overlap: Overlap,
    relays: Relays,
    own_lanes: Mapping[int, Sequence[np.ndarray]],
) -> QueueUse:
    """`own_lanes` are those of each instruction that stay within the kernel."""
    relays, running, most = relays.within(kernel), {}, Counter[str]()
    for index, found in own_lanes.items() if len(relays.x) else ():
        running[index] = np.isin(relays.lanes, np.concatenate(found))
    for last, needs in needs_at_once(overlap, relays, running):
        most |= needs
        for name, count in most.items():
            if count > getattr(target, name):
                raise Fault(
                    f"{kernel.place_of(last)}: needs {count} {name.replace('_', ' ')} at once, and "
                    f"a PE has {getattr(target, name)}"
                )
    usages, relaying = overlap.usages.values(), relays.most_on_a_pe()
    heard, sent = (frozenset().union(*(usage[side] for usage in usages)) for side in (2, 1))
    spare = min(target.input_queues - len(heard), target.output_queues - len(sent))
    return QueueUse(most, relaying > spare)
