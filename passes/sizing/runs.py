"""The runs of groups that may share a kernel: a tree, joined first where that saves most flows."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from passes.analysis.graph import Node
from passes.sizing.tables import Sizer

# The share of a PE that one instruction for each op may take. Others, and buffers, need the rest.
_CODE_SHARE = 0.5


@dataclass(eq=False)
class Run:
    groups: range
    halves: tuple["Run", ...] = ()
    height: int = 0
    # How many values both halves use or make.
    shared: int = 0

    def walk(self) -> Iterator["Run"]:
        """Each run after its halves."""
        waiting, found = [self], []
        while waiting:
            found.append(waiting.pop())
            waiting += found[-1].halves
        return reversed(found)


def _bytes(node: Node) -> int:
    return node.spec.nbytes // (1 + any(map(node.narrowed_for, node.users)))


def run_tree(sizer: Sizer, starts: Sequence[int], serial: bool) -> Run:
    """`starts` bound the runs that are never cut.

    A flow's time falls with a kernel's side, and so with the root of its work. Kernels that take
    turns are best as large as their code allows, so there the smallest runs are joined first.
    """
    runs = [Run(range(*bounds)) for bounds in pairwise(starts)]
    work = {run: sizer.stage(run.groups).work + 1 for run in runs}
    values = {
        run: {
            value
            for node in sizer.stage(run.groups).nodes
            for value in (node, *(edge.root for edge in node.edges))
            if (value.site or value.is_input)
        }
        for run in runs
    }
    most_ops = _CODE_SHARE * sizer.budget / max(sizer.target.instruction_bytes, 1)
    beginning, ending = {r.groups.start: r for r in runs}, {r.groups.stop: r for r in runs}
    offers: list[tuple[bool, float, float, int, int, int]] = []

    def offer(left: Run, right: Run) -> None:
        saved, both = sum(map(_bytes, values[left] & values[right])), work[left] + work[right]
        bounds = left.groups.start, right.groups.start, right.groups.stop
        ops = sizer.op_count(range(bounds[0], bounds[2]))
        worth = math.sqrt(saved + 1) / ops if serial else (saved + 1) / math.sqrt(both)
        heapq.heappush(offers, (ops > most_ops, -worth, both, *bounds))

    for pair in pairwise(runs):
        offer(*pair)
    while offers:
        start, middle, stop = heapq.heappop(offers)[3:]
        left, right = beginning.get(start), beginning.get(middle)
        if not (left and right and left.groups.stop == middle and right.groups.stop == stop):
            continue
        joined = Run(
            range(start, stop),
            (left, right),
            1 + max(left.height, right.height),
            len(values[left] & values[right]),
        )
        work[joined], values[joined] = (
            work[left] + work[right],
            values.pop(left) | values.pop(right),
        )
        del beginning[middle], ending[middle]
        beginning[start] = ending[stop] = joined
        for pair in ((ending.get(start), joined), (joined, beginning.get(stop))):
            if pair[0] and pair[1]:
                offer(pair[0], pair[1])
    return beginning[0]
