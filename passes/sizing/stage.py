"""Ops that would share a rectangle, and what can be said of them before any is tiled."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import networkx as nx

from passes.analysis.graph import COPY, Edge, Node, repeated_for
from passes.sizing.roles import feature_loops
from passes.sizing.sharding import Shunned
from wafer_model import isa
from wafer_model.target import Target

# A copy in another layout is kept for a user that comes within this many ops of the last.
REUSE_DISTANCE = 32
_MOST_STRETCHES, _USUAL_STRETCHES = 128, (4, 16)


def most_kept_bytes(target: Target) -> int:
    """An all-gathered tile of at most this size is kept for later users."""
    return target.sram_bytes // 32


def operation_or_copy(node: Node) -> isa.Operation:
    return node.operation or COPY


def is_pointwise(node: Node) -> bool:
    """Whether any layout suits it as well as any other."""
    return isinstance(operation_or_copy(node), isa.Elementwise | isa.Broadcast | isa.Iota)


def may_wait(node: Node) -> bool:
    """Whether it can leave its layout to a user. A cache lies as its readers want it."""
    if node.is_update or node.is_last:
        return False
    if isinstance(node.operation, isa.Scatter):
        return bool(node.overwrites and node.overwrites.is_state)
    return is_pointwise(node) or node.is_stack_access


def stays_put(node: Node, edge: Edge) -> bool:
    """Whether an operand must not be all-gathered: a stack, or what is written in place."""
    stack = node.is_stack_access and edge is node.edges[0]
    return stack or edge.root is node.overwrites or node.is_last or node.is_carry


def in_step(node: Node, edge: Edge) -> bool:
    """Whether a node and this operand want one layout."""
    follows = (is_pointwise(node) and not node.is_carry) or edge.root is node.overwrites
    return follows and not edge.views and edge.spec.shape == node.spec.shape


@functools.lru_cache(maxsize=4096)
def _cycles(operation: isa.Operation, shapes: tuple[isa.Shape, ...], target: Target) -> float:
    return float(operation.cycles(target, shapes[:-1], shapes[-1]))


def work_of(node: Node, target: Target) -> float:
    """Its cycles on one PE."""
    shapes = (*(edge.spec.shape for edge in node.edges), node.spec.shape)
    if node.overwrites and isinstance(node.operation, isa.Scatter):
        return node.times * float(node.operation.cycles_in_place(target, shapes))
    free = node.is_state or node.is_carry
    return 0 if free else node.times * _cycles(operation_or_copy(node), shapes, target)


class Stage:
    def __init__(self, nodes: Sequence[Node], target: Target) -> None:
        self.nodes, self.target = sorted(nodes, key=lambda node: node.position), target
        self.inside = {node: number for number, node in enumerate(self.nodes)}
        self.repeated = repeated_for(self.nodes)
        self.work = sum(work_of(node, target) for node in self.nodes)
        roots = {edge.root for node in self.nodes for edge in node.edges if edge.root.is_constant}
        self.weight_bytes = sum(n.spec.nbytes for n in roots | {n for n in nodes if n.is_state})

    @functools.cached_property
    def family(self) -> dict[Node, Node]:
        """For each node, one of those that pointwise ops tie to the same layout."""
        ties = nx.utils.UnionFind(self.nodes)
        for node in self.nodes:
            tied = [e.root for e in node.edges if in_step(node, e) and e.root in self.inside]
            ties.union(
                node,
                *tied,
                *([node.partner] if node.partner in self.inside and node.partner else []),
            )
        return {node: ties[node] for node in self.nodes}

    @functools.cached_property
    def family_cycles(self) -> dict[Node, float]:
        """What each element of a tile costs in a family's pointwise ops."""
        cycles: dict[Node, float] = defaultdict(float)
        for node in filter(is_pointwise, self.nodes):
            size = max(node.spec.size, 1)
            cycles[self.family[node]] += (
                max(work_of(node, self.target) / node.times - self.target.issue_cycles, 0) / size
            )
        return cycles

    @functools.cached_property
    def shunned(self) -> dict[Node, Shunned]:
        """The loops that x should not cut, and those that y should not."""
        found = {}
        for node, features in feature_loops(self.nodes).items():
            others = [n for n, size in enumerate(node.rule.loops) if n not in features and size > 1]
            both = features and others and (node.activation or node.is_carry)
            found[node] = (tuple(others), tuple(sorted(features))) if both else ((), ())
        return found

    def stretch_counts(self) -> list[int]:
        """The short dimensions of its longest ops, such as the batch and the heads."""
        cycles: Counter[int] = Counter()
        for node in self.nodes:
            short = {size for size in node.rule.loops if 1 < size <= _MOST_STRETCHES}
            cycles.update(dict.fromkeys(short, round(work_of(node, self.target))))
        return sorted({*(size for size, _ in cycles.most_common(3)), *_USUAL_STRETCHES})

    def rivals(self, root: Node) -> int:
        """How many other groups also receive a value that comes from elsewhere."""
        if root in self.inside or not root.site:
            return 0
        groups = {user.site.group for user in root.users if user.site and user not in self.inside}
        return len(groups - {root.site.group})

    def last_use(self, root: Node, start: int = 0, gap: float = math.inf) -> int:
        """The last user here in a run of uses from `start`, each at most `gap` after another."""
        for first, last in sorted(root.needed_by(x) for x in root.users if x in self.inside):
            start = max(start, last) if first <= start + gap else start
        return start

    @functools.cached_property
    def signature(self) -> tuple[Any, ...]:
        """All that its tiling depends on, so that repeated layers are tiled once."""
        numbers = dict(self.inside)

        def use(node: Node, edge: Edge) -> tuple[Any, ...]:
            root = edge.root
            kind = type(root.op), root.spec, root.repeated, root.activation
            far = node.position - root.position > REUSE_DISTANCE and root in self.inside
            how = edge.views, root.narrowed_for(node), root.streams_to(node), far, self.rivals(root)
            return numbers.setdefault(root, len(numbers)), kind, how

        def leaving(node: Node) -> tuple[Any, ...]:
            others = (user for user in node.users if user not in self.inside)
            return tuple((user.is_output, node.narrowed_for(user)) for user in others)

        return tuple(
            (
                n.operation or type(n.op),
                n.spec,
                bool(n.overwrites),
                tuple(use(n, e) for e in n.edges),
                leaving(n),
            )
            for n in self.nodes
        )
