"""Cuts a resident model across wafers: each takes a run of ops, with their weights and state."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.diagnostics import Problem, ValidationError
from dialects.nn.loops import Body, Loops, flattened
from passes.partition.editing import is_product
from wafer_model import isa
from wafer_model.program.kernel import WORD_BYTES
from wafer_model.target import Target

# Up to this share of its memory, a wafer may take more weights than others, to even out the work.
_EASY_FILL = 0.5
# A cut may cost this much more memory than the most even one, to carry less over a link.
_SLACK = 1.02


@dataclass
class _Unit:
    """Ops that share a wafer: one that follows from an input, or a loop. `local` are the ops that
    they read which follow from weights and states alone."""

    ops: list[Operation]
    local: set[Operation] = field(default_factory=set)


class _Chain:
    """A cut at `n` lies before unit n."""

    def __init__(self, module: ModuleOp) -> None:
        self.units: list[_Unit] = []
        self.unit_of: dict[object, int] = {}
        self._updates = {op.state.owner: op for op in module.ops if isinstance(op, nn.UpdateOp)}
        self._local: set[object] = set()
        loops = Loops(op for op in module.ops if isinstance(op, nn.NnOp))
        for member in loops.tree() if loops.scans else loops.ops:
            if isinstance(member, Body):
                self._add(flattened([member]))
            elif isinstance(member, nn.DataOp | nn.ComputeOp):
                if all(x.owner in self._local for x in member.operands):
                    self._local.add(member)
                else:
                    self._add([member])
        self._times = loops.times
        self.bound = self._bound_states()
        if not self.units:
            self._add([])
        for op in module.ops:
            if isinstance(op, nn.UpdateOp) and op.state.owner in self.bound:
                self._attach(op)
        for unit in self.units:
            unit.local = self._reached(x.owner for op in unit.ops for x in op.operands)
        # Outputs that follow from no input, and states that nothing reads.
        rest = [op.value.owner for op in module.ops if isinstance(op, nn.OutputOp)]
        used = set().union(*(unit.local for unit in self.units))
        rest += [op for op in module.ops if isinstance(op, nn.StateOp) and op not in used]
        self.units[-1].local |= self._reached(rest)

    def _add(self, ops: list[Operation]) -> None:
        self.unit_of |= dict.fromkeys(ops, len(self.units))
        self.units.append(_Unit(ops))

    def _bound_states(self) -> set[object]:
        """The others, such as a position, follow from themselves, so each wafer can keep a copy."""
        bound: set[object] = {
            x for x, op in self._updates.items() if op.value.owner not in self._local
        }
        self.bound = set(self._updates)
        reads = {x: self._reached([op.value.owner]) for x, op in self._updates.items()}
        while more := {x for x in reads.keys() - bound if not bound.isdisjoint(reads[x])}:
            bound |= more
        return bound

    def _attach(self, update: nn.UpdateOp) -> None:
        """An update goes where its value is made, or else where its state is first read."""
        readers = (self.unit_of.get(use.operation) for use in update.state.uses)
        first = min((n for n in readers if n is not None), default=len(self.units) - 1)
        self.units[self.unit_of.get(update.value.owner, first)].ops.append(update)

    def _reached(self, starts: Iterable[object]) -> set[Operation]:
        found: set[Operation] = set()
        waiting = list(starts)
        while waiting:
            op = waiting.pop()
            if op in self._local and isinstance(op, Operation) and op not in found:
                found.add(op)
                waiting += [x.owner for x in op.operands]
                if op not in self.bound and (update := self._updates.get(op)):
                    found.add(update)
                    waiting.append(update.value.owner)
        return found

    def allowed(self) -> np.ndarray:
        """The cuts that leave each bound state, with its readers and its update, on one wafer."""
        allowed, last = np.ones(len(self.units) + 1, bool), dict[Operation, int]()
        for n, unit in enumerate(self.units):
            for state in unit.local & self.bound:
                allowed[last.get(state, n) + 1 : n + 1] = False
                last[state] = n
        return allowed

    def crossing_bytes(self) -> np.ndarray:
        steps = np.zeros(len(self.units) + 2)
        for n, unit in enumerate(self.units):
            for value in (x for op in unit.ops for x in op.results):
                until = max((self.unit_of.get(use.operation, n) for use in value.uses), default=n)
                steps[n + 1] += nn.spec_of(value).nbytes
                steps[until + 1] -= nn.spec_of(value).nbytes
        return np.cumsum(steps)[:-1]

    def cycles_before(self, target: Target) -> np.ndarray:
        """Roughly: a product's arithmetic over all PEs, and a way across those that it uses."""

        def cycles(op: Operation) -> float:
            if not (isinstance(op, nn.ComputeOp) and isinstance(op.record, isa.Product)):
                return 1
            shapes = [nn.spec_of(x).shape for x in op.operands]
            products = math.prod(op.record.dimensions(shapes, nn.spec_of(op.result).shape))
            across = min(math.sqrt(products), target.width + target.height)
            return self._times(op) * (products / (target.width * target.height) + across)

        return np.cumsum([0, *(sum(map(cycles, unit.ops)) for unit in self.units)])

    def products_before(self) -> np.ndarray:
        return np.cumsum([0, *(sum(map(is_product, unit.ops)) for unit in self.units)])

    def held_bytes(self) -> Iterable[np.ndarray]:
        """For each end in turn: the bytes of weights and state from each start up to it. They are
        infinite for a run without a product, which is not worth a wafer."""
        held, last = np.zeros(len(self.units)), dict[Operation, int]()
        products = self.products_before()
        for n, unit in enumerate(self.units):
            for op in unit.local:
                if isinstance(op, nn.DataOp):
                    held[last.get(op, -1) + 1 : n + 1] += op.weight.spec.nbytes
                    last[op] = n
            yield np.where(products[: n + 1] < products[n + 1], held[: n + 1], np.inf)


