"""Tiles a stage's ops one after another, on all rectangles at once, by what lowering would emit.

Each op takes its cheapest candidate, given where its operands lie. A pointwise op or a state with
nothing to follow waits until a user says which layout it wants.
"""

import functools
import math

import numpy as np

from passes.analysis.graph import Edge, Node
from passes.sizing import flows
from passes.sizing.candidates import Task, following, loops_of, searched, tile_extents
from passes.sizing.decisions import Decision
from passes.sizing.operands import (
    Supply,
    kept_dims,
)
from passes.sizing.policy import MemoryPlan, Policy
from passes.sizing.rectangles import Rectangles
from passes.sizing.results import Result, reduced
from passes.sizing.sharding import Sharding, Shunned, pick
from passes.sizing.stage import (
    Stage,
    is_pointwise,
    may_wait,
    operation_or_copy,
)
from passes.sizing.supplier import Supplier
from passes.sizing.turns import OVERFLOW_PRICE, Moving, Timing, Turns
from passes.sizing.usage import Usage
from wafer_model import costs, isa
from wafer_model.isa.operation import Count, ceil_div, volume
from wafer_model.program.kernel import word_aligned
from wafer_model.program.wire import word_count

# A flow that runs beside work may still outlast it, so a shorter one is worth this much.
_LANE_SHARE = 0.3
_ILLEGAL, _NEW_STRETCH_SHARE = 1e18, 0.03
# The depth to which waiting ops pile up before they choose for themselves.
_MOST_WAITING = 48


