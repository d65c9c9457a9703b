"""Passes small tensors on through other kernels, where one kernel has too many partners.

In training, a gradient's norm or a learning rate joins one kernel to all others. Each partner
would take a color there, so such a tensor follows flows that exist anyway.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import networkx as nx

from passes.routing.demands import Demand, partner_counts
from passes.routing.quotas import Pair
from wafer_model.program.instructions import Instruction, Recv, Send
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.target import Target

_MOST_WORDS = 64
# A kernel may give this share of the colors to its partners before it sheds any.
_PARTNER_SHARE = 1 / 3


def _shed(demands: Sequence[Demand], target: Target) -> dict[Pair, list[str]]:
    """The pairs of kernels that lose their bus, and the kernels on the way between each."""
    sizes: dict[Pair, list[int]] = defaultdict(list)
    for demand in demands:
        if not demand.with_host and demand.source is not demand.sink:
            sizes[demand.pair].append(demand.sent.spec.size)
    graph = nx.DiGraph()
    for pair, words in sizes.items():
        # A bus that already carries a small tensor is likely to suit another.
        graph.add_edge(*pair, weight=1 if min(words) <= _MOST_WORDS else 2)
    partners = partner_counts(demands)
    small, shed = [pair for pair, words in sizes.items() if max(words) <= _MOST_WORDS], []
    for pair in sorted(small, key=lambda pair: -sum(partners[name] for name in pair)):
        if max(partners[name] for name in pair) > _PARTNER_SHARE * target.colors:
            graph.remove_edge(*pair)
            if nx.has_path(graph, *pair):
                shed.append(pair)
                partners.subtract(pair)
            else:
                graph.add_edge(*pair, weight=1)
    return {pair: nx.dijkstra_path(graph, *pair) for pair in shed}


def _flows(kernel: Kernel) -> list[tuple[int, str]]:
    steps = enumerate(kernel.program)
    return [(index, step.flow) for index, step in steps if isinstance(step, Send | Recv)]


def _flow_order(kernels: Sequence[Kernel]) -> dict[str, int]:
    """One order of all transfers that every kernel keeps to; that of their names if possible."""
    graph = nx.DiGraph()
    for kernel in kernels:
        if not kernel.on_host:
            nx.add_path(graph, [flow for _, flow in _flows(kernel)])
    order = nx.lexicographical_topological_sort(graph, key=lambda flow: (len(flow), flow))
    return {flow: rank for rank, flow in enumerate(order)}


def with_forwarding(
    kernels: Sequence[Kernel], demands: Sequence[Demand], target: Target
) -> list[Kernel]:
    """Every leg of a relay takes the transfer's place in the common order, so none deadlocks."""
    if not (ways := _shed(demands, target)):
        return list(kernels)
    ranks, last_legs = _flow_order(kernels), {}
    relayed: dict[str, list[tuple[int, Buffer, Recv, Send]]] = defaultdict(list)
    for demand in sorted(demands, key=lambda demand: ranks.get(demand.recv.flow, 0)):
        if way := ways.get(demand.pair):
            flow, spec = demand.recv.flow, demand.sent.spec
            legs = [flow, *(f"{flow}.{leg}" for leg in range(1, len(way) - 1))]
            last_legs[flow], buffer = legs[-1], Buffer(f"relay.{flow}", spec.shape, spec.dtype)
            for name, (arriving, leaving) in zip(way[1:], pairwise(legs)):
                steps = Recv(buffer.name, flow=arriving), Send(buffer.name, flow=leaving)
                relayed[name].append((ranks[flow], buffer, *steps))

    def rewritten(kernel: Kernel) -> Kernel:
        flows, added = _flows(kernel), relayed[kernel.name]
        own_ranks = [ranks[flow] for _, flow in flows]
        places = [*(index for index, _ in flows), len(kernel.program)]
        program: list[Instruction] = [
            replace(step, flow=last_legs.get(step.flow, step.flow))
            if isinstance(step, Recv)
            else step
            for step in kernel.program
        ]
        for rank, _, *steps in reversed(added):
            place = places[bisect.bisect(own_ranks, rank)]
            program[place:place] = steps
        return kernel.with_contents([*kernel.buffers, *(entry[1] for entry in added)], program)

    return [kernel if kernel.on_host else rewritten(kernel) for kernel in kernels]
