"""Gives the dimensions of a transformer's activations their places on a lone kernel.

Samples take the stretches along y and positions the PEs within one. Features lie along x, or heads
take its stretches and a head's features, or its keys, the PEs within one. Every op then finds its
operands in place or an all-gather away, which the greedy tiler reaches only by luck.

A chunk of the queries may be too short for a stretch along y. It can lie along x instead, and the
keys then stay where their positions are.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from passes.analysis.graph import Node
from passes.sizing.candidates import loops_of
from passes.sizing.dimensions import loop_classes
from passes.sizing.policy import MemoryPlan, Policy
from passes.sizing.rectangles import Rectangles, Size, stretched
from passes.sizing.roles import feature_loops
from passes.sizing.sharding import NONE, SLOT_ORDER, Sharding
from passes.sizing.stage import Stage, is_pointwise, work_of
from passes.sizing.tiler import Tiler
from wafer_model import isa
from wafer_model.isa.operation import ceil_div

# So many ways to cut each axis into stretches are priced in full.
_COUNTS = 4
# So short an axis stays whole where it is sliced, as that of queries, keys and values is.
_FEW = 16


class Roles(NamedTuple):
    """An op's loops. Features come longest first, and positions in the order of the result.
    `query` is a position that lies along x."""

    sample: int
    positions: list[int]
    head: int
    features: list[int]
    query: int = NONE

    def among(self, loops: Sequence[int]) -> "Roles":
        sample, head, query = (
            x if x in loops else NONE for x in (self.sample, self.head, self.query)
        )
        positions, features = (
            [x for x in each if x in loops] for each in (self.positions, self.features)
        )
        return Roles(sample, positions, head, features, query)

    @property
    def beside_query(self) -> int:
        """What takes the query's place along y: the keys, or else a head's features."""
        return next(x for x in (*self.positions, *self.features, NONE) if x != self.query)

    @property
    def are_placed(self) -> bool:
        """Without features or without tokens, a tensor is small, and lies as its users like."""
        tokens = self.sample != NONE or self.positions
        return bool(tokens and (self.head != NONE or self.features))


def _shared(node: Node) -> set[int]:
    """The loops of a product of two activations that all three tensors have."""
    if not (isinstance(node.operation, isa.Contract) and node.activation):
        return set()
    return set.intersection(*(set(loops_of(x)) for x in (*node.rule.operands, node.rule.result)))


def ways_to_place(stage: Stage) -> list[dict[Node, Roles]]:
    """None without attention, and two if its queries come in chunks."""
    classes, whole = loop_classes(stage)
    if not (roles := _roles_of(stage, classes, whole)):
        return []
    queries = set()
    for node, (_, positions, head, *_) in roles.items():
        if isinstance(node.operation, isa.Contract) and head != NONE and len(positions) == 2:
            short, long = sorted(positions, key=node.rule.loops.__getitem__)
            if node.rule.loops[short] < node.rule.loops[long]:
                queries.add(classes[node, short])
    turned = dict(roles)
    for node, own in roles.items():
        for loop in own.positions * (own.head != NONE):
            if classes[node, loop] in queries:
                turned[node] = own._replace(query=loop)
    return [roles, turned][: 1 + bool(queries)]


def _roles_of(
    stage: Stage, classes: dict[tuple[Node, int], Hashable], whole: set[Hashable]
) -> dict[Node, Roles]:
    """Attention tells: it shares samples and heads, and only heads are features."""
    features = feature_loops(stage.nodes)
    is_feature = {name for (node, loop), name in classes.items() if loop in features[node]}
    shared = {classes.get((node, loop)) for node in stage.nodes for loop in _shared(node)}
    stacks = ((n, n.rule.operands[0][:1]) for n in stage.nodes if n.is_stack_access)
    whole = {x for (n, loop), x in classes.items() if x in whole and n.rule.loops[loop] <= _FEW}
    whole |= {classes.get((n, loop)) for n, access in stacks for loop in loops_of(access)}
    classes = {
        (node, loop): name
        for (node, loop), name in classes.items()
        if (name in shared or name not in whole) and loop not in node.rule.ordered
    }
    found: dict[Node, Roles] = {}
    for node in stage.nodes if shared & is_feature else ():
        order = dict.fromkeys([*loops_of(node.rule.result), *range(len(node.rule.loops))])
        names: dict[int, Hashable] = {n: classes[node, n] for n in order if (node, n) in classes}
        (positions, samples), (others, heads) = (
            [
                [n for n, x in names.items() if (x in is_feature, x in shared) == (kind, both)]
                for both in (False, True)
            ]
            for kind in (False, True)
        )
        if isinstance(node.operation, isa.Gather | isa.Scatter) and not node.is_stack_access:
            positions = [x for x in positions if x in loops_of(node.rule.operands[1])]
        if others and not (samples or heads) and len(positions) > 1:
            # A chunk of the samples is an axis of its own.
            samples = [positions.pop(0)]
        others = sorted(others + heads[1:], key=lambda loop: -node.rule.loops[loop])
        found[node] = Roles([*samples, NONE][0], positions, [*heads, NONE][0], others)
    return found


def _best_counts(work: Counter[tuple[int, int]], side: int) -> list[int]:
    """Of stretches. `work` is by the sizes of the outer and the inner dimension, 0 for none."""
    counts = np.arange(1, side + 1)
    lengths, cycles = side // counts, np.zeros(side)
    for (outer, inner), each in work.items():
        tiles = ceil_div(outer, counts) * ceil_div(inner, lengths) / (max(outer, 1) * inner)
        cycles += each * (tiles if outer else ceil_div(inner, counts * lengths) / inner)
    return counts[np.argsort(cycles, kind="stable")[:_COUNTS]].tolist()


def rectangles_for(stage: Stage, roles: dict[Node, Roles], sizes: Sequence[Size]) -> Rectangles:
    """Those of about these sizes whose stretches waste least on the products' tiles."""
    across, down = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for node, own in roles.items():
        if isinstance(node.operation, isa.Product) and own.positions and own.features:
            loops, work = (*node.rule.loops, 0), round(work_of(node, stage.target))
            inner, position = own.features[-1 if own.head != NONE else 0], own.positions[0]
            if own.query != NONE:
                inner, position = own.query, own.beside_query
            across[loops[own.head], loops[inner]] += work
            down[loops[own.sample], loops[position]] += work
    return Rectangles.joined(
        stretched(stage.target, (w, h), _best_counts(across, w), _best_counts(down, h))
        for w, h in sizes
    )


