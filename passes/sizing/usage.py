"""The cycles, code and memory that the ops tiled so far take, on each rectangle."""

import math
from collections import defaultdict

import numpy as np

from passes.analysis.graph import Edge, Node
from passes.sizing import flows
from passes.sizing.decisions import Decision
from passes.sizing.memory import END, START, MemoryProfile
from passes.sizing.operands import (
    RECODE,
    Held,
    Supply,
    seen_through,
)
from passes.sizing.policy import MemoryPlan, Policy
from passes.sizing.rectangles import Rectangles
from passes.sizing.results import Result
from passes.sizing.sharding import INNER, NONE, Sharding
from passes.sizing.stage import (
    REUSE_DISTANCE,
    Stage,
    in_step,
    most_kept_bytes,
    operation_or_copy,
)
from passes.sizing.stretches import Stretches
from passes.sizing.turns import Turns
from wafer_model import isa
from wafer_model.isa.operation import Count, volume
from wafer_model.program.kernel import word_aligned

# Past this share of the memory for one instruction an op, the code is likely to come in overlays.
_MOST_CODE = 0.65


class Usage:
    """`busy` is the cycles of a step, of which `sending` go to other kernels. `lanes` is the
    longest of the flows that run beside that work."""

    def __init__(
        self, stage: Stage, rectangles: Rectangles, policy: Policy, memory_plan: MemoryPlan
    ) -> None:
        self.stage, self.target, self.rectangles = stage, stage.target, rectangles
        self.policy, self.memory_plan = policy, memory_plan
        self.hides_flows = policy.hides_flows and memory_plan.roomy
        self.streaming = stage.nodes[0].execution.streaming
        self.copies = Sharding.copies(rectangles.sides)
        self.busy: Count = np.zeros((1, len(rectangles)))
        self.sending: Count = 0
        self.lanes: Count = 0
        self.memory, self.stretches = (
            MemoryProfile(),
            Stretches(stage, rectangles, policy.saves_colors),
        )
        self.held: dict[Node, list[Held]] = defaultdict(list)
        # A streamed step's weights take turns on the channels, and so do its gradients.
        self._streams: list[Count] = [0, 0]
        # The flows for one op come in turn, so their second legs share this many bytes.
        self._shares: dict[float, Count] = defaultdict(int)
        self._instructions: Count = len(stage.nodes)
        # What later ops will turn out to need throughout: results that leave, and parts of weights.
        self._to_come: Count = stage.weight_bytes / rectangles.areas
        if self.hides_flows and policy.overlap:
            leaving = (n for n in stage.nodes if any(user not in stage.inside for user in n.users))
            self._to_come = self._to_come + sum(n.spec.nbytes for n in leaving) / rectangles.areas

    @property
    def unused(self) -> Count:
        """The bytes that are free at the op which has been reached."""
        return self.policy.budget - self.memory.live - self.code - self._to_come

    def totals(self) -> tuple[np.ndarray, list[list[float]]]:
        """The bytes on a PE; a step's cycles; and those where kernels take turns, so that a flow
        counts only once."""
        busy, policy, peak = self.busy, self.policy, self.memory.peak() + 0 * self.busy
        code = self._instructions * self.target.instruction_bytes * (not self.streaming)
        if policy.overlay:
            overlaid = peak + code > policy.budget
            busy = busy + overlaid * flows.overlay_cycles(
                self.target, policy.overlay, self._instructions, self.copies
            )
            code = np.where(overlaid, self._overlay_bytes, code)
        cycles = [np.maximum(busy - x, self.lanes)[0].tolist() for x in (0, self.sending)]
        return (peak + code)[0], cycles

    @property
    def _overlay_bytes(self) -> int:
        """For the stretch of code that runs, and for the one that arrives."""
        return 2 * self.policy.overlay * self.target.instruction_bytes

    @property
    def code(self) -> Count:
        """What the code is expected to take, as far as it is known."""
        size, most = self.target.instruction_bytes, _MOST_CODE * self.policy.budget
        # Beside the work of a kernel that fills the fabric, overlays cost nothing.
        is_long = self.rectangles.stretches or len(self.stage.nodes) * size > most
        if self.streaming or (self.policy.overlay and is_long):
            return self._overlay_bytes
        return self._instructions * size

    def layouts(self, node: Node, edge: Edge) -> list[tuple[Sharding, Count, int]]:
        """An operand's layouts here: where each exists, and the views that it still takes."""
        found = []
        for held in self.held[edge.root]:
            if (
                held.until >= node.position
                and (seen := seen_through(held, edge))
                and np.any(seen[1])
            ):
                found.append((*seen, len(edge.views) - len(held.views)))
        return found

    def repeat(self, node: Node) -> None:
        self.memory.hold(word_aligned(node.spec.size, node.spec.dtype), START, END)
        self.held[node].append(Held((), node.spec, self.copies, np.True_, END))
        if node.operation or node.is_update:
            shapes = [edge.spec.shape for edge in node.edges]
            self.busy = self.busy + operation_or_copy(node).cycles(
                self.target, shapes, node.spec.shape
            )
            self._instructions += 1 + sum(len(edge.views) for edge in node.edges)

    def fetch(self, node: Node, edge: Edge, supply: Supply) -> None:
        root = edge.root
        self.busy = self.busy + supply.cycles * node.times
        if self.streaming:
            self._streams[0] = self._streams[0] + supply.lanes * node.times
        self.lanes = np.maximum(self.lanes, self._streams[0] if self.streaming else supply.lanes)
        self._add_collective(supply.lengths)
        self._instructions = self._instructions + np.maximum(
            len(edge.views) * ~np.bool_(supply.fresh), supply.fresh & (not root.is_constant)
        )

    def hold_operand(self, node: Node, edge: Edge, supply: Supply) -> None:
        root, stage = edge.root, self.stage
        first, last = root.needed_by(node)
        if np.ndim(supply.bytes) or supply.bytes:
            self.memory.hold(supply.bytes * ~np.bool_(supply.fresh), first, last)
        if not np.any(supply.fresh):
            return
        if root.is_kept or not self.streaming:
            last = stage.last_use(root, last, REUSE_DISTANCE if root in stage.inside else math.inf)
        if root.is_constant:
            first, last = START, END
            self._to_come = self._to_come - root.spec.nbytes / self.rectangles.areas * (
                not self.held[root]
            )
        elif self.policy.overlap and root not in stage.inside:
            first = START
        self.memory.hold(supply.bytes * supply.fresh, first, last)
        if np.any(supply.lanes) and not self.streaming:
            self.memory.hold(supply.bytes * (supply.lanes > 0), START, END)
        if self.memory_plan.roomy and not root.is_constant:
            shares = flows.share_bytes(supply.held, supply.bytes) * supply.fresh
            self.memory.hold(more := np.maximum(shares - self._shares[first], 0), first, first)
            self._shares[first] = self._shares[first] + more
        present = supply.fresh & (supply.held.parts > 0).all(0)
        if not (root.is_constant and edge.views):
            self.held[root].append(Held(edge.views, edge.spec, supply.held, present, last))

    def keep_gathered(self, node: Node, edge: Edge, supply: Supply, whole: Count) -> None:
        """A small operand that was all-gathered whole stays for its later users."""
        last, held = self.stage.last_use(edge.root, node.position), supply.held
        if last == node.position:
            return
        # A gather that is longer than its inner slot has emptied the outer one too.
        emptied = np.concatenate([supply.lengths > 1, supply.lengths > np.abs(held.parts[INNER])])
        gathered = Sharding(np.where(emptied, NONE, held.dim), held.parts, held.depth * ~emptied)
        size = word_aligned(volume(gathered.extents(edge.spec.shape)), edge.spec.dtype)
        kept = (
            whole
            & emptied.any(0)
            & (held.parts > 0).all(0)
            & (size <= most_kept_bytes(self.target))
        )
        if np.any(kept):
            self.memory.hold(size * kept, node.position + 0.5, last)
            self.held[edge.root].append(Held(edge.views, edge.spec, gathered, kept, last))

    def compute(self, node: Node, turns: Turns, result: Result) -> None:
        once = node.nest[-1].count if node.is_carry else 1
        self.busy = self.busy + (turns.cycles + result.cycles) * (node.times // once)
        self._add_collective(result.lengths)
        if np.ndim(turns.count):
            self._instructions = self._instructions + 2 * (turns.count > 1) + 3 * turns.overlaps
        if np.ndim(scratch := turns.bytes + result.bytes):
            self.memory.hold(scratch, node.position, node.position)

    def hold_result(self, node: Node, decision: Decision, result: Result) -> None:
        """And sends it to the users in other kernels."""
        stage, position = self.stage, node.position
        size = word_aligned(result.elements, node.spec.dtype)
        self.held[node].append(Held((), node.spec, decision.result, np.True_, END))
        first, last = position + 0.5 * self._overwrites(node), stage.last_use(node, position)
        others = [user for user in node.users if user not in stage.inside]
        leaving = END if self.policy.overlap else max((user.position for user in others), default=0)
        if any(map(node.narrowed_for, node.users)):
            self.busy = self.busy + node.times * RECODE.cycles(self.target, [], [result.elements])
            self._instructions = self._instructions + 2
            self.memory.hold(size // 2 + 2, position, leaving if others else last)
        for user in {user.site and user.site.group: user for user in others}.values():
            spec = (
                isa.TensorSpec(node.spec.shape, "uint16") if node.narrowed_for(user) else node.spec
            )
            overlaps = self.streaming or (
                self.hides_flows and (self.policy.overlap or user.is_output)
            )
            cycles, lanes = flows.send_cost(
                self.target, spec, decision.result, user.is_output, overlaps
            )
            if self.streaming:
                cycles = cycles + flows.AWAITED_SHARE * lanes
                lanes = self._streams[1] = self._streams[1] + lanes * user.times
            self.lanes, cycles = np.maximum(self.lanes, lanes), cycles * user.times
            self.busy, self._instructions = self.busy + cycles, self._instructions + 1
            self.sending = self.sending + cycles * (not user.is_output)
            last = last if node.narrowed_for(user) else max(last, leaving)
        if others and self.policy.overlap and self.hides_flows:
            self.memory.hold(size, START, position - 1)
            self._to_come = self._to_come - node.spec.nbytes / self.rectangles.areas
        if node.is_state:
            first, last = START, END
            self._to_come = self._to_come - node.spec.nbytes / self.rectangles.areas
        if node.is_carry and node.partner:
            span, after = node.nest[-1], node.partner
            leaves = (user.position for user in after.users)
            first, last = span.first, max(stage.last_use(after, span.last), *leaves, span.last)
        if not (node.overwrites or node.is_last):
            self.memory.hold(size, first, last)

    def _overwrites(self, node: Node) -> bool:
        """Whether a result can take an operand's place, and so needs memory only once that dies."""
        return isinstance(node.operation, isa.Elementwise) and any(
            in_step(node, edge)
            and edge.spec.nbytes == node.spec.nbytes
            and edge.root.operation is not None
            and all(u in self.stage.inside and u.position <= node.position for u in edge.root.users)
            for edge in node.edges
        )

    def _add_collective(self, lengths: Count) -> None:
        if isinstance(lengths, np.ndarray) and lengths.ndim:
            self.stretches.use(lengths)
            self._instructions = self._instructions + (lengths > 1).sum(0)
