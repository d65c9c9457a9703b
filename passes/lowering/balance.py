"""Buffers skip connections, so that a pipeline's short path does not hold up its long one.

A flow with a lead of d arrives d steps before it is used. Too small a lead stalls the sender, and
too large a one stalls the long path, so an integer program picks them with a timetable: if every
kernel can do its transfers in order within one period, the pipeline keeps it and cannot lock.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from scipy.sparse import csr_array
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.fabric import FlowOp, RoutesOp, target_of
from dialects.pe import read_kernels, write_kernels
from passes.lowering.allocate import spare_bytes
from passes.lowering.overlap import overlapped, streamed
from passes.lowering.streams import in_order_of
from passes.routing.footprint import cells_of
from wafer_model import costs
from wafer_model.loader.checks.rules import Relays
from wafer_model.loader.network import Route
from wafer_model.program.instructions import Instruction, Recv, Send
from wafer_model.program.kernel import Kernel
from wafer_model.target import Target

Pair = tuple[int, int]
_RATE = ("rate",)
_MOST_NODES, _CLOSE_ENOUGH = 20, 0.01
# The share of the rate that one more step of lead on every skip must gain.
_LEAD_PRICE = 0.005
# Far above the solver's tolerance, within which a circle of waits would pass for a timetable.
_LEAST_GAP = 1e-3


class _ProgramParts(NamedTuple):
    """A kernel's program as receives, work and sends."""

    recvs: list[Recv]
    work: list[Instruction]
    sends: list[Send]


@dataclass(frozen=True)
class BalancePass(ModulePass):
    """With `overlaps` it also lets flows run beside work: see `passes.lowering.overlap`."""

    name = "balance"
    overlaps: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels, weights = read_kernels(op)
        cycles = {
            inner.record.name: inner.record.cycles for inner in op.ops if isinstance(inner, FlowOp)
        }
        placed = [kernel for kernel in kernels if not kernel.on_host]
        pipeline = _Pipeline(placed, cycles, target := target_of(op))
        if pipeline.applies and (leads := pipeline.leads()):
            placed = pipeline.rewritten(leads)
        ports = [kernel for kernel in kernels if kernel.on_host]
        inputs = {step.flow for k in ports for step in k.program if isinstance(step, Send)}
        relays = _relays(op)
        if any(getattr(step, "sparse", False) for port in ports for step in port.program):
            flows = {getattr(step, "flow", "") for port in ports for step in port.program}
            placed = [streamed(k, target, cycles, flows, relays.within(k)) for k in placed]
            ports = [in_order_of(port, placed) for port in ports]
        elif self.overlaps:
            placed = [overlapped(k, target, cycles, inputs, relays.within(k)) for k in placed]
        write_kernels(op, placed + ports, weights)


def _relays(module: ModuleOp) -> Relays:
    """Lanes have no numbers yet, so their colors stand for them."""
    rows = [
        row for op in module.ops if isinstance(op, RoutesOp) for row in op.record.rows if row.relay
    ]
    y, x = cells_of(np.array(rows, np.int64).reshape(-1, len(Route._fields)))
    colors = np.repeat([row.color for row in rows], [row.width * row.height for row in rows])
    return Relays(x - 1, y - 1, colors)