class Tiler:
    """`bytes` is what a PE needs on each rectangle, and `cycles[serial]` what a step takes."""

    def __init__(
        self, stage: Stage, rectangles: Rectangles, policy: Policy, memory_plan: MemoryPlan
    ) -> None:
        self.stage, self.rectangles = stage, rectangles
        self.policy, self.memory_plan = policy, memory_plan
        self.target, self.sides = stage.target, rectangles.sides
        self.decisions: dict[Node, Decision] = {}
        self._timings: dict[Node, Timing] = {}
        self._waiting: dict[Node, int] = {}
        self._family_layout: dict[Node, Sharding] = {}
        self._usage = usage = Usage(stage, rectangles, policy, memory_plan)
        self._supplier = Supplier(usage, self.decisions, self._waiting, self._least_dealt_bytes)
        for node in stage.repeated:
            usage.repeat(node)
        for node in stage.nodes:
            usage.memory.reach(node.position)
            self._visit(node)
        for node in reversed(stage.nodes):
            if node in self._waiting:
                self._settle(node)
        if self._timings:
            self._squeeze()
        self.bytes, self.cycles = usage.totals()

    def _visit(self, node: Node) -> None:
        depth = 1 + max((self._waiting.get(edge.root, 0) for edge in node.edges), default=0)
        waits = may_wait(node) and depth < _MOST_WAITING and node.spec.size > 1
        if node.is_stack_access:
            waits = waits and not self._usage.layouts(node, node.edges[0])
        if waits and not self._to_follow(node):
            self._waiting[node] = depth
        else:
            self._settle(node)

    def _to_follow(self, node: Node) -> list[Sharding]:
        """The layouts of a pointwise op's whole operands, and that of its family."""
        old = node.partner if node.is_update or node.is_last else node.overwrites
        if old in self.decisions:
            return [self.decisions[old].result]
        whole = (e for e in node.edges if e.spec.shape == node.spec.shape and not e.root.repeated)
        whole = () if node.is_carry else whole
        known = [self._family_layout.get(self.stage.family[node])]
        known += [
            x for e in whole for x, present, _ in self._usage.layouts(node, e) if np.all(present)
        ]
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
        return Task(operation_or_copy(node), node.rule, specs, free, lean, *choices)

    def _candidates(self, node: Node) -> Sharding:
        if (is_pointwise(node) or node.overwrites) and (known := self._to_follow(node)):
            return Sharding.joined(known)
        if math.prod(node.rule.loops) <= 1:
            return self._usage.copies
        stage, rule = self.stage, node.rule
        found = [searched(self._task(node), self.target, self.rectangles)]
        for edge, access in zip(node.edges, rule.operands):
            if not edge.root.repeated and edge.spec.shape:
                found += [
                    following(x, access, rule) for x, *_ in self._usage.layouts(node, edge)[:2]
                ]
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
            sum(x.spec.nbytes for x in weights if not self._usage.held[x]) / self.rectangles.areas
        )
        unused = self._usage.unused + first_used
        # A stack that waits for its layout has its memory already.
        stacks = sum(x.spec.nbytes for x in self._waiting if x.is_carry)
        unused = unused - stacks / self.rectangles.areas
        room = np.maximum(unused - first_used, 0) * self.memory_plan.buffers
        supplies = [
            self._supplier.supply(node, edge, access, loops, cuts, steps, room)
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
            self._fetch(node, edge, supply, turns)
        result = Result._make(pick(x, best) if isinstance(x, np.ndarray) else x for x in result)
        self._usage.compute(node, turns, result)
        if (node.is_update or node.is_last) and node.partner in self._waiting:
            self._settle(node.partner, decision.result)
        if not node.is_update:
            self._usage.hold_result(node, decision, result)

    def _fetch(self, node: Node, edge: Edge, supply: Supply, turns: Turns) -> None:
        root, held, usage = edge.root, supply.held, self._usage
        usage.fetch(node, edge, supply)
        if root in self._waiting:
            names = {name: dim for dim, name in enumerate(kept_dims(root.spec, edge.views))}
            overlaps = (held.parts < 0).any(0)
            plain = held._replace(parts=np.abs(held.parts)) if overlaps.any() else held
            self._settle(root, plain.renamed([names.get(dim) for dim in range(edge.spec.rank)]))
            usage.memory.hold(supply.bytes * (overlaps | bool(edge.views)), *root.needed_by(node))
        else:
            usage.hold_operand(node, edge, supply)
        if np.any(supply.lengths > 1) and not (usage.streaming or root.narrowed_for(node)):
            usage.keep_gathered(node, edge, supply, turns.count == 1)

    def _work_after(self, node: Node) -> Count:
        """The cycles that each element of a result costs in the pointwise ops that follow."""
        return self.stage.family_cycles[self.stage.family[node]]

    def _hint(self, node: Node) -> Sharding | None:
        """The layout in which a result should end."""
        return self._family_layout.get(self.stage.family[node])

    @property
    def _least_dealt_bytes(self) -> int:
        return self.target.instruction_bytes

    def _surcharge(
        self, node: Node, loops: Sharding, supplies: list[Supply], result: Result
    ) -> Count:
        """The factor for taking more colors, or for what the hardware or the user rules out."""
        new = np.zeros((2, 1, 1), bool)
        for lengths in (x.lengths for x in (*supplies, result) if np.ndim(x.lengths)):
            new = new | self._usage.stretches.are_new(lengths)
        factor = (
            1
            + _NEW_STRETCH_SHARE * new.sum(0)
            + _ILLEGAL * (self._usage.stretches.trees & new.all(0))
        )
        if any(shunned := self._shunned(node)):
            # What is only pushed there by an operand pays no more than it would for the flow.
            chosen = functools.reduce(np.logical_or, (s.fresh for s in supplies), not supplies)
            factor = factor * np.where(
                loops.cuts_any(shunned) & chosen, self._task(node).shunning, 1
            )
        if node.rule.reduced:
            apart = loops.skips(node.rule.reduced) | ~self._usage.stretches.allow(
                result.lengths
            ).all(0)
            factor = factor + _ILLEGAL * apart
        if node.is_stack_access:
            factor = factor + _ILLEGAL * loops.among(loops_of(node.rule.operands[0][:1])).any(0)
        if node.rule.ordered:
            factor = factor + _ILLEGAL * loops.among(node.rule.ordered).any(0)
        if (stationary := self._stationary(node)) is not None:
            access = (*node.rule.operands, node.rule.result)[stationary]
            factor = factor + 100 * loops.leaves_copies(loops_of(access))
        return factor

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
                self._usage.stretches.trees,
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
            self.target,
            operation_or_copy(node),
            node.rule,
            specs,
            steps,
            moving,
            in_place,
            may_overlap,
        )

    def _squeeze(self) -> None:
        """Shortens chunks where buffers that later ops asked for turned out to be there too."""
        held, most = self._usage.memory.profile(), self.policy.budget - self._usage.code
        for node, timing in self._timings.items():
            old, over = self.decisions[node].turns, held[node.position] - most
            # A gathered operand that stays for later users has to come whole.
            if np.any(lacks := (over > 0) & ((old.count > 1) | self._usage.streaming)):
                new = timing.best(old.bytes - over)
                new = Turns(*(np.where(lacks, x, y) for x, y in zip(new, old)))
                self.decisions[node] = self.decisions[node]._replace(turns=new)
                self._usage.memory.hold(new.bytes - old.bytes, node.position, node.position)
                self._usage.busy = self._usage.busy + (new.cycles - old.cycles) * node.times
