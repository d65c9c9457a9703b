"""Size and place: gives each group a tiling and each kernel a rectangle."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from dialects.diagnostics import ValidationError
from dialects.fabric import Rectangle, RectangleOp
from dialects.kernel import TilingOp
from passes.analysis.usable import blocked_regions
from passes.placement import solve
from passes.placement.problem import Edge, Problem, Shapes
from passes.sizing.tables import FITS, Fit, Sized, share, size_groups
from passes.sizing.verdict import crowding, judge


@dataclass(frozen=True)
class PlacePass(ModulePass):
    """Each group is a kernel if they all fit; otherwise neighbouring groups share rectangles.

    `most_kernels` (0 is any number), `joined` and `memory_percent` let a failed compile try again.
    Each group whose number is in `joined` shares the kernel of the group before it.
    """

    name = "place"
    most_kernels: int = 0
    joined: tuple[int, ...] = ()
    memory_percent: int = 100
    effort: int = 1
    seed: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sized = size_groups(op)
        if problems := judge(sized).problems:
            raise ValidationError(problems)
        count = min(len(sized.groups), sized.target.usable_pes)
        count = min(count, 1 if sized.execution.streaming else self.most_kernels or count)
        while count:
            kernels = _merged(sized, count, self.joined)
            for fit in FITS[: 3 if count == 1 else 2]:
                if placed := self._place(sized, kernels, fit):
                    op.body.block.add_ops(placed)
                    return
            count = math.ceil(count / 2) if count > 1 else 0
        if sized.groups:
            raise ValidationError([crowding(sized)])

    def _place(self, sized: Sized, kernels: list[list[int]], fit: Fit) -> list[Operation] | None:
        budget = sized.budget * self.memory_percent / 100
        options = [share([sized.tables[g] for g in kernel], budget, fit) for kernel in kernels]
        cells = [np.flatnonzero(option.bytes <= budget) for option in options]
        if not all(map(len, cells)):
            return None
        table, target = sized.tables[0], sized.target
        shapes = tuple(
            Shapes(table.widths[fits], table.heights[fits], option.cycles[fits].astype(float))
            for option, fits in zip(options, cells)
        )
        time = "max" if sized.overlap else "sum"
        edges, blocked = _edges(sized, kernels), blocked_regions(target)
        problem = Problem(target.width, target.height, shapes, edges, time, blocked=blocked)
        if (placement := solve(problem, effort=self.effort, seed=self.seed)) is None:
            return None
        ops: list[Operation] = []
        for kernel, option, fits, (shape, rect) in zip(kernels, options, cells, placement):
            leader = sized.groups[max(kernel, key=lambda g: _weight(sized, g))]
            name = leader.name if len(kernel) == 1 else f"{leader.name} +{len(kernel) - 1}"
            ops.append(RectangleOp(Rectangle(name, leader.kind, *map(int, rect))))
            for group, choice in zip(kernel, option.choices[:, fits[shape]]):
                ops.append(
                    TilingOp(sized.tables[group].tiling(sized.groups[group].name, name, choice))
                )
        return ops


def _weight(sized: Sized, group: int) -> int:
    """A group's cycles on one PE."""
    return int(sized.tables[group].prices.cycles[0])


def _merged(sized: Sized, count: int, joined: tuple[int, ...]) -> list[list[int]]:
    """Joins the lightest neighbours until `count` remain. Neighbours keep a pipeline acyclic."""
    starts = sorted({0, len(sized.groups), *(set(range(len(sized.groups))) - set(joined))})
    kernels = [list(range(start, stop)) for start, stop in pairwise(starts)]
    weights = [sum(_weight(sized, group) for group in kernel) for kernel in kernels]
    while len(kernels) > count:
        first = int(np.argmin(np.add(weights[:-1], weights[1:])))
        kernels[first] += kernels.pop(first + 1)
        weights[first] += weights.pop(first + 1)
    return kernels


def _edges(sized: Sized, kernels: list[list[int]]) -> tuple[Edge, ...]:
    kernel_of = {sized.groups[g].name: k for k, kernel in enumerate(kernels) for g in kernel}
    pairs: Counter[tuple[int, int]] = Counter()
    for group, members in zip(sized.groups, sized.members):
        for root in dict.fromkeys(edge.root for node in members for edge in node.edges):
            if root.site and (one := kernel_of[root.site.group]) != (
                other := kernel_of[group.name]
            ):
                pairs[min(one, other), max(one, other)] += 1
    return tuple(Edge(*pair, float(flows)) for pair, flows in pairs.items())