class TokenTiler(Tiler):
    def __init__(
        self,
        stage: Stage,
        rectangles: Rectangles,
        policy: Policy,
        memory_plan: MemoryPlan,
        roles: dict[Node, Roles],
    ) -> None:
        self._roles = roles
        self._has_samples = any(x.sample != NONE for x in roles.values())
        self._known: dict[tuple[int, ...], Sharding] = {}
        super().__init__(stage, rectangles, policy, memory_plan)

    def _placed(self, head: int, feature: int, sample: int, position: int) -> Sharding:
        """Where an axis has no stretches, only its inner dimension is cut."""
        if (key := (head, feature, sample, position)) not in self._known:
            lengths = self.rectangles.lengths
            folds = (lengths > 0) & np.reshape([head != NONE, self._has_samples], (2, 1, 1))
            inner = np.where(folds, lengths, self.sides)
            parts = np.concatenate([inner, self.sides // inner])
            dim = np.reshape([feature, position, head, sample], (4, 1, 1)) + 0 * parts
            self._known[key] = Sharding.ranked(dim, parts, SLOT_ORDER)
        return self._known[key]

    def _usual(self, roles: Roles) -> Sharding:
        if roles.query != NONE:
            return self._placed(roles.head, roles.query, roles.sample, roles.beside_query)
        position, *keys = roles.positions or [NONE]
        return self._placed(
            roles.head,
            [*keys * (roles.head != NONE), *roles.features, NONE][0],
            roles.sample,
            position,
        )

    def _is_placed(self, node: Node) -> bool:
        follows = node.is_last or node.is_update or node.overwrites in self.decisions
        roles = self._roles[node]
        return roles.are_placed and (node.activation or roles.sample != NONE) and not follows

    def _visit(self, node: Node) -> None:
        if self._is_placed(node):
            self._settle(node)
        else:
            super()._visit(node)

    def _of_product(self, node: Node, roles: Roles) -> list[Sharding]:
        """A tensor with heads keeps them on the stretches, and one without has whole rows."""
        if roles.query != NONE:
            return []
        sides = zip((*node.rule.operands, node.rule.result), (*(e.root for e in node.edges), node))
        tensors = [loops_of(access) for access, x in sides if x.activation]
        tensors = [x for x in tensors if roles.among(x).are_placed]
        scattered = loops_of(node.rule.result) in tensors and roles.head in loops_of(
            node.rule.result
        )

        def suits(head: int, inner: int) -> bool:
            if head == NONE and scattered:
                return False
            return all((roles.head in x) == (head != NONE) for x in tensors if inner in x)

        return [
            self._placed(head, inner, roles.sample, position)
            for position in roles.positions or [NONE]
            for head in dict.fromkeys([roles.head, NONE])
            for inner in (*roles.features, *roles.positions)
            if inner != position and suits(head, inner)
        ]

    def _candidates(self, node: Node) -> Sharding:
        if not self._is_placed(node):
            return super()._candidates(node)
        roles, product = self._roles[node], isinstance(node.operation, isa.Product)
        found = Sharding.joined((product and self._of_product(node, roles)) or [self._usual(roles)])
        plain = product or is_pointwise(node) or isinstance(node.operation, isa.Reduce)
        if node.is_stack_access or (plain and not found.skips(node.rule.reduced).all(0).any()):
            return found
        return Sharding.joined([found, super()._candidates(node)])

    def _hint(self, node: Node) -> Sharding | None:
        dim_of = {index.loop: dim for dim, index in enumerate(node.rule.result) if index}
        if not (self._is_placed(node) and (roles := self._roles[node].among([*dim_of])).are_placed):
            return super()._hint(node)
        return self._usual(roles).renamed([dim_of.get(n) for n in range(len(node.rule.loops))])

    def _shunned(self, node: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return ((), ()) if isinstance(node.operation, isa.Product) else super()._shunned(node)
