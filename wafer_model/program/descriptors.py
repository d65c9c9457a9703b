"""What it takes a PE to pick its tile out of a stream: operations, and a table of descriptors."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wafer_model import isa
from wafer_model.program.instructions import Instruction, Recv, Send
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import Grid, Layout, bounds, box_at, extent, levels

# A descriptor has a base, and an extent and a stride of 16 bits for each of its dimensions.
_MOST_DIMENSIONS, _DESCRIPTOR_BYTES = 4, 20
Indices = list[np.ndarray]


class Picking(NamedTuple):
    """The separate runs of words that a PE keeps, and the table that it needs, if any."""

    runs: int
    table_bytes: int


def _before(view: isa.Operation, shape: isa.Shape, index: Indices) -> tuple[Indices, np.ndarray]:
    """Where elements of a view's result lie in its operand, and which of them are no padding."""
    real = np.True_
    if isinstance(view, isa.Transpose):
        index = [index[view.perm.index(axis)] for axis in range(len(shape))]
    elif isinstance(view, isa.Slice):
        index = [start + i * step for i, start, step in zip(index, view.starts, view.strides)]
    elif isinstance(view, isa.Reverse):
        index = [shape[a] - 1 - i if a in view.axes else i for a, i in enumerate(index)]
    elif isinstance(view, isa.Pad):
        found = [np.divmod(i - low, gap + 1) for i, low, gap in zip(index, view.low, view.interior)]
        index = [np.clip(i, 0, size - 1) for (i, _), size in zip(found, shape)]
        for kept, (i, between) in zip(index, found):
            real = real & (kept == i) & (between == 0)
    else:
        assert isinstance(view, isa.Reshape)
        flat = _flat(index, view.shape)
        index = [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    return index, np.asarray(real)


def _flat(index: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    flat = np.zeros((), np.int64)
    for i, size in zip(index, shape):
        flat = flat * size + i
    return flat


def _origins(
    sent: isa.TensorSpec, views: Sequence[isa.Operation], index: Indices
) -> tuple[Indices, np.ndarray]:
    specs, real = [sent], np.ones(np.broadcast_shapes(*(i.shape for i in index)), bool)
    for view in views:
        specs.append(view.infer(specs[-1]))
    for view, spec in zip(reversed(views), reversed(specs[:-1])):
        index, kept = _before(view, spec.shape, index)
        real = real & kept
    return index, real


def _runs(sent: isa.TensorSpec, layout: Layout, index: Indices, real: np.ndarray) -> int:
    """Senders take turns, and each sends its tile row by row."""
    sender, places = 0, []
    for i, split in zip(index, layout):
        for level in levels(split):
            part, i = np.divmod(i, level.step)
            sender = sender * level.parts + part
        places.append(i)
    tile = list(map(extent, sent.shape, layout))
    stream = np.broadcast_to(sender * math.prod(tile) + _flat(places, tile), real.shape)
    return 1 + int(np.count_nonzero(np.diff(np.sort(stream[real])) != 1))


def _affine_pieces(
    sent: isa.TensorSpec, views: Sequence[isa.Operation], buffer: Buffer, grid: Grid, axis: int
) -> int:
    """Into how many evenly spaced pieces one dimension of a tile falls, at worst."""
    size = buffer.shape[axis]
    line = [np.arange(n) if a == axis else np.array(n // 2) for a, n in enumerate(buffer.shape)]
    index, real = _origins(sent, views, line)
    steps = np.diff(np.broadcast_to(_flat(index, sent.shape), size)[real])
    if len(steps) < 2:
        return 1
    values, counts = np.unique(steps, return_counts=True)
    breaks = np.flatnonzero(real)[1:][steps != values[counts.argmax()]]
    y, x = np.indices(grid, sparse=True)
    low, high = bounds(size, buffer.layout[axis], x, y)
    return 1 + int(np.max(np.searchsorted(breaks, high) - np.searchsorted(breaks, low + 1)))


def picking(
    shape: isa.Shape, layout: Layout, views: tuple[isa.Operation, ...], buffer: Buffer, grid: Grid
) -> Picking:
    """For a tensor sent in this shape and layout. Runs are counted on the first and middle PE."""
    plain = Buffer("", buffer.shape, splits=buffer.splits)
    return _picking(isa.TensorSpec(shape, "float32"), layout, views, plain, grid)


def with_tables(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Gives memory for its table to each receive whose sender is known, by the flow's name."""
    sent = {
        send.flow: kernel.by_name[send.buffer]
        for kernel in kernels
        for step in kernel.program
        if isinstance(send := step.own if isinstance(step, Recv) else step, Send) and send.flow
    }

    def tabled(kernel: Kernel, step: Instruction) -> Instruction:
        if kernel.on_host or not isinstance(step, Recv) or step.flow not in sent:
            return step
        source, buffer = sent[step.flow], kernel.by_name[step.buffer]
        spec = functools.reduce(lambda spec, view: view.infer(spec), step.views, source.spec)
        if spec != buffer.spec:
            return step
        found = picking(source.shape, source.layout, step.views, buffer, kernel.grid)
        return replace(step, table_bytes=found.table_bytes)

    return [k.with_contents(k.buffers, [tabled(k, step) for step in k.program]) for k in kernels]


@functools.lru_cache(maxsize=4096)
def _picking(
    sent: isa.TensorSpec,
    layout: Layout,
    views: tuple[isa.Operation, ...],
    buffer: Buffer,
    grid: Grid,
) -> Picking:
    if not (sent.size and buffer.spec.size):
        return Picking(1, 0)
    runs = 1
    for x, y in {(0, 0), (grid.width // 2, grid.height // 2)}:
        box = box_at(buffer.shape, buffer.layout, x, y)
        index = list(np.ix_(*(np.arange(span.start, span.stop) for span in box)))
        runs = max(runs, _runs(sent, layout, *_origins(sent, views, index)))
    count = math.prod(sorted(buffer.tile)[:-_MOST_DIMENSIONS])
    if any(isinstance(view, isa.Reshape) for view in views):
        for axis in (axis for axis, length in enumerate(buffer.tile) if length > 1):
            count *= _affine_pieces(sent, views, buffer, grid, axis)
    return Picking(runs, _DESCRIPTOR_BYTES * count * (count > 1))