def _least_fill(chain: _Chain, allowed: np.ndarray, wafers: int) -> np.ndarray:
    """For 0, 1 and up to that many wafers: the bytes of the fullest, with the most even cuts."""
    best = np.full((wafers + 1, len(allowed)), np.inf)
    best[0, 0] = 0
    for end, held in enumerate(chain.held_bytes(), 1):
        if allowed[end]:
            best[1:, end] = np.maximum(best[:-1, :end], held).min(1)
    return best[:, -1]


def _cuts(chain: _Chain, target: Target, wafers: int) -> list[int]:
    """Where each wafer's run begins: with times as even and as short as the memory allows."""
    allowed, memory = chain.allowed(), target.usable_pes * target.sram_bytes
    if (runs := len(set(chain.products_before()[allowed])) - 1) < wafers:
        cause = (
            f"the model can be cut into only {runs} run(s) of layers, for a loop stays on one "
            "wafer, and so does a state with all that reads it, as weights do in training"
        )
        raise _refusal(wafers, cause, "Use fewer --wafers, or --mode streaming to share the batch")
    if (fill := _least_fill(chain, allowed, wafers)[-1]) > memory:
        cause = f"one must hold {fill:,.0f} bytes of weights and state, and has {memory:,}"
        raise _refusal(wafers, cause, "Use more --wafers, a larger --target, or --mode streaming")
    most = max(fill * _SLACK, memory * _EASY_FILL)
    per_byte = target.io_cycles_per_word / WORD_BYTES / len(target.channel_rows)
    crossing, before = chain.crossing_bytes() * per_byte, chain.cycles_before(target)
    best, starts = (
        np.full((wafers + 1, len(allowed)), np.inf),
        np.zeros((wafers, len(allowed)), int),
    )
    best[0, 0] = 0
    for end, held in enumerate(chain.held_bytes(), 1):
        if allowed[end]:
            cycles = before[end] - before[:end] + crossing[:end] + crossing[end]
            costs = best[:-1, :end] + np.where(held <= most, cycles**2, np.inf)
            best[1:, end], starts[:, end] = costs.min(1), costs.argmin(1)
    cuts = [len(chain.units)]
    for row in starts[::-1]:
        cuts.insert(0, int(row[cuts[0]]))
    return cuts[:-1]


def _refusal(wafers: int, cause: str, remedy: str) -> ValidationError:
    return ValidationError([Problem(f"{wafers} wafers", cause, remedy)])


def cut_across(
    module: ModuleOp, target: Target, wafers: int
) -> tuple[ModuleOp, dict[Operation, int]]:
    """A copy of the model, and each op's wafer. What follows from weights and states alone is
    computed on every wafer that needs it, so that only activations cross a link."""
    chain = _Chain(module)
    cuts = _cuts(chain, target, wafers)
    places: dict[Operation, set[int]] = {}
    for n, unit in enumerate(chain.units):
        for op in (*unit.ops, *unit.local):
            places.setdefault(op, set()).add(bisect.bisect_right(cuts, n) - 1)
    copies: dict[SSAValue, dict[int, SSAValue]] = {}
    found: dict[Operation, int] = {}
    for op in module.ops:
        for wafer in sorted(places.get(op, [wafers - 1 if op.operands else 0])):
            if op in places or isinstance(op, nn.InputOp | nn.OutputOp):
                given = {x: copies[x].get(wafer) or [*copies[x].values()][-1] for x in op.operands}
                found[copy := op.clone_without_regions(given)] = wafer
                for old, new in zip(op.results, copy.results):
                    copies.setdefault(old, {})[wafer] = new
    return ModuleOp(list(found)), found
