"""Finds and prices each operand's cheapest source, for all of an op's candidates at once."""

import math
from collections.abc import Container, Mapping

import numpy as np

from passes.analysis.graph import COPY, Edge, Node
from passes.sizing import flows
from passes.sizing.candidates import tile_extents
from passes.sizing.decisions import Decision
from passes.sizing.landing import takes_wide_bus
from passes.sizing.operands import (
    RECODE,
    Supply,
    copy_lengths,
    dealt_out,
    wanted,
)
from passes.sizing.sharding import NONE, Sharding
from passes.sizing.stage import (
    REUSE_DISTANCE,
    in_step,
    stays_put,
)
from passes.sizing.usage import Usage
from wafer_model import isa
from wafer_model.isa.operation import Access, Count, ceil_div, volume
from wafer_model.program.kernel import word_aligned


class Supplier:
    """It reads the tiler's `decisions` and `waiting` ops as they stand. A constant's tile of
    `least_dealt_bytes` is copied, and never shared out and gathered again."""

    def __init__(
        self,
        usage: Usage,
        decisions: Mapping[Node, Decision],
        waiting: Container[Node],
        least_dealt_bytes: int,
    ) -> None:
        self._usage, self._stage, self._target = usage, usage.stage, usage.target
        self._policy, self._memory_plan = usage.policy, usage.memory_plan
        self._decisions, self._waiting = decisions, waiting
        self._least_dealt_bytes = least_dealt_bytes

    def supply(
        self,
        node: Node,
        edge: Edge,
        access: Access,
        loops: Sharding,
        cuts: np.ndarray,
        steps: list[Count],
        room: Count,
    ) -> Supply:
        root, spec, known = edge.root, edge.spec, self._usage.layouts(node, edge)
        if root.repeated:
            return Supply(self._usage.copies)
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
            gathers = (lengths > 1).any(0) & self._usage.stretches.allow(lengths).all(0)
            usable = present & (direct | (gathers & (not stays_put(node, edge))))
            elements = volume(sharding.extents(spec.shape))
            cycles = views * COPY.cycles(self._target, [], [elements])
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
            cycles = found.cycles + RECODE.cycles(self._target, [], [found.elements])
            found = found._replace(
                cycles=cycles, bytes=found.bytes + word_aligned(found.elements, spec.dtype)
            )
        return found

    def _fresh(
        self, node: Node, edge: Edge, need: Sharding, extents: list[Count], room: Count
    ) -> Supply:
        """An operand laid out to order: a constant, a waiting op, or what a flow brings."""
        root, spec, target, stage = edge.root, edge.spec, self._target, self._stage
        if root.is_constant and edge.views:
            return Supply(
                self._usage.copies,
                np.True_,
                1,
                spec.size,
                0,
                word_aligned(root.spec.size + 2 * spec.size, spec.dtype),
            )
        dtype = "uint16" if root.narrowed_for(node) else spec.dtype
        lengths, elements = copy_lengths(need), volume(extents)
        lengths, size = (
            np.where(self._usage.stretches.allow(lengths), lengths, 1),
            word_aligned(elements, dtype),
        )
        share = (
            self._memory_plan.weights
            * self._policy.budget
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
                later = later + self._memory_plan.byte_price * size * (
                    root.edges[0].spec.shape[0] - 1
                )
            return Supply(held, np.True_, gathers, elements, cycles, size, later)
        if not root.is_constant:
            origin = (
                "kernel"
                if not root.is_input
                else "prefetched"
                if self._usage.hides_flows
                else "host"
            )
            origin = "sparse" if root.streams_to(node) else origin
            made = self._decisions[root].result if root in self._decisions else None
            if (kept := root.is_kept and self._usage.held[root]) or takes_wide_bus(root, target):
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
                self._memory_plan.roomy,
                stage.rivals(root) * self._policy.overlap,
            )
            if takes_wide_bus(root, target) and not kept:
                direct = (
                    (held.dim[0] != NONE)
                    & (held.parts[0] == self._usage.rectangles.sides[0])
                    & (held.depth[0] == 0)
                )
                direct = direct & (held.parts > 0).all(0) & (not edge.views)
                heard, lanes = flows.wide_bus_cost(target, sent, held, direct)
                cycles = heard + cycles * ~direct
                size = size + ~direct * ceil_div(sent.nbytes, self._usage.rectangles.areas)
            return Supply(held, np.True_, gathers, elements, cycles, size, 0, lanes)
        return Supply(held, np.True_, gathers, elements, cycles, size)
