"""Gives each dimension of a stage one place on the rectangle, the same in every op that has it.

A product then hands its result on across the other axis, where the next product wants it. In a
transformer the hidden size lies along y, heads and their features along x, and positions along y.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

import networkx as nx
import numpy as np

from passes.analysis.graph import Node
from passes.sizing.candidates import tile_extents
from passes.sizing.rectangles import Rectangles
from passes.sizing.sharding import NONE, Sharding
from passes.sizing.stage import Stage, operation_or_copy
from wafer_model import isa
from wafer_model.costs import CollectiveCost
from wafer_model.isa.operation import ceil_div, volume
from wafer_model.program.kernel import WORD_BYTES

# The places, as bits: among neighbours along x, among their stretches, along all of x, along y.
_WHOLE, _INNER, _OUTER, _X, _Y = 0, 1, 2, 3, 4
_MOST_DIMENSIONS = 9
# A view along a dimension of at most this size keeps it whole. A longer one is left to a flow.
_MOST_VIEWED = 16
_CYCLES_A_BYTE_OVER = 1e6


def loop_classes(stage: Stage) -> tuple[dict[tuple[Node, int], Hashable], set[Hashable]]:
    """For each loop, a name that it shares with those that index the same axis. And the names
    of those that some op cannot have cut."""
    ties, whole = nx.utils.UnionFind(), []
    for node in stage.nodes:
        whole += [(node, loop) for loop in node.rule.ordered]
        if node.is_last and node.partner:
            for loop in range(node.spec.rank):
                ties.union((node, loop), (node.partner, loop))
        for edge, access in zip(node.edges, node.rule.operands):
            for (source, kept), index in zip(edge.dims(), access):
                if source is None or edge.root.is_constant:
                    continue
                made = edge.root.rule.result[source]
                axis = (edge.root, made.loop if made else NONE)
                size = edge.root.spec.shape[source]
                if kept and index and index.plain and size == node.rule.loops[index.loop]:
                    ties.union(axis, (node, index.loop))
                elif 1 < size <= _MOST_VIEWED:
                    whole += [axis, *([(node, index.loop)] if index else [])]
    loops = ((n, loop) for n in stage.nodes for loop, size in enumerate(n.rule.loops) if size > 1)
    return {x: ties[x] for x in loops}, {ties[x] for x in whole}


class Dimensions:
    """Repeated layers have the same dimensions, so a stage has few however long it is."""

    def __init__(self, stage: Stage) -> None:
        self._target, (classes, whole) = stage.target, loop_classes(stage)
        classes = {loop: name for loop, name in classes.items() if name not in whole}
        uses: dict[Hashable, set[Hashable]] = defaultdict(set)
        sizes: dict[frozenset[Hashable], int] = {}
        for (node, loop), name in classes.items():
            if _is_heavy(node):
                uses[name].add((node.operation, node.rule.loops, loop))
        for (node, loop), name in classes.items():
            if uses[name]:
                sizes[frozenset(uses[name])] = node.rule.loops[loop]
        kept = sorted(sizes, key=lambda key: -sizes[key])[:_MOST_DIMENSIONS]
        numbers = {key: number for number, key in enumerate(kept)}
        # For each node and loop, the number of its dimension.
        self._of: dict[Node, dict[int, int]] = {node: {} for node in stage.nodes}
        for (node, loop), name in classes.items():
            number = numbers.get(frozenset(uses[name]))
            if number is not None and number not in self._of[node].values():
                self._of[node][loop] = number
        self._count = len(kept)
        self._heavy: dict[Hashable, list[Node]] = defaultdict(list)
        for node in filter(_is_heavy, stage.nodes):
            self._heavy[node.operation, node.rule.loops, *self._of[node].items()].append(node)

    def _assignments(self, places: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """Those in which no op has two dimensions in one place, and that leave no room unused."""
        meet = {x for own in self._of.values() for x in itertools.permutations(own.values(), 2)}
        sums = {
            frozenset(own[loop] for loop in node.rule.reduced if loop in own)
            for node, own in self._of.items()
        }

        def free(given: tuple[int, ...], one: int, place: int) -> bool:
            return not any(place & at for other, at in enumerate(given) if (one, other) in meet)

        found: list[tuple[int, ...]] = [()]
        for one in range(self._count):
            found = [(*x, place) for x in found for place in places if free(x, one, place)]
        for x in found:
            # A sum runs over neighbours, so it cannot skip the inner place.
            runs = all(sum(x[one] for one in each) & _X != _OUTER for each in sums)
            idle = (one for one, at in enumerate(x) if at != _X and at != _Y)
            if runs and not any(free(x, one, _X) or free(x, one, _Y) for one in idle):
                yield x

    def _costs(
        self, places: np.ndarray, sides: np.ndarray, stretch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Over [assignment, column]: the cycles of the products and of the sums of their partial
        results, and the bytes of their weights, their caches and the largest one's other tiles."""
        parts = np.stack([np.ones_like(stretch), stretch, sides[0] // stretch, *sides])
        total, held, passing = np.zeros((3, len(places), len(stretch)))
        for node, *twins in self._heavy.values():
            rule, at = node.rule, {loop: places[:, n] for loop, n in self._of[node].items()}
            steps = [
                ceil_div(size, parts[at[loop]]) if loop in at else size
                for loop, size in enumerate(rule.loops)
            ]
            tiles = [
                tile_extents(access, spec.shape, steps, rule)
                for access, spec in zip(
                    (*rule.operands, rule.result), (*(e.spec for e in node.edges), node.spec)
                )
            ]
            cycles = operation_or_copy(node).cycles(self._target, tiles[:-1], tiles[-1])
            if isinstance(node.operation, isa.Gather):
                # A table costs no time, but should be spread.
                cycles = cycles + volume(tiles[0]) / self._target.add_rate
            summed = sum((at[loop] for loop in rule.reduced if loop in at), 0 * places[:, 0])
            for length in parts[summed & _X], parts[summed & _Y]:
                words = volume(tiles[-1])
                chain = CollectiveCost(self._target, "all_reduce", "chain", length, words, words)
                least = np.minimum(chain.cycles, chain._replace(algorithm="tree").cycles)
                cycles = cycles + least * (length > 1)
            total = total + (1 + len(twins)) * cycles
            own = volume(tiles[-1]) * WORD_BYTES
            for edge, tile in zip(node.edges, tiles):
                size = volume(tile) * (edge.spec.nbytes // max(edge.spec.size, 1))
                if edge.root.is_constant or edge.root.overwrites:
                    held = held + (1 + len(twins)) * size
                else:
                    own = own + size
            passing = np.maximum(passing, own)
        return total, held + passing

    def best(self, rectangles: Rectangles, stretches: bool, room: int) -> "Places | None":
        """The likeliest assignment and stretch for each rectangle, if possible within so many
        bytes. Sequences side by side would be fastest, but each would need all the weights."""
        if not self._count:
            return None
        offered = (_WHOLE, _X, _Y), (_WHOLE, _X, _Y, _INNER, _OUTER)
        listed = (x for each in offered[: 1 + stretches] for x in self._assignments(each))
        places = np.array(list(dict.fromkeys(listed)))
        which, stretch = np.array(
            [
                (number, length)
                for number, (width, _) in enumerate(rectangles.sizes)
                for length in range(min(2, width), width + 1)
                if width % length == 0
            ]
        ).T
        sides = rectangles.sides[:, 0, which]
        folds = np.isin(places, (_INNER, _OUTER)).sum(1, keepdims=True) > 0
        cycles, size = self._costs(places, sides, stretch)
        cycles += _CYCLES_A_BYTE_OVER * np.maximum(size - room, 0)
        cycles[folds == (stretch == sides[0])] = np.inf
        order = np.lexsort((cycles.min(0), which))
        columns = order[np.searchsorted(which, np.arange(len(rectangles)))]
        return Places(self._of, places[cycles[:, columns].argmin(0)].T, stretch[columns])


def _is_heavy(node: Node) -> bool:
    return isinstance(node.operation, isa.Product | isa.Gather)


class Places:
    """Each dimension's place, and the stretch along x, for each rectangle."""

    def __init__(
        self, dimensions: dict[Node, dict[int, int]], places: np.ndarray, stretch: np.ndarray
    ) -> None:
        self._dimensions, self._places, self._stretch = dimensions, places, stretch

    def repeated(self, times: int) -> "Places":
        return Places(self._dimensions, self._places.repeat(times, 1), self._stretch.repeat(times))

    def loops(self, node: Node, sides: np.ndarray) -> Sharding:
        dim = np.full((4, *sides.shape[1:]), NONE)
        for loop, number in self._dimensions[node].items():
            at = self._places[number]
            for slot, here in enumerate(((at == _INNER) | (at == _X), at == _Y, at == _OUTER)):
                dim[slot, 0, here] = loop
        own = self._places[list(self._dimensions[node].values())]
        inner = np.where(np.isin(own, (_INNER, _OUTER)).any(0), self._stretch, sides[0])
        parts = np.stack([inner, sides[1], sides[0] // inner, np.ones_like(inner)])
        return Sharding.ranked(dim, parts, np.zeros((4, 1, 1), int))
