"""Decides which ops fuse: each heavy op leads a group, and light ops join a neighbour's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from passes.analysis.graph import COPY, Edge, Node, decodes, steps_overlap
from passes.match.segments import segments
from wafer_model import isa
from wafer_model.isa.operation import Access

# Work or a dimension this small may repeat on every PE of a group.
SMALL_WORK, SMALL_DIMENSION = 256, 16
# Keeps a group's code well inside a PE's memory.
MOST_OPS = 300


@dataclass(eq=False)
class Fused:
    """A group. Where steps overlap, tensors only go to a group of higher `rank`."""

    rank: int
    members: list[Node] = field(default_factory=list)


def work(node: Node) -> int:
    return math.prod(node.rule.loops)


def is_heavy(node: Node) -> bool:
    if isinstance(node.operation, isa.Gather | isa.Scatter):
        return not node.is_stack_access and node.edges[0].spec.size > SMALL_WORK * SMALL_DIMENSION
    return isinstance(node.operation, isa.Contract | isa.Conv) and work(node) > SMALL_WORK


def _hands_on_input(node: Node) -> bool:
    return node.operation == COPY and node.edges[0].root.is_input and len(node.users) > 1


def paired_loops(edge: Edge, access: Access) -> Iterator[tuple[int, int]]:
    """(the root's loop, the user's loop) for each dimension that both index."""
    for (source, _), index in zip(edge.dims(), access):
        if index and source is not None and (theirs := edge.root.rule.result[source]):
            yield theirs.loop, index.loop


def _unpaired_work(node: Node, paired: set[int]) -> int:
    return math.prod(size for loop, size in enumerate(node.rule.loops) if loop not in paired)


def _in_place(edge: Edge, access: Access) -> bool:
    """Whether the user could take this operand as it lies, but for small dimensions."""
    return all(
        size <= SMALL_DIMENSION or (index and index.plain and source is not None and kept)
        for size, (source, kept), index in zip(edge.spec.shape, edge.dims(), access)
    )


class _Grouper:
    def __init__(self, nodes: list[Node]) -> None:
        self.overlap = steps_overlap(nodes)
        self.group_of: dict[Node, Fused] = {}
        self.groups: list[Fused] = []
        # Light ops with no grouped operand wait for a user; the value counts those behind them.
        self.floating: dict[Node, int] = {}
        self.backward: set[Node] = set()
        # Scalars that combine values of several groups, such as the norm of all gradients.
        self.totals: set[Node] = set()
        self.gradient_of = _gradients(nodes)
        for node in nodes:
            if node.needs_site:
                self._visit(node)
        for node in reversed(nodes):
            if node in self.floating:
                self._join(node, self._new_group(first=True))
        if self.overlap:
            self._follow_operands(nodes)

    def _follow_operands(self, nodes: list[Node]) -> None:
        """While an op floated, another user may have taken its operand to a later group."""
        for node in filter(self.group_of.__contains__, nodes):
            related = [node, *(edge.root for edge in node.edges if edge.root in self.group_of)]
            latest = max((self.group_of[x] for x in related), key=lambda group: group.rank)
            if latest is not self.group_of[node]:
                self.group_of[node].members.remove(node)
                self.group_of[node] = latest
                latest.members.append(node)
        self.groups = [group for group in self.groups if group.members]

    def _new_group(self, first: bool = False) -> Fused:
        self.groups.append(Fused(-len(self.groups) if first else len(self.groups)))
        return self.groups[-1]

    def _visit(self, node: Node) -> None:
        if any(edge.root in self.backward for edge in node.edges):
            self.backward.add(node)
        sources = {self.group_of[edge.root] for edge, _ in self._grouped_uses(node)}
        if node.spec.size == 1 and (
            len(sources) > 1 or any(e.root in self.totals for e in node.edges)
        ):
            self.totals.add(node)
        behind = 1 + sum(self.floating.get(edge.root, 0) for edge in node.edges)
        if (node.is_update or node.is_last) and node.partner:
            group = self.group_of.get(node.partner) or self.group_of.get(node.edges[0].root)
            group = group or self._new_group()
            if node.partner in self.floating:
                self._join(node.partner, group)
        elif home := self._cache_home(node):
            group = home
        elif home := self._weight_home(node):
            group = home
            self.backward.add(node)
        elif saver := self._saver(node):
            group = saver
        elif is_heavy(node) or _hands_on_input(node):
            group = self._new_group()
        elif not sources and behind < MOST_OPS // 3:
            self.floating[node] = behind
            return
        else:
            group = self._host_for(node) or self._new_group()
        self._join(node, group)

    def _cache_home(self, node: Node) -> Fused | None:
        """What reads a state that is updated in place does so where the state is."""
        roots = (edge.root for edge in node.edges)
        caches = (x for x in roots if x.overwrites and x.overwrites.is_state and not self.overlap)
        return next((self.group_of[x] for x in caches if x in self.group_of), None)

    def _weight_home(self, node: Node) -> Fused | None:
        """The group that holds the weight which a heavy op uses again, or finds the gradient of."""
        if self.overlap or not (is_heavy(node) or isinstance(node.operation, isa.Scatter)):
            return None
        states = [edge.root.weight for edge in node.edges if edge.root.weight.is_state]
        states += self.gradient_of.get(node, [])
        homes = (self.group_of.get(x) for x in states if x.op.replica == node.op.replica)
        return next((home for home in homes if home and len(home.members) < 2 * MOST_OPS), None)

    def _saver(self, node: Node) -> Fused | None:
        """A heavy op of the backward pass joins the layer that saved its other operand."""
        if node not in self.backward or not is_heavy(node) or node.execution.streaming:
            return None
        saved = [
            edge.root for edge, _ in self._grouped_uses(node) if edge.root not in self.backward
        ]
        return self.group_of[max(saved, key=lambda root: root.position)] if saved else None

    def _grouped_uses(self, node: Node) -> list[tuple[Edge, Access]]:
        """In training, what comes from another replica has no say in where an op goes."""
        uses = (use for use in zip(node.edges, node.rule.operands) if use[0].root in self.group_of)
        return [use for use in uses if self.overlap or use[0].root.op.replica == node.op.replica]

    def _host_for(self, node: Node) -> Fused | None:
        """The operand's group that a light op can join without spoiling its tiling."""
        uses = self._grouped_uses(node)
        if not uses:
            return None

        def preference(use: tuple[Edge, Access]) -> tuple[int, ...]:
            root = use[0].root
            if self.overlap:
                return (self.group_of[root].rank,)
            # A running total goes from group to group, so that none needs a flow from every other;
            # and a gradient goes back to the layer that saved the activation.
            saved = node in self.backward and root not in self.backward
            return use[0].spec.size, root not in self.totals, saved, root.position

        group = self.group_of[max(uses, key=preference)[0].root]
        uses = [use for use in uses if self.group_of[use[0].root] is group]
        paired = {mine for use in uses for _, mine in paired_loops(*use)}
        fits = work(node) <= SMALL_WORK or _unpaired_work(node, paired) <= SMALL_DIMENSION
        # A pipeline gains from a stage of its own wherever the tensor has to move anyway.
        fits = fits and (not self.overlap or all(_in_place(*use) for use in uses))
        fits = fits and group.members[0].op.replica == node.op.replica
        return group if fits and len(group.members) < MOST_OPS else None

    def _join(self, node: Node, group: Fused) -> None:
        self.floating.pop(node, None)
        self.group_of[node] = group
        group.members.append(node)
        for edge, access in zip(node.edges, node.rule.operands):
            own = edge.root.op.replica == node.op.replica
            if (root := edge.root) in self.floating and (own or self.overlap):
                paired = {theirs for theirs, _ in paired_loops(edge, access)}
                fits = work(root) <= SMALL_WORK or _unpaired_work(root, paired) <= SMALL_DIMENSION
                fits = fits and own and (root.is_state or len(group.members) < MOST_OPS)
                fits = fits or root is node.overwrites
                self._join(root, group if fits else self._new_group(first=True))


def _gradients(nodes: list[Node]) -> dict[Node, list[Node]]:
    """For each heavy op, the states that it updates through ops of the state's own size."""
    found: dict[Node, list[Node]] = {}
    for update in nodes:
        if update.is_update and update.partner and not update.repeated:
            seen, waiting = set(), [update.edges[0].root]
            while waiting:
                if (node := waiting.pop()) in seen or node.spec.size != update.spec.size:
                    continue
                seen.add(node)
                if isinstance(node.operation, isa.Elementwise):
                    waiting += [edge.root for edge in node.edges]
                else:
                    found.setdefault(node, []).append(update.partner)
    return found


def fuse(nodes: list[Node]) -> list[list[Node]]:
    """The groups, in the order in which a step first reaches them."""
    if decodes(nodes):
        return segments(nodes, set(filter(is_heavy, nodes)), MOST_OPS)
    groups = sorted(_Grouper(nodes).groups, key=lambda group: group.rank)
    if not steps_overlap(nodes):
        # Only neighbours share a kernel, so each replica's groups stay together.
        groups.sort(key=lambda group: group.members[0].op.replica)
    return [sorted(group.members, key=lambda node: node.position) for group in groups]