def _stage(kernel: Kernel) -> _ProgramParts:
    recvs = [step for step in kernel.program if isinstance(step, Recv) and not step.own]
    sends = [step for step in kernel.program if isinstance(step, Send)]
    return _ProgramParts(
        recvs, list(kernel.program[len(recvs) : len(kernel.program) - len(sends)]), sends
    )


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
        busy = (
            self._time(s.recvs) + w + self._time(s.sends) for s, w in zip(self.stages, self.work)
        )
        self._busiest = max(busy, default=0) + 1

    def _work(self, kernel: Kernel, stage: _ProgramParts) -> int:
        own = [step for step in stage.work if isinstance(step, Recv)]
        return round(costs.local_cycles(self.target, kernel)) + self._time(own)

    def _time(self, steps: list[Recv] | list[Send]) -> int:
        return sum(self.cycles[step.flow] for step in steps)

    def _most_leads(self) -> dict[Pair, int]:
        """The skip connections that have memory for a lead, and the most that each may have."""
        graph = nx.DiGraph(list(self.pairs.values()))
        level, found = [0] * len(self.stages), {}
        for k, stage in enumerate(self.stages):
            sources = list(graph.predecessors(k)) if k in graph else []
            level[k] = max((level[source] + 1 for source in sources), default=0)
            skips = [source for source in sources if level[source] + 1 < level[k]]
            spare = max(spare_bytes(self.kernels[k], self.target), 0) if skips else 0
            for source in skips:
                recvs = [r for r in stage.recvs if self.pairs.get(r.flow) == (source, k)]
                size = sum(self.kernels[k].by_name[recv.buffer].bytes_per_pe for recv in recvs)
                # One slot's worth is held back: a ring no longer shares memory with temporaries.
                room = spare // len(skips) // max(size, 1) - 1
                if room > 0:
                    found[source, k] = min(level[k] - level[source] - 1, room)
        return found

    def _ordered(self, stage: _ProgramParts, skips: Container[Pair]) -> _ProgramParts:
        """A buffered flow is sent first and received last, which gives it the most freedom."""

        def buffered(step: Recv | Send) -> bool:
            return self.pairs.get(step.flow, (0, 0)) in skips

        sends = sorted(stage.sends, key=lambda send: not buffered(send))
        return _ProgramParts(sorted(stage.recvs, key=buffered), stage.work, sends)

    def _timetable(self, skips: list[Pair]) -> tuple[csr_array, np.ndarray]:
        """Rows and their least values that say: each transfer follows its kernel's last one.

        The columns are the skips' leads, the rate as a share of the busiest kernel's, and each
        flow's start, in periods.
        """
        column = {key: n for n, key in enumerate([*skips, _RATE, *self.cycles])}
        entries, least = [], []
        for stage, work in zip(self.stages, self.work):
            recvs, _, sends = self._ordered(stage, skips)
            steps = [(r.flow, self.pairs.get(r.flow)) for r in recvs]
            steps += [(send.flow, None) for send in sends]
            for position, (flow, pair) in enumerate(steps):
                before, pair_before = steps[position - 1]
                gap = self.cycles[before] + 1 + work * (position == len(recvs) % len(steps))
                terms = [(flow, 1), (pair, 1), (before, -1), (pair_before, -1)]
                terms.append((_RATE, -max(gap / self._busiest, _LEAST_GAP)))
                entries += [(len(least), column[key], x) for key, x in terms if key in column]
                least.append(-(position == 0))
        rows, columns, values = zip(*entries)
        index = np.array([rows, columns], np.int32)
        return csr_array((values, tuple(index)), (len(least), len(column))), np.array(least)

    def _fastest(self, most: dict[Pair, int]) -> tuple[float, dict[Pair, int]]:
        """The best rate found with leads of at most these, and the leads."""
        from scipy.optimize import Bounds, LinearConstraint, milp

        matrix, least = self._timetable(list(most))
        count, starts = len(most), np.ones(len(self.cycles))
        # SciPy's bounds take arrays, though their defaults make them look like floats.
        lower: Any = least
        upper: Any = np.concatenate([list(most.values()), [1], np.inf * starts])
        found = milp(
            np.concatenate([np.full(count, _LEAD_PRICE / max(count, 1)), [-1], 0 * starts]),
            constraints=LinearConstraint(matrix, lower),
            integrality=np.concatenate([np.ones(count), [0], 0 * starts]),
            bounds=Bounds(0, upper),
            options={"node_limit": _MOST_NODES, "mip_rel_gap": _CLOSE_ENOUGH},
        )
        if found.x is None:
            return 0, {}
        return found.x[count], {pair: round(lead) for pair, lead in zip(most, found.x)}

    def leads(self) -> dict[Pair, int]:
        if not (most := self._most_leads()):
            return {}
        rate, leads = self._fastest(most)
        return leads if rate > (1 + _CLOSE_ENOUGH) * self._fastest({})[0] else {}

    def rewritten(self, leads: dict[Pair, int]) -> list[Kernel]:
        kernels = []
        for kernel, stage in zip(self.kernels, self.stages):
            recvs, work, sends = self._ordered(stage, leads)
            recvs = [replace(r, lead=leads.get(self.pairs.get(r.flow, (0, 0)), 0)) for r in recvs]
            extra = Counter({recv.buffer: recv.lead for recv in recvs})
            buffers = [replace(b, slots=b.slots + extra[b.name]) for b in kernel.buffers]
            kernels.append(kernel.with_contents(buffers, [*recvs, *work, *sends]))
        return kernels
