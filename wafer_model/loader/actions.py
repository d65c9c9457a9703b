"""What each PE does on the fabric, instruction by instruction, read from its program alone."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from wafer_model.loader.sparsity import Zeros
from wafer_model.program.index_maps import IndexMap
from wafer_model.program.kernel import ChainReduce, Compute, Kernel, Multicast, Recv, Send
from wafer_model.program.layout import AXES, axes_of, owned_sizes, tile_sizes
from wafer_model.program.wire import word_count
from wafer_model.target import Target

ABSENT = -1


class Stream(NamedTuple):
    """The words that each PE moves on a color before the end marker, or ABSENT."""

    color: int
    words: np.ndarray

    @property
    def members(self) -> np.ndarray:
        return np.flatnonzero(self.words != ABSENT)


class Action(NamedTuple):
    """`delay` cycles of work, then a send and a receive side by side.

    In a `relay` each word sent waits for a word received. `second_leg` marks a spread.
    """

    instruction: int
    delay: int
    send: Stream | None = None
    recv: Stream | None = None
    relay: bool = False
    second_leg: bool = False
    lead: int = 0


def _words(elements: np.ndarray, dtype: str, sparse: bool) -> np.ndarray:
    """If no weight is known to be zero, a sparse message is a dense one with a header."""
    return word_count(elements, dtype) + sparse


def _sent(kernel: Kernel, send: Send, known: np.ndarray | None = None) -> Stream:
    buffer, grid = kernel.by_name[send.buffer], kernel.grid
    words = _words(owned_sizes(buffer.shape, buffer.layout, grid), buffer.dtype, send.sparse)
    words = words if known is None else known.copy()
    for axis in AXES:
        if not send.everyone and axis not in axes_of(buffer.layout):
            words[grid.positions(axis) > 0] = ABSENT
    return Stream(send.color, words)


def _received(
    kernel: Kernel, index: int, recv: Recv, found: IndexMap | None, known: np.ndarray | None
) -> Iterator[Action]:
    heard = shares = np.zeros(kernel.grid, np.int64)
    buffer = kernel.by_name[recv.buffer]
    if found:
        words = _words(found.source.words(), buffer.dtype, recv.sparse) if known is None else known
        heard = found.lanes.totals(words)[found.lanes.listens]
    own = _sent(kernel, recv.own) if recv.own else None
    yield Action(index, 0, own, Stream(recv.color, heard), lead=recv.lead)
    if spread := recv.spread:
        if found:
            shares = word_count(found.shares(buffer, recv.views, spread.axis), buffer.dtype)
        line = np.broadcast_to(shares.sum(int(spread.axis == "x"), keepdims=True), kernel.grid)
        streams = Stream(spread.send_color, shares), Stream(spread.recv_color, line)
        yield Action(index, 0, *streams, second_leg=True, lead=recv.lead)


def _collective(kernel: Kernel, index: int, step: ChainReduce | Multicast) -> Action:
    buffer, grid = kernel.by_name[step.buffer], kernel.grid
    words = word_count(tile_sizes(buffer.shape, buffer.layout, grid), buffer.dtype)
    position = grid.positions(step.axis)
    first, rest = (np.where(mask, words, ABSENT) for mask in (position == 0, position > 0))
    if isinstance(step, Multicast):
        return Action(index, 0, Stream(step.color, first), Stream(step.color, rest))
    fed = np.where(position < grid.length(step.axis) - 1, words, ABSENT)
    return Action(index, 0, Stream(step.send_color, rest), Stream(step.recv_color, fed), relay=True)


def actions_of(
    kernel: Kernel, maps: Mapping[int, IndexMap], target: Target, zeros: Zeros | None = None
) -> list[Action]:
    """One step of a kernel. The last action is the work after the last transfer, perhaps none.

    Without the index map of a receive, who takes part is right but the word counts are zero.
    """
    actions: list[Action] = []
    delay, (known, most_nonzeros) = 0, zeros or Zeros({}, {})
    for index, step in enumerate(kernel.program):
        if isinstance(step, Compute):
            delay += kernel.compute_cycles(step, target, most_nonzeros)
            continue
        if isinstance(step, Send):
            found = [Action(index, 0, _sent(kernel, step, known.get(index)))]
        elif isinstance(step, Recv):
            found = _received(kernel, index, step, maps.get(index), known.get(index))
        else:
            assert isinstance(step, ChainReduce | Multicast)
            found = [_collective(kernel, index, step)]
        for action in found:
            actions.append(action._replace(delay=delay + target.issue_cycles))
            delay = 0
    return [*actions, Action(len(kernel.program), delay)]
