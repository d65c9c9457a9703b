"""Index maps: which element each wavelet of a flow is, and which PE keeps it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from wafer_model import isa
from wafer_model.errors import ShapeError
from wafer_model.limits import MOST_FABRIC_SIDE, shape_excess
from wafer_model.program.kernel import Buffer
from wafer_model.program.layout import (
    AXES,
    Axis,
    Grid,
    Layout,
    Region,
    across,
    as_index,
    box_at,
    line_regions,
    owned_sizes,
    owner_positions,
)

PADDING = -1
_Side = Annotated[int, Field(ge=1, le=MOST_FABRIC_SIDE)]


class Lanes(NamedTuple):
    """Lane i's senders, in turn, are senders[starts[i]:starts[i + 1]], numbered row by row in
    their rectangle. `listens` gives each receiving PE's lane, or -1 where it has none."""

    senders: np.ndarray
    starts: np.ndarray
    listens: np.ndarray

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def same_as(self, other: "Lanes") -> bool:
        return all(np.array_equal(mine, theirs) for mine, theirs in zip(self, other))

    def totals(self, words: np.ndarray) -> np.ndarray:
        """The words on each lane, given the words from each sending PE."""
        return np.add.reduceat(words.ravel()[self.senders], self.starts[:-1])


def _check_flow(shape: isa.Shape) -> None:
    """Loading lists a flow's elements."""
    if excess := shape_excess(shape):
        raise ShapeError(f"a flow is too large: {excess}")


@dataclass(frozen=True)
class Source:
    """The tensor that a receiver expects, as its senders hold it."""

    shape: isa.Shape
    layout: Layout
    width: _Side
    height: _Side

    def __post_init__(self) -> None:
        _check_flow(self.shape)

    @property
    def grid(self) -> Grid:
        return Grid(self.height, self.width)

    def words(self) -> np.ndarray:
        return owned_sizes(self.shape, self.layout, self.grid)


def through_views(
    labels: np.ndarray, shape: isa.Shape, views: Sequence[isa.Operation]
) -> np.ndarray:
    """Moves a label for each element as the views move the element. Padding gets PADDING."""
    labels = np.broadcast_to(labels, shape)
    for view in views:
        if isinstance(view, isa.Pad):
            view = isa.Pad(view.low, view.high, view.interior, PADDING)
        result = view.infer(isa.spec_of_array(labels))
        _check_flow(result.shape)
        if isinstance(view, isa.Reshape) and labels.size:
            labels = _reshaped(labels, view)
        else:
            labels = isa.evaluate(view, [labels], result)
    return labels


def _reshaped(labels: np.ndarray, view: isa.Reshape) -> np.ndarray:
    """NumPy would write out the dimensions along which labels only repeat."""
    layer, shape = [slice(None)] * labels.ndim, list(view.shape)
    for old, new in view.blocks(isa.spec_of_array(labels)):
        if not any(labels.strides[axis] for axis in old):
            for axis in old:
                layer[axis] = slice(0, 1)
            for axis in new:
                shape[axis] = 1
    return np.broadcast_to(labels[*layer].reshape(shape), view.shape)


def count_labels(labels: np.ndarray, regions: Sequence[Region], kinds: int) -> np.ndarray:
    """counts[i, k] is the number of elements in regions[i] with label k."""
    # Labels repeat along most dimensions; counting one layer of those is enough.
    flat = [axis for axis in range(labels.ndim) if labels.strides[axis] == 0]
    known: dict[tuple[object, ...], np.ndarray] = {}
    counts = np.zeros((len(regions), kinds), np.int64)
    for row, region in enumerate(regions):
        layer = tuple(slice(0, 1) if axis in flat else span for axis, span in enumerate(region))
        key = tuple((s.start, s.stop) if isinstance(s, slice) else s.tobytes() for s in layer)
        if key not in known:
            known[key] = np.bincount(np.ravel(labels[as_index(layer)]) + 1, minlength=kinds + 1)[1:]
        spans = (region[axis] for axis in flat)
        counts[row] = known[key] * math.prod(
            s.stop - s.start if isinstance(s, slice) else len(s) for s in spans
        )
    return counts


def second_leg_shares(counts: np.ndarray, listens: np.ndarray) -> np.ndarray:
    """shares[line, position]: a line's words from each lane, dealt evenly to its listeners."""
    listeners = np.bincount(listens, minlength=counts.shape[1])
    order = np.argsort(listens, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - (np.cumsum(listeners) - listeners)[listens[order]]
    words, among = counts[:, listens], listeners[listens]
    if listeners.max() == 1:
        return words
    return words * (rank + 1) // among - words * rank // among


class IndexMap(NamedTuple):
    source: Source
    lanes: Lanes

    def lane_labels(self, views: Sequence[isa.Operation]) -> np.ndarray:
        """The lane that brings each element of the received tensor."""
        source, lanes = self
        lane_of = np.zeros(source.grid, np.int16)
        lane_of.ravel()[lanes.senders] = np.repeat(np.arange(lanes.size), np.diff(lanes.starts))
        used = np.zeros(source.grid, bool)
        used.ravel()[lanes.senders] = True
        # Leaving out an axis that lanes do not vary on keeps the array small.
        x, y = (
            owner_positions(source.shape, source.layout, axis)
            if (used & (lane_of != lane_of.take([0], int(axis == "x")))).any()
            else 0
            for axis in AXES
        )
        return through_views(lane_of[y, x], source.shape, views)

    def stream_positions(self, views: Sequence[isa.Operation], per_word: int) -> np.ndarray:
        """How many elements, fillers included, come before each received one on its lane."""
        source, lanes = self
        positions = np.zeros(source.shape, np.int32)
        words = source.words().ravel()
        for start, stop in zip(lanes.starts, lanes.starts[1:]):
            before = 0
            for sender in lanes.senders[start:stop].tolist():
                if count := int(words[sender]):
                    y, x = divmod(sender, source.width)
                    tile = positions[(*box_at(source.shape, source.layout, x, y), ...)]
                    tile[...] = np.arange(before, before + count).reshape(tile.shape)
                    before += count + -count % per_word
        return through_views(positions, source.shape, views)

    def line_counts(self, buffer: Buffer, views: Sequence[isa.Operation], axis: Axis) -> np.ndarray:
        """counts[p, lane]: the words that the PEs at position p on `axis` need from each lane."""
        boxes = line_regions(buffer.shape, buffer.layout, Grid(*self.lanes.listens.shape), axis)
        return count_labels(self.lane_labels(views), boxes, self.lanes.size)

    def listens_along(self, axis: Axis) -> np.ndarray | None:
        """The lane at each position on `axis`, if the other coordinate plays no part."""
        listens = self.lanes.listens if axis == "x" else self.lanes.listens.T
        return listens[0] if (listens == listens[0]).all() else None

    def shares(self, buffer: Buffer, views: Sequence[isa.Operation], axis: Axis) -> np.ndarray:
        """The words that each PE keeps for a second leg along `axis`."""
        listens = self.listens_along(axis)
        assert listens is not None
        shares = second_leg_shares(self.line_counts(buffer, views, across(axis)), listens)
        return shares if axis == "x" else shares.T
