"""A stage's time and memory on each rectangle, with the tilings that give them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.fabric import target_of
from dialects.kernel import Tiling, execution_of
from passes.analysis.graph import Node, decodes, read_graph, read_groups, steps_overlap
from passes.sizing.decoding import decoding_tiler
from passes.sizing.policy import MEMORY_PLANS, TOKEN_MEMORY_PLANS, Dataflow, Policy
from passes.sizing.rectangles import Rectangles, Size, stretched
from passes.sizing.stage import Stage
from passes.sizing.tiler import Tiler
from passes.sizing.tokens import TokenTiler, rectangles_for, ways_to_place
from wafer_model import costs

# A rectangle under this share of a stage's due is not worth a leaner tiling.
_LEAST_SHARE = 0.3
# First-fit allocation leaves gaps, and index tables take a little too.
_USABLE_MEMORY = 0.97
# Under so many cycles of work for each byte of weights, a step's time is its collectives' latency.
_THIN = 2


class Row(NamedTuple):
    tiler: Tiler
    rectangle: int

    @property
    def size(self) -> tuple[int, int]:
        return self.tiler.rectangles.sizes[self.rectangle]

    @property
    def bytes(self) -> int:
        return int(self.tiler.bytes[self.rectangle])

    def cycles(self, serial: bool) -> float:
        return self.tiler.cycles[serial][self.rectangle]

    def tilings(self, stage: Stage) -> Iterator[tuple[Node, Tiling]]:
        """For the stage that was tiled, or any with its signature."""
        for node, twin in zip(stage.nodes, self.tiler.stage.nodes):
            yield node, self.tiler.decisions[twin].tiling(twin, self.rectangle)


class Table(NamedTuple):
    """The rows that fit, and the one that came closest to it."""

    rows: list[Row]
    leanest: Row | None


class Sizer:
    """Prices runs of a matched module's groups. A run is a range of their numbers."""

    def __init__(
        self,
        module: ModuleOp,
        memory_percent: int = 100,
        dataflow: Dataflow = "auto",
        saves_colors: bool = False,
        for_latency: bool = False,
    ) -> None:
        nodes, self.execution = read_graph(module), execution_of(module)
        # `target` is what the rectangles may take of the `fabric`.
        self.fabric, self.margin = (fabric := target_of(module)), int(costs.wants_margins(fabric))
        sides = {side: getattr(fabric, side) - self.margin for side in ("width", "height")}
        self.target = target = fabric.model_copy(update=sides) if self.margin else fabric
        grouped = read_groups(module, nodes)
        self.groups, self.members = list(grouped), list(grouped.values())
        # Streamed code takes room for the stretch that runs, and for the one that arrives.
        self.reserved = target.runtime_bytes + 2 * self.execution.overlay * target.instruction_bytes
        budget = (target.sram_bytes - self.reserved) * memory_percent // 100
        self.policy = Policy(
            int(budget * _USABLE_MEMORY),
            steps_overlap(nodes),
            dataflow,
            saves_colors,
            not (for_latency or self.execution.streaming),
            decodes=decodes(nodes),
        )
        self.has_loops = any(node.nest for node in nodes)
        self.budget, self.everything = budget, range(len(self.groups))
        self._ops_before = [0, *itertools.accumulate(map(len, self.members))]
        self._stages: dict[range, Stage] = {}
        self._tables: dict[tuple[object, ...], Table] = {}

    def stage(self, run: range) -> Stage:
        if run not in self._stages:
            nodes: Sequence[Node] = [node for group in run for node in self.members[group]]
            self._stages[run] = Stage(nodes, self.target)
        return self._stages[run]

    @property
    def is_one_kernel(self) -> bool:
        """And free to take any rectangle."""
        return (self.has_loops or self.execution.streaming) and not self.target.unusable

    @property
    def fills_fabric(self) -> bool:
        """Whether the step is one kernel, with so much work that no smaller one could be faster."""
        target = self.target
        each = self.stage(self.everything).work / target.usable_pes
        runs = sum(node.times for nodes in self.members for node in nodes)
        return self.is_one_kernel and each > runs * max(target.width, target.height, 256)

    def replicas(self, run: range) -> int:
        return len({self.members[number][0].op.replica for number in run})

    def op_count(self, run: range) -> int:
        return self._ops_before[run.stop] - self._ops_before[run.start]

    def code_fits(self, run: range) -> bool:
        code = self.op_count(run) * self.target.instruction_bytes
        return self.execution.streaming or code < self.budget or bool(self._overlay(run))

    def _overlay(self, run: range) -> int:
        """Only a kernel that has the fabric to itself takes its code in overlays."""
        return self.execution.spare_overlay * (run == self.everything)

    def table(self, run: range, rectangles: Rectangles) -> Table:
        stage, policy = (
            self.stage(run),
            self.policy._replace(overlay=self._overlay(run)),
        )
        if (key := (stage.signature, rectangles)) not in self._tables:
            self._tables[key] = self._tiled(stage, rectangles, policy)
        return self._tables[key]

    def token_table(self, sizes: Sequence[Size]) -> Table | None:
        """For a transformer as one kernel of about one of these sizes."""
        if self.policy.decodes or self.policy.dataflow != "auto":
            return None
        stage, rows, leanest = self.stage(self.everything), list[Row](), list[Row]()
        policy = self.policy._replace(overlay=self._overlay(self.everything))
        for roles in (ways := ways_to_place(stage)):
            rectangles = rectangles_for(stage, roles, sizes)
            for memory_plan in TOKEN_MEMORY_PLANS if len(rectangles) else ():
                tiler = TokenTiler(stage, rectangles, policy, memory_plan, roles)
                rows += [Row(tiler, n) for n in np.flatnonzero(tiler.bytes <= self.budget).tolist()]
                leanest.append(Row(tiler, int(tiler.bytes.argmin())))
                if tiler.bytes[np.argmin(tiler.cycles[True])] <= self.budget:
                    break
        return Table(rows, min(leanest, key=lambda row: row.bytes, default=None)) if ways else None

    def stretched_table(self, size: Size) -> Table:
        """For one kernel of about this size, with its stretches chosen beforehand."""
        counts = self.stage(self.everything).stretch_counts()
        return self.table(self.everything, stretched(self.target, size, counts, counts))

    def _tiled(self, stage: Stage, rectangles: Rectangles, policy: Policy) -> Table:
        """Where the fastest tiling does not fit, it tries leaner ones."""
        rows: list[Row] = []
        leanest, whole = None, self.stage(self.everything)
        due = stage.work / max(whole.work, 1) * self.target.usable_pes
        least = max(stage.weight_bytes, *(node.spec.nbytes for node in stage.nodes)) / self.budget
        placed = policy.decodes and len(rectangles) and decoding_tiler(stage, rectangles, policy)
        if placed:
            rows += [Row(placed, n) for n in np.flatnonzero(placed.bytes <= self.budget).tolist()]
            leanest = Row(placed, int(placed.bytes.argmin()))
            if rows and stage.work < _THIN * stage.weight_bytes:
                return Table(rows, leanest)
        for memory_plan in MEMORY_PLANS:
            if not len(rectangles) or (rows and rectangles.stretches and not memory_plan.roomy):
                break
            tiler = Tiler(stage, rectangles, policy, memory_plan)
            fits, areas = tiler.bytes <= self.budget, rectangles.areas
            rows += [Row(tiler, number) for number in np.flatnonzero(fits).tolist()]
            closest = Row(tiler, int(tiler.bytes.argmin()))
            leanest = min(leanest or closest, closest, key=lambda row: row.bytes)
            smallest = min((row.size[0] * row.size[1] for row in rows), default=np.inf)
            if smallest <= _LEAST_SHARE * due:
                break
            worth = (areas >= max(least, _LEAST_SHARE * due)) | (areas == areas.max())
            rectangles = rectangles.where(~fits & (worth if rows else (areas >= least) | worth))
        return Table(rows, leanest)
