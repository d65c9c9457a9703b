"""What a flow will cost, before it is routed. A partner is taken for a square of the same area."""

import functools
from typing import Literal, NamedTuple

import numpy as np

from passes.sizing.landing import band_width
from passes.sizing.sharding import INNER, NONE, OUTER, Sharding
from wafer_model import costs, isa
from wafer_model.isa.operation import Count, Extents, ceil_div, volume
from wafer_model.program.kernel import WORD_BYTES, word_aligned
from wafer_model.program.wire import word_count
from wafer_model.target import Target

# An input is "prefetched" if it may come while the step before is worked on.
Origin = Literal["kernel", "host", "prefetched", "sparse"]
# A flow that runs beside work still makes its other end wait, so this share of its time is charged.
AWAITED_SHARE = 0.25
# Two flows of one tensor are taken to meet for half of their time. More are passed on by others.
_RIVAL_SHARE, _MOST_RIVALS = 0.5, 3


class FlowCost(NamedTuple):
    """What a flow takes of the main thread, and the time of its lanes."""

    blocking: Count
    lanes: Count = 0


def _sides(sharding: Sharding) -> np.ndarray:
    return np.abs(sharding.parts[INNER] * sharding.parts[OUTER])


def holding_lines(sharding: Sharding, shape: isa.Shape) -> np.ndarray:
    """For each axis, at how many positions PEs hold different tiles."""
    sizes = np.array([*shape, 1])[sharding.dim]
    parts = np.minimum(np.abs(sharding.parts), sizes)
    parts = np.maximum(ceil_div(sizes, np.maximum(ceil_div(sizes, np.maximum(parts, 1)), 1)), 1)
    return parts[INNER] * parts[OUTER]


