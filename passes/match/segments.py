"""The groups of a decoding step: runs of ops, cut where the least has to cross."""

import itertools

import numpy as np

from passes.analysis.graph import Node

# A cut may carry this many times the elements of the narrowest.
_SLACK = 1.25


def _crossing(fed: list[Node]) -> np.ndarray:
    """After each node: the elements that are made by then, and used later."""
    number, steps = {node: n for n, node in enumerate(fed)}, np.zeros(len(fed) + 1)
    for n, node in enumerate(fed):
        steps[n] += node.spec.size
        steps[max((number.get(user, n) for user in node.users), default=n)] -= node.spec.size
    return np.cumsum(steps)


def _cuts(fed: list[Node], heavy: list[int], most_ops: int) -> set[int]:
    """At most one between two heavy ops. In a transformer, they fall on the residual stream."""
    crossing = _crossing(fed)
    places = [a + int(crossing[a:b].argmin()) for a, b in itertools.pairwise(heavy)]
    narrow = _SLACK * min(crossing[places[1:-1] or places], default=0)
    cuts = [-1]
    for place in places:
        if crossing[place] <= narrow or place - cuts[-1] > most_ops:
            cuts.append(place)
    return set(cuts)


def segments(nodes: list[Node], heavy: set[Node], most_ops: int) -> list[list[Node]]:
    """What follows from no input, such as a cache or a mask, goes with its first user."""
    reached: dict[Node, None] = {}
    for node in nodes:
        if node.is_input or any(edge.root in reached for edge in node.edges):
            reached[node] = None
    fed = [node for node in reached if node.needs_site and not node.is_update]
    cuts = _cuts(fed, [n for n, node in enumerate(fed) if node in heavy], most_ops)
    group_of = dict(zip(fed, itertools.accumulate((n in cuts for n in range(len(fed))), initial=0)))
    for node in reversed(nodes):
        if node.needs_site and not node.is_update and node not in group_of:
            group_of[node] = min((group_of[x] for x in node.users if x in group_of), default=0)
    groups: list[list[Node]] = [[] for _ in cuts]
    for node in nodes:
        if node.needs_site:
            groups[group_of[node.partner if node.is_update and node.partner else node]].append(node)
    return groups
