"""Operations that depend on an element's position."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from wafer_model.isa.operation import (
    COMBINERS,
    Combine,
    Count,
    Extents,
    Index,
    Operation,
    Rule,
    Tile,
    all_but,
    along,
    ceil_div,
    volume,
)
from wafer_model.isa.tensor import NUMBERS, Shape, TensorSpec
from wafer_model.target import Target

# Assumed: load an index, subtract the tile's origin, test the range, set up the copy.
LOOKUP_CYCLES = 4


@dataclass(frozen=True)
class Iota(Operation):
    """Each element is its own position along `axis`."""

    mnemonic = "iota"
    shape: Shape
    axis: int
    dtype: str

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        self.unpack(operands, 0)
        fits = self.dtype in NUMBERS and min(self.shape, default=0) >= 0
        self.require(fits, "a numeric type and sizes of 0 or more")
        result = TensorSpec(self.shape, self.dtype)
        self.require_axes([self.axis], result)
        return result

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        return Rule(self.shape, (), all_but(result.rank))

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        positions = tile.origin[self.axis] + np.arange(tile.shape[self.axis])
        return positions.reshape(-1, *[1] * (len(self.shape) - self.axis - 1))


@dataclass(frozen=True)
class Concat(Operation):
    mnemonic = "concat"
    axis: int

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        self.require(operands, "an operand")
        for x in operands:
            self.require_axes([self.axis], x)
        others = {(x.dtype, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in operands}
        self.require(len(others) == 1, f"types that differ only on axis {self.axis}", *operands)
        dtype, before, after = others.pop()
        return TensorSpec((*before, sum(x.shape[self.axis] for x in operands), *after), dtype)

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        starts = itertools.accumulate((x.shape[self.axis] for x in operands[:-1]), initial=0)
        accesses = tuple(
            tuple(Index(a, offset=-start if a == self.axis else 0) for a in range(result.rank))
            for start in starts
        )
        return Rule(result.shape, accesses, all_but(result.rank))

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Lookup(Operation):
    """Pairs rows of table[*B, V, *D] with int32 indices[*B, *I]; B has `batch` dimensions."""

    batch: int

    def _rows(self, table: TensorSpec, indices: TensorSpec) -> TensorSpec:
        fits = 0 <= self.batch < table.rank and indices.dtype == "int32"
        fits = fits and table.shape[: self.batch] == indices.shape[: self.batch]
        self.require(fits, "table[*B, V, *D] and int32 indices[*B, *I]", table, indices)
        return TensorSpec(indices.shape + table.shape[self.batch + 1 :], table.dtype)

    def _held(
        self, tile: Tile, table: np.ndarray, indices: np.ndarray
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Which indices fall in this tile of the table, and the rows that they name."""
        rows = indices.astype(np.int64) - tile.operand_origin[self.batch]
        held = np.asarray((rows >= 0) & (rows < table.shape[self.batch]))
        batches = np.indices(indices.shape)[: self.batch]
        return held, (*(batch[held] for batch in batches), rows[held])

    def _cycles(self, target: Target, indices: Extents, rows: Extents) -> Count:
        moves = ceil_div(volume(rows), target.add_rate)
        return target.loop_start_cycles + LOOKUP_CYCLES * volume(indices) + moves


@dataclass(frozen=True)
class Gather(Lookup):
    """Gives [*B, *I, *D]. An index out of range gives zeros, which lets the table's rows split."""

    mnemonic = "gather"

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        return self._rows(*self.unpack(operands, 2))

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        table, indices = operands
        rows = along([*range(self.batch), result.rank, *range(indices.rank, result.rank)])
        loops = (*result.shape, table.shape[self.batch])
        combine = "max" if table.dtype == "bool" else "add"
        return Rule(loops, (rows, all_but(indices.rank)), all_but(result.rank), combine)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        table, indices = operands
        held, rows = self._held(tile, table, indices)
        found = np.zeros(tile.shape, table.dtype)
        found[held] = table[rows]
        return found

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        return self._cycles(target, operands[1], result)


@dataclass(frozen=True)
class Scatter(Lookup):
    """Combines updates[*B, *I, *D] into the table, in order. One out of range is dropped."""

    mnemonic = "scatter"
    combine: Combine | Literal["set"]

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        table, indices, updates = self.unpack(operands, 3)
        self.require(self._rows(table, indices) == updates, "updates[*B, *I, *D]", *operands)
        fits = table.dtype != "bool" or self.combine in ("set", "max", "min")
        self.require(fits, "set, max or min for bool", table)
        return table

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        sizes = operands[1].shape[self.batch :]
        listed = [axis for axis, size in enumerate(sizes) if size > 1]
        # The last write wins, so only chunks of the outermost dimension keep the order.
        listed = listed[:1] if self.combine == "set" else listed
        loop_of = {axis: result.rank + number for number, axis in enumerate(listed)}
        indices = [*range(self.batch), *map(loop_of.get, range(len(sizes)))]
        updates = [*indices, *range(self.batch + 1, result.rank)]
        table, loops = all_but(result.rank), (*result.shape, *(sizes[axis] for axis in listed))
        accesses = table, along(indices), along(updates)
        return Rule(loops, accesses, table, ordered=tuple(loop_of.values()))

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        table, indices, updates = operands
        held, rows = self._held(tile, table, indices)
        table = table.copy()
        if self.combine == "set":
            table[rows] = updates[held]
        elif math.prod(table.shape):
            COMBINERS[self.combine].at(table, rows, updates[held])
        return table

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        return ceil_div(volume(result), target.add_rate) + self.cycles_in_place(target, operands)

    def cycles_in_place(self, target: Target, operands: Sequence[Extents]) -> Count:
        return self._cycles(target, operands[1], operands[2])
