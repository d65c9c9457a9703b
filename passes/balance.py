"""Buffers skip connections, so that a pipeline's short path does not hold up its long one.

A flow with a lead of d arrives d steps before it is used. Too small a lead stalls the sender, and
too large a one stalls the long path, so the leads are tried against a timetable: if every kernel
can do its transfers in order within one period, the pipeline keeps that period and cannot lock.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy.sparse import csgraph, csr_array
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.fabric import FlowOp, target_of
from dialects.pe import read_kernels, write_kernels
from passes.allocate import spare_bytes
from wafer_model.layout import AXES
from wafer_model.program import Collective, Compute, Instruction, Kernel, Recv, Send
from wafer_model.target import Target

Pair = tuple[int, int]
_PERIOD_GROWTH = 1.06


class _Stage(NamedTuple):
    """A kernel's program as receives, work and sends."""

    recvs: list[Recv]
    work: list[Instruction]
    sends: list[Send]


@dataclass(frozen=True)
class BalancePass(ModulePass):
    name = "balance"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels, weights = read_kernels(op)
        cycles = {
            inner.record.name: inner.record.cycles for inner in op.ops if isinstance(inner, FlowOp)
        }
        placed = [kernel for kernel in kernels if not kernel.on_host]
        pipeline = _Pipeline(placed, cycles, target_of(op))
        if pipeline.applies and (leads := pipeline.leads()):
            write_kernels(
                op, pipeline.rewritten(leads) + [k for k in kernels if k.on_host], weights
            )


def _stage(kernel: Kernel) -> _Stage:
    recvs = [step for step in kernel.program if isinstance(step, Recv) and not step.own]
    sends = [step for step in kernel.program if isinstance(step, Send)]
    return _Stage(recvs, list(kernel.program[len(recvs) : len(kernel.program) - len(sends)]), sends)


class _Pipeline:
    def __init__(self, kernels: list[Kernel], cycles: dict[str, int], target: Target) -> None:
        self.kernels, self.cycles, self.target = kernels, cycles, target
        self.stages = [_stage(kernel) for kernel in kernels]
        senders = {send.flow: k for k, stage in enumerate(self.stages) for send in stage.sends}
        self.pairs: dict[str, Pair] = {
            recv.flow: (senders[recv.flow], k)
            for k, stage in enumerate(self.stages)
            for recv in stage.recvs
            if recv.flow in senders
        }
        staged = all(
            (*s.recvs, *s.work, *s.sends) == k.program for s, k in zip(self.stages, kernels)
        )
        self.applies = staged and all(source < sink for source, sink in self.pairs.values())
        self.work = [self._work(kernel, stage) for kernel, stage in zip(kernels, self.stages)]

    def _work(self, kernel: Kernel, stage: _Stage) -> int:
        total = 0
        for step in stage.work:
            if isinstance(step, Compute):
                total += kernel.compute_cycles(step, self.target)
            elif isinstance(step, Collective):
                hop = 1 if step.mnemonic == "broadcast" else 2 * self.target.ramp_cycles + 2
                length = dict(zip(AXES, (kernel.width, kernel.height)))[step.axis]
                total += math.prod(kernel.by_name[step.buffer].tile) + hop * length
            elif isinstance(step, Recv):
                total += self.cycles[step.flow]
        return total

    def _time(self, steps: list[Recv] | list[Send]) -> int:
        return sum(self.cycles[step.flow] for step in steps)

    def _slack(self) -> dict[Pair, tuple[float, int]]:
        """How much earlier than needed each skip arrives, and the most lead that it may have."""
        graph = nx.DiGraph(list(self.pairs.values()))
        done, level, found = [0.0] * len(self.stages), [0] * len(self.stages), {}
        for k, stage in enumerate(self.stages):
            sources = list(graph.predecessors(k)) if k in graph else []
            start = max((done[source] for source in sources), default=0.0)
            level[k] = max((level[source] + 1 for source in sources), default=0)
            done[k] = start + self.work[k] + self._time(stage.sends)
            skips = [source for source in sources if level[source] + 1 < level[k]]
            spare = max(spare_bytes(self.kernels[k], self.target), 0) if skips else 0
            for source in skips:
                recvs = [r for r in stage.recvs if self.pairs.get(r.flow) == (source, k)]
                size = sum(self.kernels[k].by_name[recv.buffer].bytes_per_pe for recv in recvs)
                # One slot's worth is held back: a ring no longer shares memory with temporaries.
                room = spare // len(skips) // max(size, 1) - 1
                most = min(level[k] - level[source] - 1, room)
                found[source, k] = (start - done[source] + 2 * self._time(recvs), max(most, 0))
        return found

    def _ordered(self, stage: _Stage, leads: dict[Pair, int]) -> _Stage:
        """A buffered flow is sent first and received last, which gives it the most freedom."""

        def buffered(step: Recv | Send) -> bool:
            return leads.get(self.pairs.get(step.flow, (0, 0)), 0) > 0

        sends = sorted(stage.sends, key=lambda send: not buffered(send))
        return _Stage(sorted(stage.recvs, key=buffered), stage.work, sends)

    def _keeps(self, leads: dict[Pair, int], period: float) -> bool:
        event = {flow: index for index, flow in enumerate(self.cycles)}
        latest: dict[Pair, float] = {}
        for stage, work in zip(self.stages, self.work):
            recvs, _, sends = self._ordered(stage, leads)
            steps = [(r.flow, leads.get(self.pairs.get(r.flow, (0, 0)), 0)) for r in recvs]
            steps += [(send.flow, 0) for send in sends]
            for position, (flow, lead) in enumerate(steps):
                before, lead_before = steps[position - 1]
                gap = self.cycles[before] + 1 + work * (position == len(recvs) % len(steps))
                allowed = (lead - lead_before + (position == 0)) * period - gap
                key = (event[before], event[flow])
                # The odd fraction keeps an entry from being zero, which would mean no edge.
                latest[key] = min(allowed + 1e-3 / 7, latest.get(key, math.inf))
        rows, columns = np.array(list(latest), np.int32).T
        graph = csr_array((list(latest.values()), (rows, columns)), shape=(len(event),) * 2)
        try:
            csgraph.johnson(graph, indices=0)
        except csgraph.NegativeCycleError:
            return False
        return True

    def leads(self) -> dict[Pair, int]:
        slack = self._slack()
        if not any(most for _, most in slack.values()):
            return {}
        busy = [
            self._time(s.recvs) + work + self._time(s.sends)
            for s, work in zip(self.stages, self.work)
        ]
        period = max(busy) * 1.01 + len(self.cycles)
        while not self._keeps({}, period):
            for rounded in (math.ceil, round):
                leads = {
                    pair: min(rounded(early / period), most)
                    for pair, (early, most) in slack.items()
                }
                if self._keeps(leads, period):
                    return leads
            period *= _PERIOD_GROWTH
        return {}

    def rewritten(self, leads: dict[Pair, int]) -> list[Kernel]:
        kernels = []
        for kernel, stage in zip(self.kernels, self.stages):
            recvs, work, sends = self._ordered(stage, leads)
            recvs = [replace(r, lead=leads.get(self.pairs.get(r.flow, (0, 0)), 0)) for r in recvs]
            extra = Counter({recv.buffer: recv.lead for recv in recvs})
            buffers = [replace(buffer, slots=1 + extra[buffer.name]) for buffer in kernel.buffers]
            kernels.append(kernel.with_contents(buffers, [*recvs, *work, *sends]))
        return kernels
