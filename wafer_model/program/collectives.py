"""Who sends what to whom in a collective, by position along its row or column."""

from typing import Literal, NamedTuple

import numpy as np

from wafer_model.isa.operation import Count
from wafer_model.program.instructions import (
    AllGather,
    AllReduce,
    ChainReduce,
    Collective,
    Exchange,
    Instruction,
    LineGather,
    Multicast,
    Recv,
)
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import Axis, common_sizes
from wafer_model.program.wire import word_count

ABSENT = -1


class Pattern(NamedTuple):
    """A set of routes along every line, on a color c.

    chain: position j * span sends to (j - 1) * span, on c for even j and c ^ 1 for odd.
    merge: each stretch of `span` PEs sends in turn on c, and all of it hears that on c ^ 1.
    multicast: a stretch's first PE sends to all of it, itself included.
    return: a stretch's first PE sends to its last, which closes a ring.
    """

    kind: Literal["chain", "merge", "multicast", "return"]
    span: int

    @property
    def second_color_only(self) -> bool:
        """Routes are drawn on a pair of colors, and these take only its second."""
        return self.kind in ("multicast", "return")


class Channel(NamedTuple):
    """Lanes along a line. For each position: the lane that it sends on and the one that it hears,
    or ABSENT, and the color of each. The senders of a lane take turns, the lowest first."""

    sends: np.ndarray
    hears: np.ndarray
    send_colors: np.ndarray
    recv_colors: np.ndarray


class Move(NamedTuple):
    """The work of one microthread: for each position the color that it sends on and the one that it
    hears, or ABSENT. Where it does both, one operation adds and passes on each word."""

    send_colors: np.ndarray
    recv_colors: np.ndarray


# The moves of a stage run side by side, and the stages one after another.
Stages = list[list[Move]]


def group_size(length: Count) -> Count:
    """How many neighbours form one chain of a two-level tree."""
    return np.maximum(np.rint(np.sqrt(length)), 2).astype(np.int64)


def patterns(step: Exchange) -> list[Pattern]:
    if step.algorithm == "ring":
        return [Pattern("chain", 1), Pattern("return", step.length)]
    if isinstance(step, AllGather):
        return [Pattern("merge", step.length)]
    heads = [Pattern("chain", int(group_size(step.length)))] * (step.algorithm == "tree")
    return [Pattern("chain", 1), *heads, Pattern("multicast", step.length)]


def line_work(step: Instruction) -> Collective | LineGather | None:
    """The part of an instruction that stays within rows or columns."""
    if isinstance(step, Recv):
        return step.spread
    return step if isinstance(step, Collective) else None


def _channel(sends: np.ndarray, hears: np.ndarray, send: object, recv: object) -> Channel:
    colors = (np.where(lanes == ABSENT, ABSENT, x) for lanes, x in ((sends, send), (hears, recv)))  # pyright: ignore
    return Channel(sends, hears, *colors)


def _chain(size: int, span: int, length: int, color: int) -> Channel:
    """The links between every `span`-th PE that lie within stretches of `length`."""
    position = np.arange(size)
    member, offset, number = position % span == 0, position % length, position // span
    sends = np.where(member & (offset > 0), position, ABSENT)
    fed = member & (offset + span < length) & (position + span < size)
    hears = np.where(fed, position + span, ABSENT)
    return _channel(sends, hears, color ^ number % 2, color ^ (number + 1) % 2)


def channels(step: Collective | LineGather, size: int) -> list[Channel]:
    """The lanes that a collective uses on a line of `size` PEs."""
    position = np.arange(size)
    if isinstance(step, LineGather):
        return [_channel(0 * position, 0 * position, step.send_color, step.recv_color)]
    if isinstance(step, ChainReduce):
        return [_channel(*_chain(size, 1, size, 0)[:2], step.send_color, step.recv_color)]
    if isinstance(step, Multicast):
        first, rest = (np.where(mask, 0, ABSENT) for mask in (position == 0, position > 0))
        return [_channel(first, rest, step.color, step.color)]
    assert isinstance(step, Exchange)
    stretch, offset = np.divmod(position, step.length)
    first, last = (np.where(offset == end, stretch, ABSENT) for end in (0, step.length - 1))
    found = []
    for (kind, span), color in zip(patterns(step), step.colors):
        if kind == "chain":
            grouped = step.algorithm == "tree" and span == 1
            reach = int(group_size(step.length)) if grouped else step.length
            found.append(_chain(size, span, reach, color))
        elif kind == "merge":
            found.append(_channel(stretch, stretch, color, color ^ 1))
        else:
            found.append(_channel(first, stretch if kind == "multicast" else last, color, color))
    return found


def stages(step: Collective | LineGather, size: int) -> Stages:
    *links, last = (Move(*channel[2:]) for channel in channels(step, size))
    idle = np.full(size, ABSENT)
    if isinstance(step, ChainReduce | Multicast):
        return [[last]]
    if not links:
        return [[last._replace(recv_colors=idle), last._replace(send_colors=idle)]]
    assert isinstance(step, Exchange)
    sends = np.maximum(links[-1].send_colors, last.send_colors)
    if step.algorithm == "ring":
        hears = np.maximum(links[-1].recv_colors, last.recv_colors)
        return [[Move(sends, idle), Move(idle, hears)]] * (1 + isinstance(step, AllReduce))
    # The root adds like the others, and sends the result back along the stretch.
    final = [links[-1]._replace(send_colors=sends), last._replace(send_colors=idle)]
    return [*([link] for link in links[:-1]), final]


def pieces(
    kernel: Kernel, step: Collective, turn: int | None, lines: int | None = None
) -> np.ndarray:
    """The words of each PE's piece, as [line, stretch, position], on the first `lines` lines.

    A stretch moves all of its pieces, each in whole words. A piece is what a PE gives to an
    all-gather or keeps of a reduce-scatter. Other collectives share a tile's words out evenly.
    """
    size, buffer = kernel.grid.length(step.axis), kernel.by_name[step.buffer]
    length = step.length if isinstance(step, Exchange) else size
    along = np.arange(size)[None]
    others = np.arange(lines or kernel.width * kernel.height // size)[:, None]
    x, y = (along, others) if step.axis == "x" else (others, along)
    layouts = [buffer.layout, kernel.by_name[step.reads[0]].layout]
    words = word_count(common_sizes(buffer.shape, layouts, x, y, turn), buffer.dtype)
    words = words.reshape(len(words), -1, length)
    if isinstance(step, Exchange) and not isinstance(step, AllReduce):
        return words
    return words // length + (np.arange(length) < words % length)


def on_grid(array: np.ndarray, axis: Axis) -> np.ndarray:
    """An array over [line, stretch, position] as one over the kernel's rows and columns."""
    flat = array.reshape(len(array), -1)
    return flat if axis == "x" else flat.T
