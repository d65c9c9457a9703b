"""Tiles a stage's ops one after another, on all rectangles at once, by what lowering would emit.

Each op takes its cheapest candidate, given where its operands lie. A pointwise op or a state with
nothing to follow waits until a user says which layout it wants.
"""

import functools
import math
from collections import defaultdict

import numpy as np

from passes.analysis.graph import COPY, Edge, Node
from passes.sizing import flows
from passes.sizing.candidates import Task, following, loops_of, searched, tile_extents
from passes.sizing.decisions import Decision
from passes.sizing.landing import takes_wide_bus
from passes.sizing.memory import END, START, MemoryProfile
from passes.sizing.operands import (
    Held,
    Supply,
    copy_lengths,
    dealt_out,
    kept_dims,
    seen_through,
    wanted,
)
from passes.sizing.policy import MemoryPlan, Policy
from passes.sizing.rectangles import Rectangles
from passes.sizing.results import Result, reduced
from passes.sizing.sharding import INNER, NONE, Sharding, Shunned, pick
from passes.sizing.stage import (
    REUSE_DISTANCE,
    Stage,
    in_step,
    is_pointwise,
    may_wait,
    most_kept_bytes,
    operation_of,
    stays_put,
)
from passes.sizing.turns import OVERFLOW_PRICE, Moving, Timing, Turns
from wafer_model import costs, isa
from wafer_model.isa.operation import Access, Count, ceil_div, volume
from wafer_model.program.kernel import word_aligned
from wafer_model.program.wire import word_count

_RECODE = isa.Narrow("fp16")
# A flow that runs beside work may still outlast it, so a shorter one is worth this much.
_LANE_SHARE = 0.3
_ILLEGAL, _NEW_STRETCH_SHARE = 1e18, 0.03
# The depth to which waiting ops pile up before they choose for themselves.
_MOST_WAITING = 48
# Past this share of the memory for one instruction an op, the code is likely to come in overlays.
_MOST_CODE = 0.65


