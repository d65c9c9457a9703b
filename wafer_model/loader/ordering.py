"""The order in which one step's instructions can run, and whether they can block for ever."""

from collections.abc import Sequence

import networkx as nx

from wafer_model.errors import Fault
from wafer_model.loader.actions import Action
from wafer_model.loader.wiring import Site, Transfer
from wafer_model.program.kernel import Kernel


def _waiting(
    kernels: Sequence[Kernel], actions: Sequence[Sequence[Action]], sites: list[Site]
) -> Fault:
    lines = []
    for k, a in list(dict.fromkeys(sites))[:8]:
        action = actions[k][a]
        if stream := action.recv or action.send:
            verb = "receive" if action.recv else "send"
            place = kernels[k].place_of(action.instruction)
            lines.append(f"{place} waits to {verb} on color {stream.color}")
    return Fault("deadlock: " + "; ".join(lines))


def value_order(
    kernels: Sequence[Kernel], actions: Sequence[Sequence[Action]], transfers: Sequence[Transfer]
) -> list[tuple[int, int]]:
    """(kernel, instruction) pairs such that every value is made before it is used."""
    graph = nx.DiGraph()
    for k, kernel in enumerate(kernels):
        nx.add_path(graph, [(k, index) for index in range(len(kernel.program))])
    sites = {}
    for transfer in transfers:
        sender, receiver = ((k, actions[k][a].instruction) for k, a in transfer[:2])
        sites[receiver] = transfer.receiver
        if sender != receiver:
            graph.add_edge(sender, receiver)
    try:
        return list(nx.lexicographical_topological_sort(graph))
    except nx.NetworkXUnfeasible:
        cycle = [sites[edge[0]] for edge in nx.find_cycle(graph) if edge[0] in sites]
        raise _waiting(kernels, actions, cycle) from None


def check_liveness(
    kernels: Sequence[Kernel], actions: Sequence[Sequence[Action]], transfers: Sequence[Transfer]
) -> None:
    """Proves that the kernels run for ever even if no queue holds a word.

    Each transfer is an event that both its ends wait for. An edge weighs the steps by which its
    head trails its tail, so a cycle of weight zero or less is a circle of kernels that wait.
    """
    events: dict[Site, tuple[int, int]] = {}
    for event, (sender, receiver, _) in enumerate(transfers):
        events[sender] = (event, 0)
        events[receiver] = (event, actions[receiver.kernel][receiver.action].lead)
    graph = nx.DiGraph()
    scale = 2 * len(events) + 1
    for k, steps in enumerate(actions):
        sites = [site for a in range(len(steps)) if (site := Site(k, a)) in events]
        for position, site in enumerate(sites):
            (before, lead_before), (after, lead) = events[sites[position - 1]], events[site]
            # Scaled, and one less, so that zero counts as negative.
            weight = (lead - lead_before + (position == 0)) * scale - 1
            if weight < graph.get_edge_data(before, after, {"weight": weight + 1})["weight"]:
                graph.add_edge(before, after, weight=weight, site=sites[position - 1])
    graph.add_edges_from([("start", event) for event in graph], weight=0)
    if graph and nx.negative_edge_cycle(graph):
        cycle = nx.find_negative_cycle(graph, "start")
        raise _waiting(
            kernels, actions, [graph.edges[edge]["site"] for edge in nx.utils.pairwise(cycle)]
        )
