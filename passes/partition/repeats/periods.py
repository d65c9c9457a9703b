"""Finds the blocks of ops that repeat, each taking values from the one before.

Ops stand in the order of tracing, so a repeat is a period in the sequence of their signatures. The
products alone suggest the periods, because what all blocks share has been merged into the first.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.nn import isa
from dialects.nn.loops import Loops
from passes.partition.editing import is_product

LEAST_TURNS = 3
# Layers of several kinds may take turns, though their products are alike.
_MOST_MULTIPLES = 8
# A value in each turn.
Column = tuple[SSAValue, ...]


@dataclass(eq=False)
class RepeatedBlocks:
    """Blocks of alike ops. An op's position in its block is its slot."""

    turns: list[list[nn.ComputeOp]]

    @cached_property
    def places(self) -> dict[SSAValue, tuple[int, int]]:
        """Each result's turn and slot."""
        return {
            op.result: (turn, slot)
            for turn, block in enumerate(self.turns)
            for slot, op in enumerate(block)
        }

    @cached_property
    def carried(self) -> set[int]:
        """The slots whose results the next turn reads."""
        read = (self.places.get(x) for op in self.turns[1] for x in op.operands)
        return {place[1] for place in read if place and place[0] == 0}

    def slots(self) -> Iterator[tuple[nn.ComputeOp, ...]]:
        return zip(*self.turns)

    def column(self, slot: int) -> Column:
        return tuple(block[slot].result for block in self.turns)

    def turns_read_by(self, block: Sequence[Operation]) -> set[int]:
        """A carried value belongs to two turns, and so tells nothing."""
        read = (self.places.get(x) for op in block for x in op.operands)
        return {place[0] for place in read if place and place[1] not in self.carried}


def operand_columns(ops: Sequence[Operation]) -> list[Column]:
    return list(zip(*(op.operands for op in ops)))


def _window(op: nn.ComputeOp) -> tuple[isa.Shape, isa.Shape]:
    """For a slice or a pad: where the smaller tensor lies in the larger one, and its shape."""
    if isinstance(record := op.record, isa.Slice):
        return record.starts, nn.spec_of(op.result).shape
    return (
        (record.low, nn.spec_of(op.operands[0]).shape) if isinstance(record, isa.Pad) else ((), ())
    )


def moving_axes(ops: Sequence[nn.ComputeOp]) -> dict[int, tuple[int, ...]]:
    """The axes along which alike slices or pads move from turn to turn, and their positions."""
    positions = zip(*(_window(op)[0] for op in ops))
    return {axis: found for axis, found in enumerate(positions) if len(set(found)) > 1}


def signature(op: nn.ComputeOp) -> Hashable:
    """All about an op but which values it reads, and which single row it takes or fills."""
    record, kind = op.record, repr(op.record)
    if isinstance(record, isa.Slice | isa.Pad):
        rest = record.strides if isinstance(record, isa.Slice) else (record.interior, record.value)
        kind = repr((op.name, rest, [size > 1 and start for start, size in zip(*_window(op))]))
    return kind, op.replica, *map(nn.spec_of, (*op.operands, op.result))


def _stretches(marks: np.ndarray, period: int) -> list[range]:
    """The longest ranges in which `marks` has this period, if it repeats often enough."""
    same = np.concatenate([[False], marks[period:] == marks[:-period], [False]])
    edges = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2)
    edges = edges[edges[:, 1] - edges[:, 0] >= (LEAST_TURNS - 1) * period]
    return [range(start, stop + period) for start, stop in edges.tolist()]