def _host_lanes(target: Target, words: int, lines: Count, axis: int) -> tuple[Count, Count]:
    """How many I/O channels serve so many columns (axis 0) or rows, and the way to the furthest.
    Columns can be served from both edges."""
    useful, each = (
        (4 * words * target.io_cycles_per_word / target.io_pitch) ** 0.5,
        len(target.channel_rows),
    )
    lanes = np.minimum(
        lines, max(min(each * (1 if axis or target.unusable else 2), int(useful)), 1)
    )
    way = np.maximum(np.minimum(lanes, each) * target.io_pitch - lines, 0)
    return lanes, way + (lanes > each) * (target.width // 2)


def _host_cycles(target: Target, words: int, lines: np.ndarray, senders: Count) -> Count:
    """On one leg, by the better axis."""
    ways = (_host_lanes(target, words, lines[axis], axis) for axis in (0, 1))
    return np.minimum(
        *(
            costs.lane_cycles(target, ceil_div(words, n), senders // n, True) + way
            for n, way in ways
        )
    )


def send_cost(
    target: Target, spec: isa.TensorSpec, sharding: Sharding, to_host: bool, overlaps: bool
) -> FlowCost:
    lines, words = holding_lines(sharding, spec.shape), word_count(spec.size, spec.dtype)
    lanes, senders = lines.max(0), lines.prod(0)
    lane = (
        _host_cycles(target, words, lines, senders)
        if to_host
        else costs.lane_cycles(target, ceil_div(words, lanes), senders // lanes)
    )
    lane, setup = lane + _sides(sharding).sum(0) // 2, costs.setup_cycles(target, merges=True)
    if overlaps:
        return FlowCost(
            setup + words // lines.prod(0) + (0 if to_host else AWAITED_SHARE * lane), lane
        )
    return FlowCost(setup + lane)


def receive_cost(
    target: Target,
    sent: isa.TensorSpec,
    shape: isa.Shape,
    sharding: Sharding,
    extents: Extents,
    origin: Origin = "kernel",
    senders: np.ndarray | None = None,
    two_legs: bool = True,
    rivals: int = 0,
) -> FlowCost:
    """`extents` are the received tile's, and `senders` the lines that hold the tensor, if known.

    The same tensor goes to `rivals` other kernels, over the same links out of its sender.

    Lanes cross one axis, and each line along that axis then gathers what it needs. One lane that
    all PEs hear needs no second leg, nor do the host's if each brings a band just its own tiles.
    """
    sides, words, from_host = (
        _sides(sharding),
        word_count(sent.size, sent.dtype),
        origin != "kernel",
    )
    theirs: Count = (
        np.sqrt(sides.prod(0)).astype(np.int64) + 0 * sides if senders is None else senders
    )
    most, markers = theirs.max(0), 0 if from_host else np.minimum(theirs.prod(0), words)
    picking, lines = (
        costs.picking_cycles(target, _runs(shape, sharding, extents, most)),
        holding_lines(sharding, shape),
    )
    start = costs.setup_cycles(target) + sides.sum(0)
    direct = costs.lane_cycles(target, words, markers, from_host)
    if from_host and sent.shape == shape:
        direct = _host_cycles(target, words, _bands(sharding, shape), 0)
    ways = [direct + start + picking]
    for axis in (0, 1) if two_legs and origin != "sparse" else ():
        lanes, way = (
            _host_lanes(target, words, sides[axis], axis)
            if from_host
            else (np.minimum(sides[axis], most), 0)
        )
        first = costs.lane_cycles(target, ceil_div(words, lanes), markers // lanes, from_host)
        line = np.minimum(word_count(volume(extents), sent.dtype) * lines[axis], words)
        first = first * (1 + _RIVAL_SHARE * min(rivals, _MOST_RIVALS))
        ways.append(
            first + way + start + costs.line_gather_cycles(target, sides[axis], line) + 2 * picking
        )
    blocking = functools.reduce(np.minimum, ways)
    if origin in ("prefetched", "sparse"):
        moves = direct * (1 / target.io_cycles_per_word + AWAITED_SHARE / 2) + picking
        hidden = direct < 2 * blocking
        return FlowCost(np.where(hidden, moves, blocking), hidden * (direct + start))
    return FlowCost(blocking)


def wide_bus_cost(
    target: Target, sent: isa.TensorSpec, sharding: Sharding, direct: Count
) -> FlowCost:
    """A streamed weight that comes `direct` in this layout, or else to its landing."""
    width, sizes = _sides(sharding)[0], np.array([*sent.shape, 1])
    size = np.where(direct, sizes[np.where(direct, sharding.dim[0], -1)], max(sent.shape))
    elements = (
        sent.size // size * np.minimum(ceil_div(size, width) * band_width(width, target), size)
    )
    words = word_count(elements, sent.dtype)
    lane = costs.lane_cycles(target, words, 1, True) + target.width // 2 + _sides(sharding)[1]
    return FlowCost(words + AWAITED_SHARE / 2 * lane, lane)


def overlay_cycles(target: Target, length: int, instructions: Count, copies: Sharding) -> Count:
    """Bringing a program from the host to every PE, `length` instructions at a time."""
    words = isa.TensorSpec((length * target.instruction_bytes // WORD_BYTES,), "uint32")
    each = receive_cost(target, words, words.shape, copies, words.shape, "host").blocking
    return ceil_div(instructions, length - 1) * each


def _bands(sharding: Sharding, shape: isa.Shape) -> Count:
    """For each axis, the most bands of lines that each hold their own stretch of one dimension."""
    sizes = np.array([*shape, 1])[sharding.dim]
    parts = np.where(
        (sharding.depth == 0) & (sharding.parts > 0), np.minimum(sharding.parts, sizes), 1
    )
    return np.where(sharding.parts[OUTER] == 1, parts[INNER], parts[OUTER])


def share_bytes(sharding: Sharding, tile_bytes: Count) -> Count:
    """What a PE keeps of its lane for a second leg. No line needs more than its PEs' tiles."""
    copies = np.where(sharding.dim == NONE, sharding.parts, 1)
    return word_aligned(tile_bytes // (copies[INNER] * copies[OUTER]).min(0), "uint8")


def _runs(shape: isa.Shape, sharding: Sharding, extents: Extents, senders: Count) -> Count:
    """A PE keeps a run for each row of its tile, or for each sender if it takes whole rows."""
    last = max((dim for dim, size in enumerate(shape) if size > 1), default=NONE)
    if last == NONE or 0 in shape:
        return 1
    size, whole = volume(extents), (sharding.dim == NONE).all(0)
    rows = np.where(extents[last] < shape[last], size // extents[last], np.minimum(size, senders))
    return np.where(whole, 1, rows)
