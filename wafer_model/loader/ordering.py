"""The order in which one step's instructions can run, and whether they can block for ever."""

from collections.abc import Iterator, Sequence

from wafer_model.errors import Fault
from wafer_model.loader.wiring import InstructionKey, Transfer
from wafer_model.program.instructions import Recv, Send, Wait
from wafer_model.program.kernel import Kernel


def _waiting(kernels: Sequence[Kernel], keys: list[InstructionKey]) -> Fault:
    lines = []
    for k, index in list(dict.fromkeys(keys))[:8]:
        if isinstance(step := kernels[k].program[index], Send | Recv):
            verb = "receive" if isinstance(step, Recv) else "send"
            lines.append(f"{kernels[k].place_of(index)} waits to {verb} on color {step.color}")
    return Fault("deadlock: " + "; ".join(lines))


def value_order(kernels: Sequence[Kernel], transfers: Sequence[Transfer]) -> list[InstructionKey]:
    """Every instruction once, such that every value is made before it is used."""
    import networkx as nx

    graph = nx.DiGraph()
    for k, kernel in enumerate(kernels):
        nx.add_path(graph, [(k, index) for index in range(len(kernel.program))])
    graph.add_edges_from(t[:2] for t in transfers if t.sender != t.receiver)
    try:
        return list(nx.lexicographical_topological_sort(graph))
    except nx.NetworkXUnfeasible:
        raise _waiting(kernels, [edge[0] for edge in nx.find_cycle(graph)]) from None


def flow_events(kernel: Kernel) -> Iterator[tuple[int, int, bool, bool]]:
    """Where a step starts and awaits its flows: the instruction, that of the flow, whether it is
    the wait, and whether that waits for the flow of the step before."""
    flows = [(i, s) for i, s in enumerate(kernel.program) if isinstance(s, Send | Recv)]
    last = {step.token: index for index, step in flows}
    waits = {s.token: index for index, s in enumerate(kernel.program) if isinstance(s, Wait)}
    in_flight = {t: (index, True) for t, index in last.items() if t and waits.get(t, 0) <= index}
    for index, step in enumerate(kernel.program):
        if isinstance(step, Wait) and step.token in in_flight:
            flow, earlier = in_flight.pop(step.token)
            yield index, flow, True, earlier
        elif isinstance(step, Send | Recv):
            yield index, index, False, False
            if step.token:
                in_flight[step.token] = index, False
            else:
                yield index, index, True, False


def check_liveness(kernels: Sequence[Kernel], transfers: Sequence[Transfer]) -> None:
    """Proves that the kernels run for ever even if no queue holds a word.

    A transfer ends once both its ends have started it, and a kernel goes past a wait once it has
    ended. An edge weighs the steps by which its head trails its tail, so a cycle of weight zero or
    less is a circle of kernels that wait. Collectives need no edges: all of a kernel's PEs start
    them in one order, and those in flight together share no color.
    """
    number = {key: n for n, transfer in enumerate(transfers) for key in transfer[:2]}
    import networkx as nx

    graph, scale = nx.DiGraph(), 6 * len(transfers) + 1

    def follows(tail: object, head: object, steps: int, key: InstructionKey) -> None:
        # Scaled, and one less, so that zero counts as negative.
        graph.add_edge(tail, head, weight=steps * scale - 1, key=key)

    for k, kernel in enumerate(kernels):
        events = list(flow_events(kernel))
        for position, (index, flow, waits, earlier) in enumerate(events):
            node, key, before = (k, index, waits), (k, flow), events[position - 1]
            lead = getattr(kernel.program[flow], "lead", 0)
            follows((k, before[0], before[2]), node, position == 0, key)
            if waits:
                follows(number[key], node, earlier - lead, key)
            else:
                follows(node, number[key], lead, key)
    graph.add_edges_from([("start", event) for event in graph], weight=0)
    if graph and nx.negative_edge_cycle(graph):
        edges = nx.utils.pairwise(nx.find_negative_cycle(graph, "start"))
        raise _waiting(kernels, [graph.edges[edge]["key"] for edge in edges])
