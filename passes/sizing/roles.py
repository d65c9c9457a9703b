"""Which dimensions of a stage are features, as against samples and positions.

With features along x and the rest along y, a transformer's products need no flow between them,
and streamed weights come down the columns. One op at a time, the tiler would not find that.
"""

from collections import defaultdict
from collections.abc import Sequence

from passes.analysis.graph import Edge, Node
from wafer_model import isa

# A node's loop.
_Loop = tuple[Node, int]


def _origins(edge: Edge) -> list[set[int]]:
    """For each dimension, those of the root that it is made of."""
    spec = edge.root.spec
    found = [{dim} for dim in range(spec.rank)]
    for view in edge.views:
        sources = view.sources(spec)
        made = [set() if source is None else found[source] for source in sources]
        for olds, news in view.blocks(spec) if isinstance(view, isa.Reshape) else ():
            for new in news:
                made[new] = set().union(*(found[old] for old in olds))
        found, spec = made, view.infer(spec)
    return found


def feature_loops(nodes: Sequence[Node]) -> dict[Node, frozenset[int]]:
    """A product's weights have only features. From there they are followed to and fro."""
    # Each pair of lists is one dimension. If all loops of either are features, so are the others.
    ties: dict[_Loop, list[tuple[list[_Loop], list[_Loop]]]] = defaultdict(list)
    waiting: list[_Loop] = []
    for node in nodes:
        for edge, access in zip(node.edges, node.rule.operands):
            root, mine = edge.root, defaultdict[frozenset[int], list[_Loop]](list)
            for dims, index, size in zip(_origins(edge), access, edge.spec.shape):
                if index and size > 1:
                    mine[frozenset(dims)].append((node, index.loop))
            if isinstance(node.operation, isa.Product) and not root.activation:
                waiting += [loop for loops in mine.values() for loop in loops]
            for dims, loops in mine.items() if root.activation or root.is_carry else ():
                theirs = [(root, i.loop) for dim in dims if (i := root.rule.result[dim])]
                for given, implied in ((loops, theirs), (theirs, loops)):
                    for loop in given:
                        ties[loop].append((given, implied))
        if node.is_last and node.partner:
            for loop in range(node.spec.rank):
                for one, other in ((node, node.partner), (node.partner, node)):
                    ties[one, loop].append(([], [(other, loop)]))
    features: dict[Node, set[int]] = defaultdict(set)
    while waiting:
        node, loop = waiting.pop()
        if loop not in features[node]:
            features[node].add(loop)
            for given, implied in ties[node, loop]:
                waiting += implied * all(n in features[x] for x, n in given)
    return {node: frozenset(features[node]) for node in nodes}
