"""A kernel's PEs in blocks that share a clock, which is that of the block's latest PE."""

import functools
from typing import NamedTuple

import numpy as np

from wafer_model.program.layout import Axis, Grid

# One time for each cell, as [row, column].
Clock = np.ndarray


class Cells(NamedTuple):
    """Each axis has at most `most` cells, so a kernel no larger than that has one for each PE."""

    grid: Grid
    most: int

    def starts(self, axis: Axis) -> np.ndarray:
        length = self.grid.length(axis)
        count = min(length, self.most)
        return -(-np.arange(count + 1) * length // count)

    @property
    def shape(self) -> tuple[int, int]:
        return min(self.grid.height, self.most), min(self.grid.width, self.most)

    def of(self, members: np.ndarray) -> np.ndarray:
        """The cell of each PE, both numbered row by row."""
        return _cell_of_each(self)[members]

    def largest(self, members: np.ndarray, values: np.ndarray) -> Clock:
        found = np.zeros(self.shape)
        np.maximum.at(found.ravel(), self.of(members), values.astype(float))
        return found


@functools.lru_cache(maxsize=4)
def _cell_of_each(cells: Cells) -> np.ndarray:
    (y, x), (rows, columns) = np.indices(cells.grid, sparse=True), cells.shape
    return (y * rows // cells.grid.height * columns + x * columns // cells.grid.width).ravel()