class _Finder:
    def __init__(self, module: ModuleOp, suits: Callable[[RepeatedBlocks], bool]) -> None:
        self._suits = suits
        passive = nn.DataOp | nn.InputOp | nn.OutputOp | nn.UpdateOp
        loops, numbers = Loops(module.ops), {}
        self._ops: list[Any] = [op for op in module.ops if not isinstance(op, passive)]
        self._positions = {op: position for position, op in enumerate(self._ops)}
        # An op that is in a loop already, or that the host runs, is like no other.
        kinds = (
            signature(op) if isinstance(op, nn.ComputeOp) and not loops.varies[op] else op
            for op in self._ops
        )
        self._marks = np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds], int)
        self._taken = np.zeros(len(self._ops), bool)
        self.runs: list[RepeatedBlocks] = []

    def search(self) -> None:
        products = np.flatnonzero(list(map(is_product, self._ops)))
        marks, tries = self._marks[products], Counter[range]()
        periods = range(1, len(products) // LEAST_TURNS + 1)
        found = [(span, period) for period in periods for span in _stretches(marks, period)]
        # A forward pass must be known before its backward pass, which is cut to match it.
        longest: list[tuple[range, int]] = []
        for span, period in sorted(found, key=lambda entry: -len(entry[0])):
            tries[span] += 1
            longest += [(span, period)] * (tries[span] <= _MOST_MULTIPLES)
        longest.sort(key=lambda entry: _outermost(entry[0], tries))
        for span, period in longest:
            if self._taken[products[span]].mean() < 0.5:
                low = products[span.start - 1] + 1 if span.start else 0
                high = products[span.stop] if span.stop < len(products) else len(self._ops)
                self._try(range(low, high), products[span][::period].tolist())

    def _try(self, region: range, anchors: list[int]) -> None:
        """`anchors` are the positions of one product in each turn."""
        shared = self._shared(region, anchors)
        kept = [position for position in region if self._ops[position] not in shared]
        places = np.searchsorted(kept, anchors)
        period = Counter(np.diff(places).tolist()).most_common(1)[0][0]
        marks = np.where(self._taken[kept], -1 - np.arange(len(kept)), self._marks[kept])
        for span in _stretches(marks, period) if period else ():
            ops = [self._ops[kept[place]] for place in span]
            starts = range(self._best_cut(ops, period), len(ops) - period + 1, period)
            for run in _alike_runs([ops[start : start + period] for start in starts]):
                feeds_shared = any(x in run.places for op in shared for x in op.operands)
                if _is_loop(run) and not feeds_shared and self._suits(run):
                    first, last = run.turns[0][0], run.turns[-1][-1]
                    self._taken[self._positions[first] : self._positions[last] + 1] = True
                    self.runs.append(run)

    def _shared(self, region: range, anchors: list[int]) -> set[Operation]:
        """The ops that many turns read, here or in a later loop, and what serves them alone."""
        from_products: set[object] = set()
        for op in self._ops[anchors[0] : region.stop]:
            if is_product(op) or not from_products.isdisjoint(x.owner for x in op.operands):
                from_products.add(op)
        found: set[Operation] = set()
        for op in (self._ops[position] for position in reversed(region)):
            if op in from_products:
                continue
            users = {use.operation for result in op.results for use in result.uses}
            places = [self._positions[user] for user in users if user in self._positions]
            here = {(self._marks[x], bisect.bisect(anchors, x)) for x in places if x in region}
            alike = Counter([mark for mark, _ in here] or self._marks[places])
            if max(alike.values(), default=0) >= LEAST_TURNS or (users and found >= users):
                found.add(op)
        return found

    def _best_cut(self, ops: list[nn.ComputeOp], period: int) -> int:
        """Where a turn begins: in step with the loops that it reads, so that the most turns fit,
        and then where the fewest bytes are carried."""
        places = {op.result: place for place, op in enumerate(ops)}
        last_read: dict[SSAValue, int] = {}
        reads: dict[tuple[RepeatedBlocks, int], list[int]] = {}
        for place, op in enumerate(ops[: LEAST_TURNS * period]):
            last_read |= {x: place for x in op.operands if x in places}
            for run in self.runs:
                for turn in run.turns_read_by([op]):
                    reads.setdefault((run, turn), []).append(place)
        carried, straddled = np.zeros((2, LEAST_TURNS * period), int)
        for value, place in last_read.items():
            carried[places[value] + 1 : place + 1] += nn.spec_of(value).nbytes
        for first, *_, last in (found for found in reads.values() if len(found) > 1):
            straddled[first + 1 : last + 1] += 1

        def cost(cut: int) -> tuple[int, ...]:
            return straddled[period + cut], -((len(ops) - cut) // period), carried[period + cut]

        return min(range(period), key=cost)


def _outermost(span: range, spans: Counter[range]) -> int:
    """The start of the longest span around this one's middle."""
    middle = span[len(span) // 2]
    return max((other for other in spans if middle in other), key=len).start


def _links(before: list[nn.ComputeOp], after: list[nn.ComputeOp]) -> tuple[object, ...] | None:
    """Where each operand of a turn comes from, as far as it and the turn before can tell."""
    earlier, own = ({op.result: n for n, op in enumerate(block)} for block in (before, after))
    links: list[object] = []
    for old, new in (pair for ops in zip(before, after) for pair in operand_columns(ops)):
        if earlier.get(old) != own.get(new):
            return None
        is_same = old is new and not isinstance(new.owner, nn.ConstantOp)
        links.append((own.get(new), earlier.get(new), is_same))
    return tuple(links)


def _alike_runs(blocks: list[list[nn.ComputeOp]]) -> Iterator[RepeatedBlocks]:
    """The stretches of blocks that are wired alike."""
    start, free = 0, 0
    for links, group in itertools.groupby(map(_links, blocks, blocks[1:])):
        stop = start + len(list(group))
        if links is not None and stop + 1 - max(start, free) >= LEAST_TURNS:
            yield RepeatedBlocks(blocks[max(start, free) : stop + 1])
            free = stop + 1
        start = stop


def _is_loop(run: RepeatedBlocks) -> bool:
    """Whether each turn needs the one before, and nothing else of the run."""
    places = run.places
    lags = {
        turn - places[x][0] for y, (turn, _) in places.items() for x in _reads(y) if x in places
    }
    return (
        max(lags, default=0) == 1
        and not any(_takes_turns(column) for ops in run.slots() for column in operand_columns(ops))
        and any(map(is_product, run.turns[0]))
        and all(len(moving_axes(ops)) < 2 for ops in run.slots())
    )


def _takes_turns(column: Column) -> bool:
    """Whether some tensors alternate. A stack would copy them, and a longer period need not."""
    constants = all(isinstance(x.owner, nn.ConstantOp) and not nn.spec_of(x).rank for x in column)
    return 1 < len(set(column)) < len(column) and not constants


def _reads(value: SSAValue) -> Sequence[SSAValue]:
    assert isinstance(value.owner, Operation)
    return value.owner.operands


def _in_step(
    first: RepeatedBlocks, second: RepeatedBlocks
) -> tuple[RepeatedBlocks, RepeatedBlocks]:
    """Leaves out an end turn that has no partner, as when a first layer needs no gradient."""
    read = [first.turns_read_by(block) for block in second.turns]
    paired = [turn for turn, found in enumerate(read) if found]
    partners = set[int]().union(*read)
    least = max(LEAST_TURNS, len(first.turns) - 2, len(second.turns) - 2)
    if len(partners) != len(paired) or len(paired) < least:
        return first, second
    return (
        RepeatedBlocks(first.turns[min(partners) : max(partners) + 1]),
        RepeatedBlocks(second.turns[paired[0] : paired[-1] + 1]),
    )


def find_runs(
    module: ModuleOp, suits: Callable[[RepeatedBlocks], bool] = lambda _: True
) -> list[RepeatedBlocks]:
    finder = _Finder(module, suits)
    finder.search()
    runs = finder.runs
    for one, other in itertools.combinations(range(len(runs)), 2):
        runs[one], runs[other] = _in_step(runs[one], runs[other])
    return runs
