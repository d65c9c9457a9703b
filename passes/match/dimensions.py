"""Ties the loops of a group's ops into the few dimensions that its tiling splits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dialects.kernel import WHOLE
from passes.analysis.graph import Edge, Node
from wafer_model.isa.operation import Access

Loop = tuple[Node, int]


def paired_loops(edge: Edge, access: Access) -> Iterator[tuple[int, int]]:
    """(the root's loop, the user's loop) for each dimension that both index."""
    for (source, _), index in zip(edge.dims(), access):
        if index and source is not None and (theirs := edge.root.rule.result[source]):
            yield theirs.loop, index.loop


class _Ties:
    """Union-find over loops that never puts two loops of one op in a set."""

    def __init__(self) -> None:
        self._parent: dict[Loop, Loop] = {}
        self._nodes: dict[Loop, set[Node]] = {}

    def find(self, loop: Loop) -> Loop:
        while loop in self._parent:
            loop = self._parent[loop]
        return loop

    def tie(self, one: Loop, other: Loop) -> bool:
        sets = [
            (self._nodes.setdefault(root := self.find(x), {root[0]}), root) for x in (one, other)
        ]
        (few, small), (many, large) = sorted(sets, key=lambda entry: len(entry[0]))
        if small != large and few.isdisjoint(many):
            self._parent[small] = large
            many |= few
        return self.find(one) == self.find(other)


def assign_dimensions(members: Sequence[Node]) -> dict[Node, tuple[int, ...]]:
    """A tie is a wish that two loops split alike. Where it fails, lowering moves the tensor."""
    ties = _Ties()
    for node in members:
        if node.is_update and node.partner:
            for loop in range(node.spec.rank):
                ties.tie((node, loop), (node.partner, loop))
    # The largest tensors choose first. Tying through a tensor from elsewhere lets it come once.
    uses = [(node, *use) for node in members for use in zip(node.edges, node.rule.operands)]
    for node, edge, access in sorted(uses, key=lambda use: -use[1].spec.size):
        for theirs, mine in paired_loops(edge, access):
            if not edge.root.repeated and node.rule.loops[mine] > 1:
                ties.tie((edge.root, theirs), (node, mine))
    loops = [(n, loop) for n in members for loop, size in enumerate(n.rule.loops) if size > 1]
    by_size: dict[int, list[Loop]] = defaultdict(list)
    for node, loop in dict.fromkeys(map(ties.find, loops)):
        alike = by_size[node.rule.loops[loop]]
        if not any(ties.tie(other, (node, loop)) for other in alike):
            alike.append((node, loop))
    numbers = {root: n for n, root in enumerate(dict.fromkeys(map(ties.find, loops)))}
    return {
        node: tuple(
            numbers[ties.find((node, loop))] if size > 1 else WHOLE
            for loop, size in enumerate(node.rule.loops)
        )
        for node in members
    }