class Tiler:
    """`busy` is the cycles of a step on each rectangle, of which `sending` go to other kernels."""

    def __init__(
        self,
        stage: Stage,
        rectangles: Rectangles,
        policy: Policy,
        memory_plan: MemoryPlan,
    ) -> None:
        self.stage, self.rectangles, self.policy, self.memory_plan = (
            stage,
            rectangles,
            policy,
            memory_plan,
        )
        self._hides_flows = policy.hides_flows and memory_plan.roomy
        self.target, self.sides = stage.target, rectangles.sides
        self.streaming = stage.nodes[0].execution.streaming
        self.decisions: dict[Node, Decision] = {}
        self.busy: Count = np.zeros((1, len(rectangles)))
        self.sending: Count = 0
        # The longest of the flows that run beside that work.
        self.lanes: Count = 0
        # A streamed step's weights take turns on the channels, and so do its gradients.
        self._streams: list[Count] = [0, 0]
        self._memory, self._copies = MemoryProfile(), Sharding.copies(self.sides)
        self._held: dict[Node, list[Held]] = defaultdict(list)
        self._timings: dict[Node, Timing] = {}
        # The flows for one op come in turn, so their second legs share this many bytes.
        self._shares: dict[float, Count] = defaultdict(int)
        self._waiting: dict[Node, int] = {}
        self._family_layout: dict[Node, Sharding] = {}
        # The one length, besides a whole line, on which each axis has collectives, or 0 as yet.
        self._stretch = (
            np.full(self.sides.shape, -1) if policy.frugal else rectangles.lengths.copy()
        )
        # Colors suffice for trees or for stretches on both axes. Short ops gain more from trees.
        reductions = sum(bool(node.rule.reduced) for node in stage.nodes)
        waits = reductions * costs.hop_cycles(self.target) * self.sides.max(0)
        self._trees = (waits > stage.work / rectangles.areas) & (not policy.frugal)
        self._trees = self._trees & (self._stretch <= 0).any(0)
        self._instructions: Count = len(stage.nodes)
        self._to_come: Count = stage.weight_bytes / rectangles.areas
        # What later ops will turn out to need throughout: results that leave, and parts of weights.
        if self._hides_flows and policy.overlap:
            leaving = (n for n in stage.nodes if any(user not in stage.inside for user in n.users))
            self._to_come = self._to_come + sum(n.spec.nbytes for n in leaving) / rectangles.areas
        for node in stage.repeated:
            self._repeat(node)
        for node in stage.nodes:
            self._memory.reach(node.position)
            self._visit(node)
        for node in reversed(stage.nodes):
            if node in self._waiting:
                self._settle(node)
        if self._timings:
            self._squeeze()
        peak = self._memory.peak() + 0 * self.busy
        code = self._instructions * self.target.instruction_bytes * (not self.streaming)
        if policy.overlay:
            overlaid = peak + code > policy.budget
            self.busy = self.busy + overlaid * flows.overlay_cycles(
                self.target, policy.overlay, self._instructions, self._copies
            )
            code = np.where(overlaid, self._overlay_bytes, code)
        self.bytes: np.ndarray = (peak + code)[0]
        # A step's cycles, and the same where kernels take turns: a flow then counts only once.
        self.cycles = [np.maximum(self.busy - x, self.lanes)[0].tolist() for x in (0, self.sending)]

    @property
    def _overlay_bytes(self) -> int:
        """For the stretch of code that runs, and for the one that arrives."""
        return 2 * self.policy.overlay * self.target.instruction_bytes

    @property
    def _code(self) -> Count:
        """What the code is expected to take, as far as it is known."""
        size, most = self.target.instruction_bytes, _MOST_CODE * self.policy.budget
        # Beside the work of a kernel that fills the fabric, overlays cost nothing.
        is_long = self.rectangles.stretches or len(self.stage.nodes) * size > most
        if self.streaming or (self.policy.overlay and is_long):
            return self._overlay_bytes
        return self._instructions * size

    def _repeat(self, node: Node) -> None:
        self._memory.hold(word_aligned(node.spec.size, node.spec.dtype), START, END)
        self._held[node].append(Held((), node.spec, self._copies, np.True_, END))
        if node.operation or node.is_update:
            shapes = [edge.spec.shape for edge in node.edges]
            self.busy = self.busy + operation_of(node).cycles(self.target, shapes, node.spec.shape)
            self._instructions += 1 + sum(len(edge.views) for edge in node.edges)

    def _visit(self, node: Node) -> None:
        depth = 1 + max((self._waiting.get(edge.root, 0) for edge in node.edges), default=0)
        waits = may_wait(node) and depth < _MOST_WAITING and node.spec.size > 1
        if node.is_stack_access:
            waits = waits and not self._layouts(node, node.edges[0])
        if waits and not self._to_follow(node):
            self._waiting[node] = depth
        else:
            self._settle(node)

    def _layouts(self, node: Node, edge: Edge) -> list[tuple[Sharding, Count, int]]:
        """An operand's layouts here: where each exists, and the views that it still takes."""
        found = []
        for held in self._held[edge.root]:
            if (
                held.until >= node.position
                and (seen := seen_through(held, edge))
                and np.any(seen[1])
            ):
                found.append((*seen, len(edge.views) - len(held.views)))
        return found

    def _to_follow(self, node: Node) -> list[Sharding]:
        """The layouts of a pointwise op's whole operands, and that of its family."""
        old = node.partner if node.is_update or node.is_last else node.overwrites
        if old in self.decisions:
            return [self.decisions[old].result]
        whole = (e for e in node.edges if e.spec.shape == node.spec.shape and not e.root.repeated)
        whole = () if node.is_carry else whole
        known = [self._family_layout.get(self.stage.family[node])]
        known += [x for e in whole for x, present, _ in self._layouts(node, e) if np.all(present)]
        return list({id(sharding): sharding for sharding in known if sharding}.values())

    def _stationary(self, node: Node) -> int | None:
        if self.policy.dataflow == "auto" or not isinstance(node.operation, isa.Product):
            return None
        weights = int(node.edges[0].root.activation or not node.edges[1].root.activation)
        return {"result": 2, "weights": weights, "activations": 1 - weights}[self.policy.dataflow]

    def _shunned(self, node: Node) -> Shunned:
        return self.stage.shunned[node] if self.rectangles.stretches else ((), ())

    def _task(self, node: Node) -> Task:
        lean, weights = self.memory_plan.byte_price > 0, self.stage.weight_bytes
        free = tuple(
            e.root.is_constant and not lean and 4 * e.spec.nbytes >= weights for e in node.edges
        )
        specs = (*(edge.spec for edge in node.edges), node.spec)
        choices = self._stationary(node), self._shunned(node)
        return Task(operation_of(node), node.rule, specs, free, lean, *choices)

    def _candidates(self, node: Node) -> Sharding:
        if (is_pointwise(node) or node.overwrites) and (known := self._to_follow(node)):
            return Sharding.joined(known)
        if math.prod(node.rule.loops) <= 1:
            return self._copies
        stage, rule = self.stage, node.rule
        found = [searched(self._task(node), self.target, self.rectangles)]
        for edge, access in zip(node.edges, rule.operands):
            if not edge.root.repeated and edge.spec.shape:
                found += [following(x, access, rule) for x, *_ in self._layouts(node, edge)[:2]]
        if layout := self._family_layout.get(stage.family[node]):
            found.append(following(layout, rule.result, rule))
        return Sharding.joined(found)

    def _settle(self, node: Node, loops: Sharding | None = None) -> None:
        self._waiting.pop(node, None)
        for edge in node.edges:
            names = kept_dims(edge.root.spec, edge.views)
            hidden = any(
                name is None and size > 1 for name, size in zip(names, edge.root.spec.shape)
            )
            tied = self._family_layout.get(self.stage.family.get(edge.root, node))
            if edge.root in self._waiting and (hidden or tied):
                self._settle(edge.root)
        rule, loops = node.rule, loops or self._candidates(node)
        cuts = loops.cuts(len(rule.loops))
        steps = [ceil_div(size, cut) for size, cut in zip(rule.loops, cuts)]
        # The weights that this op is the first to use are counted among its own buffers.
        weights = {e.root for e in node.edges if e.root.is_constant or e.root.is_state}
        first_used = (
            sum(x.spec.nbytes for x in weights if not self._held[x]) / self.rectangles.areas
        )
        unused = self.policy.budget - self._memory.live - self._code - self._to_come + first_used
        # A stack that waits for its layout has its memory already.
        stacks = sum(x.spec.nbytes for x in self._waiting if x.is_carry)
        unused = unused - stacks / self.rectangles.areas
        room = np.maximum(unused - first_used, 0) * self.memory_plan.buffers
        supplies = [
            self._supply(node, edge, access, loops, cuts, steps, room)
            for edge, access in zip(node.edges, rule.operands)
        ]
        result = self._result(node, loops, steps)
        lasting = word_aligned(result.elements, node.spec.dtype) + sum(s.bytes for s in supplies)
        timing = self._timing(node, steps, supplies, result)
        chunks = np.minimum(room, unused - lasting - result.bytes)
        turns = timing.best(chunks) if timing else Turns(0, 1, False, 0, 0)
        best = np.zeros(len(self.rectangles), np.intp)
        if loops.dim.shape[1] > 1:
            cycles = (
                turns.cycles
                + result.cycles
                + sum(s.cycles + s.later + _LANE_SHARE * s.lanes for s in supplies)
                + result.later
            )
            over = np.maximum(lasting + result.bytes + turns.bytes - unused, 0)
            price = cycles * self._surcharge(node, loops, supplies, result)
            best = (price + OVERFLOW_PRICE * over + self.memory_plan.byte_price * lasting).argmin(0)
        supplies = [Supply(s.held.chosen(best), *(pick(x, best) for x in s[1:])) for s in supplies]
        turns = Turns(*(pick(x, best) for x in turns))
        decision = Decision(
            loops.chosen(best), [s.held for s in supplies], result.sharding.chosen(best), turns
        )
        self.decisions[node] = decision
        if timing and timing.moving and self.rectangles.stretches:
            self._timings[node] = timing.chosen(best)
        self._family_layout[self.stage.family[node]] = decision.result
        for edge, supply in zip(node.edges, supplies):
            self._fetched(node, edge, supply)
            if np.any(supply.lengths > 1) and not (self.streaming or edge.root.narrowed_for(node)):
                self._keep_gathered(node, edge, supply, turns.count == 1)
        self._made(
            node,
            decision,
            Result._make(pick(x, best) if isinstance(x, np.ndarray) else x for x in result),
        )

    def _work_after(self, node: Node) -> Count:
        """The cycles that each element of a result costs in the pointwise ops that follow."""
        return self.stage.family_cycles[self.stage.family[node]]

    def _hint(self, node: Node) -> Sharding | None:
        """The layout in which a result should end."""
        return self._family_layout.get(self.stage.family[node])

    @property
    def _least_dealt_bytes(self) -> int:
        """A constant's tile of this size is copied, and never shared out and gathered again."""
        return self.target.instruction_bytes

    def _has_routes(self, lengths: Count) -> Count:
        return (
            (lengths == 1)
            | (lengths == self.sides)
            | (lengths == self._stretch)
            | (self._stretch == 0)
        )

    def _uses_line(self, lengths: Count) -> None:
        if np.ndim(lengths):
            self._stretch = np.where((lengths > 1) & (lengths < self.sides), lengths, self._stretch)
            self._stretch[self._trees & (self._stretch == 0) & (self._stretch[::-1] > 0)] = -1
            self._instructions = self._instructions + (lengths > 1).sum(0)

    def _surcharge(
        self, node: Node, loops: Sharding, supplies: list[Supply], result: Result
    ) -> Count:
        """The factor for taking more colors, or for what the hardware or the user rules out."""
        new = np.zeros((2, 1, 1), bool)
        for lengths in (x.lengths for x in (*supplies, result) if np.ndim(x.lengths)):
            new = new | ((lengths > 1) & (lengths < self.sides) & (self._stretch == 0))
        factor = 1 + _NEW_STRETCH_SHARE * new.sum(0) + _ILLEGAL * (self._trees & new.all(0))
        if any(shunned := self._shunned(node)):
            # What is only pushed there by an operand pays no more than it would for the flow.
            chosen = functools.reduce(np.logical_or, (s.fresh for s in supplies), not supplies)
            factor = factor * np.where(
                loops.cuts_any(shunned) & chosen, self._task(node).shunning, 1
            )
        if node.rule.reduced:
            apart = loops.skips(node.rule.reduced) | ~self._has_routes(result.lengths).all(0)
            factor = factor + _ILLEGAL * apart
        if node.is_stack_access:
            factor = factor + _ILLEGAL * loops.among(loops_of(node.rule.operands[0][:1])).any(0)
        if node.rule.ordered:
            factor = factor + _ILLEGAL * loops.among(node.rule.ordered).any(0)
        if (stationary := self._stationary(node)) is not None:
            access = (*node.rule.operands, node.rule.result)[stationary]
            factor = factor + 100 * loops.leaves_copies(loops_of(access))
        return factor

    def _supply(
        self,
        node: Node,
        edge: Edge,
        access: Access,
        loops: Sharding,
        cuts: np.ndarray,
        steps: list[Count],
        room: Count,
    ) -> Supply:
        root, spec, known = edge.root, edge.spec, self._layouts(node, edge)
        if root.repeated:
            return Supply(self._copies)
        half = root.narrowed_for(node)
        if (
            in_step(node, edge)
            and not half
            and any(x is loops and np.all(at) for x, at, _ in known)
        ):
            return Supply(loops)
        need = wanted(loops, cuts, access, spec.shape, node.rule)
        extents = tile_extents(access, spec.shape, steps, node.rule)
        found: Supply | None = None
        for sharding, present, views in reversed(known):
            direct, lengths = sharding.supplies(need)
            gathers = (lengths > 1).any(0) & self._has_routes(lengths).all(0)
            usable = present & (direct | (gathers & (not stays_put(node, edge))))
            elements = volume(sharding.extents(spec.shape))
            cycles = views * COPY.cycles(self.target, [], [elements])
            size = min(views, 2) * word_aligned(elements, spec.dtype)
            here = Supply(sharding, ~np.True_, lengths, elements, cycles, size)
            if found is None and np.all(usable):
                found = here
                continue
            found = found or self._fresh(node, edge, need, extents, room)
            usable = usable & (direct | found.fresh)
            rest = (np.where(usable, new, old) for old, new in zip(found[1:], here[1:]))
            found = Supply(found.held.unless(usable, sharding), *rest)
        found = found or self._fresh(node, edge, need, extents, room)
        if kept := node.nest[root.depth_for(node) :]:
            found = found._replace(cycles=found.cycles / math.prod(span.count for span in kept))
        if half:
            cycles = found.cycles + _RECODE.cycles(self.target, [], [found.elements])
            found = found._replace(
                cycles=cycles, bytes=found.bytes + word_aligned(found.elements, spec.dtype)
            )
        return found

    def _fresh(
        self, node: Node, edge: Edge, need: Sharding, extents: list[Count], room: Count
    ) -> Supply:
        """An operand laid out to order: a constant, a waiting op, or what a flow brings."""
        root, spec, target, stage = edge.root, edge.spec, self.target, self.stage
        if root.is_constant and edge.views:
            return Supply(
                self._copies,
                np.True_,
                1,
                spec.size,
                0,
                word_aligned(root.spec.size + 2 * spec.size, spec.dtype),
            )
        dtype = "uint16" if root.narrowed_for(node) else spec.dtype
        lengths, elements = copy_lengths(need), volume(extents)
        lengths, size = (
            np.where(self._has_routes(lengths), lengths, 1),
            word_aligned(elements, dtype),
        )
        share = (
            self.memory_plan.weights
            * self.policy.budget
            * min(spec.nbytes / max(stage.weight_bytes, 1), 1)
        )
        follows = stage.family_cycles[stage.family[root]] if root in self._waiting else 0
        if root.is_constant or root in self._waiting:
            latency = 2 * lengths.max(0) + target.loop_start_cycles
            deal = (size > np.maximum(share, self._least_dealt_bytes)) | (
                elements * (follows - 1) > latency
            )
        else:
            stays = (
                stage.last_use(root) > node.position + REUSE_DISTANCE and root not in stage.inside
            )
            deal = size > room / (12 if stays else 3)
        deal = deal & (not stays_put(node, edge))
        held, gathers, tile = dealt_out(need, extents, lengths, deal)
        elements, cycles = volume(tile), 0
        size = word_aligned(elements, dtype)
        if root in self._waiting:
            moves = (held.parts < 0).any(0)
            cycles = len(edge.views) * COPY.cycles(target, [], [elements])
            if moves.any():
                cycles = np.where(
                    moves, flows.receive_cost(target, spec, spec.shape, held, tile).blocking, cycles
                )
            later = follows * elements
            if root.is_stack_access:
                # The whole stack will lie as this item does.
                later = later + self.memory_plan.byte_price * size * (
                    root.edges[0].spec.shape[0] - 1
                )
            return Supply(held, np.True_, gathers, elements, cycles, size, later)
        if not root.is_constant:
            origin = (
                "kernel" if not root.is_input else "prefetched" if self._hides_flows else "host"
            )
            origin = "sparse" if root.streams_to(node) else origin
            made = self.decisions[root].result if root in self.decisions else None
            if (kept := root.is_kept and self._held[root]) or takes_wide_bus(root, target):
                origin = "kernel"
            senders = flows.holding_lines(made, root.spec.shape) if made else None
            sent = isa.TensorSpec(root.spec.shape, dtype)
            cycles, lanes = flows.receive_cost(
                target,
                sent,
                spec.shape,
                held,
                tile,
                origin,
                senders,
                self.memory_plan.roomy,
                stage.rivals(root) * self.policy.overlap,
            )
            if takes_wide_bus(root, target) and not kept:
                direct = (
                    (held.dim[0] != NONE) & (held.parts[0] == self.sides[0]) & (held.depth[0] == 0)
                )
                direct = direct & (held.parts > 0).all(0) & (not edge.views)
                heard, lanes = flows.wide_bus_cost(target, sent, held, direct)
                cycles = heard + cycles * ~direct
                size = size + ~direct * ceil_div(sent.nbytes, self.rectangles.areas)
            return Supply(held, np.True_, gathers, elements, cycles, size, 0, lanes)
        return Supply(held, np.True_, gathers, elements, cycles, size)

    def _result(self, node: Node, loops: Sharding, steps: list[Count]) -> Result:
        rule, spec, target = node.rule, node.spec, self.target
        dim_of = {index.loop: dim for dim, index in enumerate(rule.result) if index}
        sharding = loops.renamed([dim_of.get(loop) for loop in range(len(rule.loops))])
        extents = tile_extents(rule.result, spec.shape, steps, rule)
        family = self.stage.family[node]
        hint, found = self._hint(node), Result(sharding, volume(extents))
        if rule.reduced:
            found = reduced(
                target,
                node,
                sharding,
                extents,
                loops.lengths(loops.among(rule.reduced)),
                hint,
                self._trees,
                self._work_after(node),
                self._shunned(node),
            )
        if loops.dim.shape[1] == 1 or is_pointwise(node):
            return found
        later = self.stage.family_cycles[family] * found.elements
        if hint:
            usable, _ = found.sharding.supplies(hint)
            move = flows.receive_cost(
                target, spec, spec.shape, hint, hint.extents(spec.shape)
            ).blocking
            later = np.where(usable, 0, move)
        if any(user not in self.stage.inside for user in node.users):
            later = later + flows.send_cost(target, spec, found.sharding, False, False).blocking
        return found._replace(later=later)

    def _timing(
        self, node: Node, steps: list[Count], supplies: list[Supply], result: Result
    ) -> Timing | None:
        if node.is_state or (node.is_last and node.edges[0].root.overwrites):
            return None
        moving, gathers = list(result.first), 0
        for edge, access, supply in zip(node.edges, node.rule.operands, supplies):
            if np.any(supply.lengths > 1):
                piece = word_count(supply.elements, edge.spec.dtype)
                whole = (supply.lengths == self.sides) & (supply.lengths > 1)
                in_margin = costs.wants_margins(self.target) and whole.any(0)
                sizes = supply.lengths.max(0), piece, False, in_margin
                moving.append(Moving(access, edge.spec, "all_gather", *sizes))
                gathers = gathers + (supply.lengths > 1)
        # Two all-gathers on one axis would share their colors.
        may_overlap = np.all(gathers < 2, 0) if np.ndim(gathers) else True
        specs = [*(edge.spec for edge in node.edges), node.spec]
        in_place = bool(node.overwrites) or node.is_carry or node.is_last
        return Timing(
            self.target, operation_of(node), node.rule, specs, steps, moving, in_place, may_overlap
        )

    def _squeeze(self) -> None:
        """Shortens chunks where buffers that later ops asked for turned out to be there too."""
        held, most = self._memory.profile(), self.policy.budget - self._code
        for node, timing in self._timings.items():
            old, over = self.decisions[node].turns, held[node.position] - most
            # A gathered operand that stays for later users has to come whole.
            if np.any(lacks := (over > 0) & ((old.count > 1) | self.streaming)):
                new = timing.best(old.bytes - over)
                new = Turns(*(np.where(lacks, x, y) for x, y in zip(new, old)))
                self.decisions[node] = self.decisions[node]._replace(turns=new)
                self._memory.hold(new.bytes - old.bytes, node.position, node.position)
                self.busy = self.busy + (new.cycles - old.cycles) * node.times

    def _fetched(self, node: Node, edge: Edge, supply: Supply) -> None:
        root, stage = edge.root, self.stage
        self.busy = self.busy + supply.cycles * node.times
        first, last = root.needed_by(node)
        if self.streaming:
            self._streams[0] = self._streams[0] + supply.lanes * node.times
        self.lanes = np.maximum(self.lanes, self._streams[0] if self.streaming else supply.lanes)
        self._uses_line(supply.lengths)
        self._instructions = self._instructions + np.maximum(
            len(edge.views) * ~np.bool_(supply.fresh), supply.fresh & (not root.is_constant)
        )
        if root in self._waiting:
            names = {name: dim for dim, name in enumerate(kept_dims(root.spec, edge.views))}
            plain = (
                supply.held._replace(parts=np.abs(supply.held.parts))
                if (supply.held.parts < 0).any()
                else supply.held
            )
            self._settle(root, plain.renamed([names.get(dim) for dim in range(edge.spec.rank)]))
            moved = (supply.held.parts < 0).any(0) | bool(edge.views)
            self._memory.hold(supply.bytes * moved, first, last)
            return
        if np.ndim(supply.bytes) or supply.bytes:
            self._memory.hold(supply.bytes * ~np.bool_(supply.fresh), first, last)
        if not np.any(supply.fresh):
            return
        if root.is_kept or not self.streaming:
            last = stage.last_use(root, last, REUSE_DISTANCE if root in stage.inside else math.inf)
        if root.is_constant:
            first, last = START, END
            self._to_come = self._to_come - root.spec.nbytes / self.rectangles.areas * (
                not self._held[root]
            )
        elif self.policy.overlap and root not in stage.inside:
            first = START
        self._memory.hold(supply.bytes * supply.fresh, first, last)
        if np.any(supply.lanes) and not self.streaming:
            self._memory.hold(supply.bytes * (supply.lanes > 0), START, END)
        if self.memory_plan.roomy and not root.is_constant:
            shares = flows.share_bytes(supply.held, supply.bytes) * supply.fresh
            self._memory.hold(more := np.maximum(shares - self._shares[first], 0), first, first)
            self._shares[first] = self._shares[first] + more
        present = supply.fresh & (supply.held.parts > 0).all(0)
        if not (root.is_constant and edge.views):
            self._held[root].append(Held(edge.views, edge.spec, supply.held, present, last))

    def _keep_gathered(self, node: Node, edge: Edge, supply: Supply, whole: Count) -> None:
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
            self._memory.hold(size * kept, node.position + 0.5, last)
            self._held[edge.root].append(Held(edge.views, edge.spec, gathered, kept, last))

    def _made(self, node: Node, decision: Decision, result: Result) -> None:
        stage, position, turns = self.stage, node.position, decision.turns
        once = node.nest[-1].count if node.is_carry else 1
        self.busy = self.busy + (turns.cycles + result.cycles) * (node.times // once)
        self._uses_line(result.lengths)
        if np.ndim(turns.count):
            self._instructions = self._instructions + 2 * (turns.count > 1) + 3 * turns.overlaps
        if np.ndim(scratch := turns.bytes + result.bytes):
            self._memory.hold(scratch, position, position)
        if (node.is_update or node.is_last) and node.partner in self._waiting:
            self._settle(node.partner, decision.result)
        if node.is_update:
            return
        size = word_aligned(result.elements, node.spec.dtype)
        self._held[node].append(Held((), node.spec, decision.result, np.True_, END))
        first, last = position + 0.5 * self._overwrites(node), stage.last_use(node, position)
        others = [user for user in node.users if user not in stage.inside]
        leaving = END if self.policy.overlap else max((user.position for user in others), default=0)
        if any(map(node.narrowed_for, node.users)):
            self.busy = self.busy + node.times * _RECODE.cycles(self.target, [], [result.elements])
            self._instructions = self._instructions + 2
            self._memory.hold(size // 2 + 2, position, leaving if others else last)
        for user in {user.site and user.site.group: user for user in others}.values():
            spec = (
                isa.TensorSpec(node.spec.shape, "uint16") if node.narrowed_for(user) else node.spec
            )
            overlaps = self.streaming or (
                self._hides_flows and (self.policy.overlap or user.is_output)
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
        if others and self.policy.overlap and self._hides_flows:
            self._memory.hold(size, START, position - 1)
            self._to_come = self._to_come - node.spec.nbytes / self.rectangles.areas
        if node.is_state:
            first, last = START, END
            self._to_come = self._to_come - node.spec.nbytes / self.rectangles.areas
        if node.is_carry and node.partner:
            span, after = node.nest[-1], node.partner
            leaves = (user.position for user in after.users)
            first, last = span.first, max(stage.last_use(after, span.last), *leaves, span.last)
        if not (node.overwrites or node.is_last):
            self._memory.hold(size, first, last)

    def _overwrites(self, node: Node) -> bool:
        """Whether a result can take an operand's place, and so needs memory only once that dies."""
        return isinstance(node.operation, isa.Elementwise) and any(
            in_step(node, edge)
            and edge.spec.nbytes == node.spec.nbytes
            and edge.root.operation is not None
            and all(u in self.stage.inside and u.position <= node.position for u in edge.root.users)
            for edge in node.edges
        )
