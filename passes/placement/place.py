"""Size and place: gives each op a tiling, each group a kernel, and each kernel a rectangle."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.diagnostics import ValidationError
from dialects.fabric import Rectangle, RectangleOp
from dialects.kernel import Price, PriceAttr, TilingAttr, group_ops
from passes.analysis.usable import blocked_regions
from passes.placement import cost, solve
from passes.placement.problem import Edge, Problem, Rect, Shapes
from passes.sizing.planner import PlannedKernel, Planner, lone_table
from passes.sizing.rectangles import fine
from passes.sizing.tables import Row, Sizer
from passes.sizing.verdict import crowding, oversized

_WIRE_SHARE = 0.2
# Where the weights alone are too many, only the heaviest layers are tried by themselves.
_MOST_NAMED = 3


class _Placed(NamedTuple):
    cycles: float
    kernels: list[tuple[range, Row, Rect]]


@dataclass(frozen=True)
class PlacePass(ModulePass):
    """`most_kernels` (0 is any number), `joined`, `saves_colors` and `memory_percent` let a failed
    compile try again. Each group whose number is in `joined` joins the one before it."""

    name = "place"
    most_kernels: int = 0
    joined: tuple[int, ...] = ()
    saves_colors: bool = False
    memory_percent: int = 100
    effort: int = 0
    seed: int = 0
    dataflow: Literal["auto", "result", "activations", "weights"] = "auto"
    objective: Literal["throughput", "latency"] = "throughput"
    # For each group: the percent of its price that its kernel took, when it was last routed.
    percents: tuple[int, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizer = Sizer(
            op, self.memory_percent, self.dataflow, self.saves_colors, self.objective == "latency"
        )
        if not sizer.groups:
            return
        if sizer.stage(sizer.everything).weight_bytes > sizer.target.usable_pes * sizer.budget:
            raise ValidationError(oversized(sizer, _MOST_NAMED) or [crowding(sizer)])
        rows, leanest = ([], None) if self.saves_colors else lone_table(sizer)
        if leanest and sizer.fills_fabric and not rows:
            raise ValidationError(oversized(sizer, _MOST_NAMED) or [crowding(sizer, leanest)])
        if rows:
            row, target = min(rows, key=lambda row: row.cycles(True)), sizer.target
            # The cores of its first row relay its all-gathers, so they keep off an I/O channel's.
            top = sizer.margin or int(not target.color_swap and row.size[1] < target.height)
            kernel = sizer.everything, row, Rect(sizer.margin, top, *row.size)
            _write(op, sizer, _Placed(row.cycles(True), [kernel]))
            return
        serial = not sizer.policy.overlap or self.objective == "latency"
        planner = Planner(sizer, serial, self.joined)
        tried = (self._place(planner, plan) for plan in planner.plans(self.most_kernels))
        if (placed := next(filter(None, tried), None)) is None:
            raise ValidationError(oversized(sizer) or [crowding(sizer)])
        if len(placed.kernels) > 1 and planner.alone() < placed.cycles:
            placed = self._place(planner, next(planner.plans(1))) or placed
        _write(op, sizer, placed)

    def _correction(self, share: PlannedKernel) -> float:
        return float(np.mean(self.percents[share.run.start : share.run.stop] or 100)) / 100

    def _place(self, planner: Planner, plan: list[PlannedKernel]) -> _Placed | None:
        sizer, target = planner.sizer, planner.sizer.target
        rows = [
            planner.rows(run) + sizer.table(run, fine(target, _rounded(area))).rows
            for run, area in plan
        ]
        if len(plan) == 1 and rows[0] and not self.saves_colors:
            # The first op that wants stretches is seldom the one that should choose them.
            best = min(rows[0], key=lambda row: row.cycles(planner.serial))
            tables = sizer.stretched_table(best.size), sizer.token_table([best.size])
            rows[0] += [row for table in tables if table for row in table.rows]
        shapes = tuple(
            Shapes(
                np.array([r.size[0] for r in each]) + sizer.margin,
                np.array([r.size[1] for r in each]) + sizer.margin,
                np.array([r.cycles(planner.serial) for r in each]) * self._correction(share),
            )
            for share, each in zip(plan, rows)
        )
        time, edges = "sum" if planner.serial else "max", _edges(sizer, plan)
        problem = Problem(
            sizer.fabric.width,
            sizer.fabric.height,
            shapes,
            edges,
            time,
            wire_weight=_wire_weight(shapes, edges, plan),
            blocked=blocked_regions(target),
        )
        if (placement := solve(problem, effort=self.effort, seed=self.seed)) is None:
            return None
        kernels = [
            (share.run, each[shape], Rect(x + sizer.margin, y + sizer.margin, *each[shape].size))
            for share, each, (shape, (x, y, _, _)) in zip(plan, rows, placement)
        ]
        return _Placed(cost(problem, placement).time, kernels)


def _wire_weight(
    shapes: tuple[Shapes, ...], edges: tuple[Edge, ...], plan: list[PlannedKernel]
) -> float:
    """Lanes that pass over other kernels take their colors and links. The weight is such that
    putting one kernel between all partners would be as bad as a step that is a fifth longer."""
    sides = [share.area**0.5 for share in plan]
    near = sum(weight * (sides[a] + sides[b]) / 2 for a, b, weight in edges)
    pace = max(
        s.times[np.abs(s.widths * s.heights - share.area).argmin()]
        for s, share in zip(shapes, plan)
    )
    return _WIRE_SHARE * pace / near if near else 0


def _rounded(area: int) -> int:
    """Areas that are nearly equal share their rectangles, and so the searches on them."""
    return round(1.2 ** round(np.log(max(area, 1)) / np.log(1.2)))


def _write(module: ModuleOp, sizer: Sizer, placed: _Placed) -> None:
    holders = group_ops(module)
    for run, row, rect in placed.kernels:
        leader = sizer.groups[max(run, key=lambda n: sizer.stage(range(n, n + 1)).work)]
        name = leader.name if len(run) == 1 else f"{leader.name} +{len(run) - 1}"
        module.body.block.add_op(RectangleOp(Rectangle(name, leader.kind, *map(int, rect))))
        for number in run:
            holders[sizer.groups[number].name].place_on(name)
        PriceAttr.set_on(
            holders[sizer.groups[run.start].name],
            Price(round(row.cycles(False)), round(placed.cycles)),
        )
        for node, tiling in row.tilings(sizer.stage(run)):
            TilingAttr.set_on(node.op, tiling)


def _edges(sizer: Sizer, plan: list[PlannedKernel]) -> tuple[Edge, ...]:
    kernel_of = {sizer.groups[n].name: k for k, share in enumerate(plan) for n in share.run}
    pairs: Counter[tuple[int, int]] = Counter()
    for k, share in enumerate(plan):
        nodes = sizer.stage(share.run).nodes
        for root in dict.fromkeys(edge.root for node in nodes for edge in node.edges):
            if root.site and (other := kernel_of[root.site.group]) != k:
                pairs[other, k] += root.spec.size
    return tuple(Edge(min(pair), max(pair), size**0.5) for pair, size in pairs.items())
