"""The tiles in every PE of a kernel."""

import numpy as np

from wafer_model import isa
from wafer_model.errors import Fault
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import Box, box_at, box_shape

Tiles = list[np.ndarray]


def overlap(one: Box, other: Box) -> Box:
    starts = [max(a.start, b.start) for a, b in zip(one, other)]
    return tuple(slice(s, max(s, min(a.stop, b.stop))) for s, a, b in zip(starts, one, other))


def part(tile: np.ndarray, box: Box, wanted: Box) -> np.ndarray:
    """A view of what the tile of `box` has of another box."""
    common = overlap(box, wanted)
    spans = (slice(c.start - b.start, c.stop - b.start) for c, b in zip(common, box))
    return tile[(*spans, ...)]


class Memory:
    """Chunks take a buffer's slots in turn, so a slot that is reused too soon loses its chunk."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._slots: dict[tuple[str, int], tuple[int | None, Tiles]] = {}
        self._boxes: dict[tuple, list[Box]] = {}

    def boxes(self, buffer: Buffer, chunk: int | None = None) -> list[Box]:
        shape, layout, chunk = buffer.shape, buffer.layout, chunk if buffer.turns else None
        if (key := (shape, layout, chunk)) not in self._boxes:
            places = np.ndindex(self.kernel.grid)
            self._boxes[key] = [box_at(shape, layout, x, y, chunk) for y, x in places]
        return self._boxes[key]

    def read(self, name: str, chunk: int | None = None) -> Tiles:
        buffer = self.kernel.by_name[name]
        if buffer.kind == "window":
            boxes = self.boxes(self.kernel.by_name[buffer.source]), self.boxes(buffer, chunk)
            return list(map(part, self.read(buffer.source), *boxes))
        chunk = chunk if buffer.turns else None
        held, tiles = self._slots[name, (chunk or 0) % buffer.slots]
        if held != chunk:
            raise Fault(f"kernel {self.kernel.name!r}: {name!r} holds chunk {held}, not {chunk}")
        return tiles

    def write(self, name: str, tiles: Tiles, chunk: int | None = None) -> None:
        buffer = self.kernel.by_name[name]
        if buffer.kind == "window":
            for target, tile in zip(self._filled(buffer.source, chunk, buffer), tiles):
                target[...] = tile
        else:
            chunk = chunk if buffer.turns else None
            self._slots[name, (chunk or 0) % buffer.slots] = chunk, tiles

    def blank(self, buffer: Buffer, chunk: int | None = None) -> Tiles:
        dtype = isa.DTYPES[buffer.dtype]
        return [np.zeros(box_shape(box), dtype) for box in self.boxes(buffer, chunk)]

    def _filled(self, name: str, chunk: int | None, piece: Buffer) -> Tiles:
        buffer = self.kernel.by_name[name]
        if not chunk or buffer.turns:
            self.write(name, self.blank(buffer, chunk), chunk)
        boxes = self.boxes(buffer, chunk), self.boxes(piece, chunk)
        return list(map(part, self.read(name, chunk), *boxes))

    def destinations(self, name: str, chunk: int | None, source: str) -> Tiles:
        """Views of the part of each tile that this turn's `source` stands for."""
        return self._filled(name, chunk, self.kernel.by_name[source])

    def fill(self, buffer: Buffer, array: np.ndarray) -> None:
        whole = not any(buffer.layout)
        self.write(buffer.name, [array if whole else array[box] for box in self.boxes(buffer)])

    def lines(self, axis: str, length: int = 0) -> list[list[int]]:
        """The PEs of each row or column, or of each stretch of one."""
        members = np.arange(self.kernel.width * self.kernel.height).reshape(self.kernel.grid)
        lines = members if axis == "x" else members.T
        return lines.reshape(-1, length or lines.shape[1]).tolist()
