"""What instructions, transfers and collectives cost, in cycles. See docs/internals/timing.md.

The planner, the router and the estimate price with all of this. The cycle engine takes from here
only what a core does alone, and finds the rest by moving wavelets. Sizes may be arrays of
candidates. Each operation's own formula stands in its class.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from wafer_model import isa
from wafer_model.isa.operation import Count, Extents, ceil_div, combine_rate, volume
from wafer_model.program.collectives import group_size, pieces
from wafer_model.program.instructions import (
    Algorithm,
    Collective,
    Compute,
    End,
    Exchange,
    Loop,
    Next,
)
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import Grid
from wafer_model.target import Target

Kind = Literal["all_gather", "all_reduce", "reduce_scatter", "reduce", "broadcast"]
# On a smaller fabric they would take over 2% of the PEs.
_LEAST_SIDE_FOR_MARGINS = 100


def operation_cycles(
    target: Target,
    operation: isa.Operation,
    operands: Sequence[Extents],
    result: Extents,
    accumulates: str | None = None,
) -> Count:
    """`accumulates` is how a turn's result joins those before. A product does that for free."""
    cycles = operation.cycles(target, operands, result)
    if accumulates and not isinstance(operation, isa.Product):
        return cycles + ceil_div(volume(result), combine_rate(target, accumulates))
    return cycles


def compute_cycles(
    target: Target, kernel: Kernel, step: Compute, most_nonzeros: Mapping[str, int] | None = None
) -> int:
    """Every PE takes as long as the busiest: the largest tile, or the most non-zero weights."""
    operation, output = step.operation, kernel.by_name[step.output]
    inputs = [kernel.by_name[name] for name in step.inputs]
    tiles, accumulates = [buffer.tile for buffer in inputs], None
    if isinstance(operation, isa.Scatter) and step.in_place:
        return int(operation.cycles_in_place(target, tiles))
    if not output.turns and any(buffer.turns for buffer in inputs):
        accumulates = operation.rule([buffer.spec for buffer in inputs], output.spec).combine
    ways = [operation_cycles(target, operation, tiles, output.tile, accumulates)]
    if most_nonzeros and isinstance(operation, isa.Product) and not operation.run:
        sparse = ((i, most_nonzeros[n]) for i, n in enumerate(step.inputs) if n in most_nonzeros)
        ways += [operation.sparse_cycles(target, tiles, output.tile, *found) for found in sparse]
    return int(min(ways))


def turn_cycles(target: Target) -> int:
    """A loop over chunks is a plain one, which sets its descriptors up again in each turn."""
    return target.loop_start_cycles


def setup_cycles(
    target: Target, moves: int = 1, merges: Count = False, rebinds: bool = False
) -> Count:
    """Starting a transfer's microthreads, re-arming its merge, and giving queues its colors."""
    return (
        moves * (target.issue_cycles + rebinds * target.rebind_cycles)
        + merges * target.rearm_cycles
    )


def picking_cycles(target: Target, runs: Count) -> Count:
    """A receive takes one operation for each further run of words that it keeps or skips."""
    return 2 * (runs - 1) * target.issue_cycles


def hop_cycles(target: Target) -> int:
    """From a core to its neighbour's, and through that."""
    return 2 * target.ramp_cycles + 2


def corner_pace(target: Target) -> int:
    """Without color swap a core relays a lane's words, and may have to receive them as well."""
    return 1 if target.color_swap else 2


def wants_margins(target: Target) -> bool:
    """Whether kernels keep a free line of PEs to their west and north. Those relay the all-gathers
    of whole lines and need not hear them, so words pass at full speed."""
    large = min(target.width, target.height) >= _LEAST_SIDE_FOR_MARGINS
    return large and not (target.color_swap or target.unusable)


class CollectiveCost(NamedTuple):
    """A collective on `length` PEs that moves `words`, of which a PE's own `piece` is the largest.

    All is done at the latest of each PE's start plus its `inward`; a PE then ends `outward` later.
    An all-gather turns round at its first PE, or `in_margin` just before that.
    """

    target: Target
    kind: Kind
    algorithm: Algorithm
    length: Count
    words: Count
    piece: Count
    in_margin: Count = False

    @property
    def _pace(self) -> Count:
        pace = corner_pace(self.target)
        return pace - (pace - 1) * self.in_margin

    @property
    def _rounds(self) -> int:
        """How often a ring goes round."""
        return 1 + (self.kind == "all_reduce")

    def setup(self, rebinds: bool = False) -> Count:
        """What the main thread does first. A ring never brings a PE its own piece."""
        target, gathers = self.target, self.kind == "all_gather"
        if self.algorithm == "ring":
            copy = gathers * ceil_div(self.piece, target.add_rate)
            return setup_cycles(target, 2 * self._rounds, False, rebinds) + copy
        moves = 1 if self.kind in ("reduce", "broadcast") else 2 + (self.algorithm == "tree")
        return setup_cycles(target, moves, gathers, rebinds)

    def moves(self, own: Count) -> Count:
        """The cycles that the busiest core spends on words, if its piece this time is `own`."""
        if self.algorithm == "ring":
            return 2 * self._rounds * (self.words - self.words // self.length + 1)
        if self.kind == "all_gather":
            return self._pace * (self.words + 1) + own + 1
        if self.kind == "all_reduce":
            return (2 + (self.algorithm == "tree")) * (self.words + 1)
        scatters = self.kind == "reduce_scatter"
        return (1 + (self.algorithm == "tree")) * (self.words + 1) + scatters * own

    def inward(self, position: Count) -> Count:
        target, length, words = self.target, self.length, self.words + 1
        hop, ramps = hop_cycles(target), 2 * target.ramp_cycles + 1
        if self.algorithm == "ring":
            streaming = words - self.words // length + hop
            return self._rounds * (np.maximum(streaming, self.piece + hop * (length - 1)) + length)
        if self.kind == "broadcast":
            return words + ramps - position
        if self.kind == "all_gather":
            # A sender's marker costs the lane a cycle. A chunk's holder lies anywhere on the line.
            holders = np.minimum(ceil_div(self.words, np.maximum(self.piece, 1)), length)
            stream = self._pace * words + holders * (self.piece > 1) + self.in_margin * (hop + 1)
            first = (length - holders) / 2
            behind = np.clip(1 - (position - first) / np.maximum(holders, 1), 0, 1)
            sending = np.where(position < first + holders, position + stream * behind, position)
            return np.maximum(sending, stream + first - 2 * np.maximum(position - first, 0)) + ramps
        lag = hop * position
        if self.algorithm == "tree":
            heads, offset = np.divmod(position, group := group_size(length))
            lag = hop * offset + words + heads * (hop + group - 1)
        if self.kind == "reduce":
            return words + lag
        # The result comes down the same ramp as the words that a PE is still adding.
        heard = words if self.kind == "all_reduce" else np.maximum(words - (hop + 1) * length, 0)
        slack = (hop + 1) * position * (self.kind == "all_reduce")
        return (
            words
            + lag
            + ramps
            + np.maximum(heard - slack, self.piece * (self.kind != "all_reduce"))
        )

    def outward(self, position: Count) -> Count:
        if self.algorithm == "ring":
            return 0 * position
        return -hop_cycles(self.target) * position if self.kind == "reduce" else position

    @property
    def latency(self) -> Count:
        """From when all PEs have set it up together until the last is done."""
        last = self.length - 1
        inward = self.inward(0 if self.kind in ("all_gather", "broadcast") else last)
        if self.kind == "all_gather":
            inward = np.maximum(inward, last + hop_cycles(self.target))
        elif self.kind == "all_reduce" and self.algorithm == "chain":
            inward = np.maximum(inward, self.inward(0))
        return inward + np.maximum(self.outward(last), 0)

    @property
    def cycles(self) -> Count:
        return self.setup() + self.latency


def collective_cost(target: Target, kernel: Kernel, step: Collective) -> CollectiveCost:
    """For the first stretch, whose tiles are the largest, and a chunk of the mean size. Only the
    routes can confirm a margin."""
    turns = max(kernel.by_name[name].turns for name in (step.buffer, *step.reads))
    words, piece = _piece_sizes(
        kernel.grid, step, kernel.by_name[step.reads[0]], kernel.by_name[step.buffer], turns
    )
    length = step.length if isinstance(step, Exchange) else kernel.grid.length(step.axis)
    kind: Any = step.mnemonic
    in_margin = wants_margins(target) and length == kernel.grid.length(step.axis)
    algorithm: Any = getattr(step, "algorithm", "chain")
    return CollectiveCost(target, kind, algorithm, length, words, piece, in_margin)


@functools.lru_cache(maxsize=4096)
def _piece_sizes(
    grid: Grid, step: Collective, source: Buffer, buffer: Buffer, turns: int
) -> tuple[float, int]:
    kernel = Kernel("", "", 0, 0, grid.width, grid.height, 1, (source, buffer))
    first, last = (
        pieces(kernel, step, turn if turns else None, 1)[0, 0] for turn in (0, turns - 1)
    )
    return (int(first.sum()) * (turns - 1) + int(last.sum())) / turns if turns else int(
        first.sum()
    ), int(first.max())


def lockstep_cycles(target: Target, kernel: Kernel) -> list[float]:
    """About what each instruction takes of a step, flows apart, if the PEs keep in step."""
    found, turns = [0.0] * len(kernel.program), 1
    for index, step in enumerate(kernel.program):
        if isinstance(step, Loop):
            turns = step.turns
        times = turns * kernel.times(index)
        if isinstance(step, End | Next):
            found[index], turns = times * turn_cycles(target), 1
        elif isinstance(step, Compute):
            found[index] = times * compute_cycles(target, kernel, step)
        elif isinstance(step, Collective):
            cost = collective_cost(target, kernel, step)
            found[index] = times * (
                cost.setup()
                + (cost.moves(cost.words / cost.length) if step.token else cost.latency)
            )
    return found


def local_cycles(target: Target, kernel: Kernel) -> float:
    return float(sum(lockstep_cycles(target, kernel)))


def algorithms(kind: Kind) -> tuple[Algorithm, ...]:
    """Routers merge an all-gather's words, so a tree would save it no hops through cores."""
    return ("chain", "ring") if kind == "all_gather" else ("chain", "ring", "tree")


def lane_cycles(target: Target, words: Count, senders: Count, with_host: bool = False) -> Count:
    """The time for which a lane carries its senders' words, and the marker of each."""
    return (words + senders) * (target.io_cycles_per_word if with_host else corner_pace(target))


def line_gather_cycles(target: Target, length: Count, words: Count) -> Count:
    """The second leg of a flow."""
    sizes = length, words, ceil_div(words, length)
    return CollectiveCost(target, "all_gather", "chain", *sizes, wants_margins(target)).cycles
