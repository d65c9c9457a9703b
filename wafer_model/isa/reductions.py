"""Operations that combine neighbouring elements: reductions, windows, scans and sorting."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wafer_model.isa.operation import (
    COMBINERS,
    Access,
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
    combine_rate,
    identity,
    volume,
    widened,
)
from wafer_model.isa.tensor import Shape, TensorSpec
from wafer_model.limits import MOST_ELEMENTS
from wafer_model.target import Target

# Assumed, for each compare and move of a merge.
_MERGE_CYCLES = 4


def window_counts(op: Operation, sizes: Shape, window: Shape, strides: Shape, gaps: Shape) -> Shape:
    fits = len(sizes) == len(window) == len(strides) == len(gaps)
    fits = fits and min(window + strides + gaps, default=1) > 0
    op.require(fits, "a positive window, stride and dilation for each dimension")
    short = max(strides + gaps, default=1) <= MOST_ELEMENTS
    op.require(short, f"strides and dilations of at most {MOST_ELEMENTS:,}")
    room = [size - (taps - 1) * gap for size, taps, gap in zip(sizes, window, gaps)]
    op.require(min(room, default=1) > 0, f"a window {list(window)} that fits in {list(sizes)}")
    return tuple(map(ceil_div, room, strides))


def sliding_windows(
    x: np.ndarray, axes: Sequence[int], window: Shape, strides: Shape, gaps: Shape
) -> np.ndarray:
    """A view of `x` with the window's position on `axes` and its taps as new last axes."""
    shape, steps = list(x.shape), list(x.strides)
    for axis, taps, stride, gap in zip(axes, window, strides, gaps):
        shape[axis] = max(ceil_div(x.shape[axis] - (taps - 1) * gap, stride), 0)
        steps[axis] *= stride
        shape.append(taps)
        steps.append(x.strides[axis] * gap)
    # as_strided cannot describe bfloat16, so stride over the bits.
    bits = x.view(f"u{x.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, shape, steps, writeable=False).view(x.dtype)


def _reduce(combine: Combine, x: np.ndarray, axes: Shape) -> np.ndarray:
    start = identity(combine, x.dtype.name)
    x = widened(x)
    return COMBINERS[combine].reduce(x, axes, x.dtype, keepdims=True, initial=start)


def _require_combinable(op: Operation, combine: Combine, x: TensorSpec) -> None:
    op.require(x.dtype != "bool" or combine in ("max", "min"), "max or min for bool", x)


@dataclass(frozen=True)
class Reduce(Operation):
    """Reduced axes stay, with size 1."""

    mnemonic = "reduce"
    combine: Combine
    axes: Shape

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        self.require_axes(self.axes, x)
        _require_combinable(self, self.combine, x)
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorSpec(shape, x.dtype)

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        (x,) = operands
        return Rule(x.shape, (all_but(x.rank),), all_but(x.rank, self.axes), self.combine)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return _reduce(self.combine, operands[0], self.axes)

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        rate = combine_rate(target, self.combine)
        return target.issue_cycles + ceil_div(volume(operands[0]), rate)


@dataclass(frozen=True)
class Windowed(Operation):
    """A window slides over every dimension, without padding."""

    window: Shape
    strides: Shape
    dilations: Shape

    def _counts(self, x: TensorSpec) -> Shape:
        return window_counts(self, x.shape, self.window, self.strides, self.dilations)

    def _access(self) -> Access:
        steps = enumerate(zip(self.window, self.strides, self.dilations))
        return tuple(Index(axis, stride, (taps - 1) * gap) for axis, (taps, stride, gap) in steps)

    def _windows(self, x: np.ndarray) -> np.ndarray:
        return sliding_windows(x, range(x.ndim), self.window, self.strides, self.dilations)


@dataclass(frozen=True)
class Pool(Windowed):
    mnemonic = "pool"
    combine: Combine

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        _require_combinable(self, self.combine, x)
        return TensorSpec(self._counts(x), x.dtype)

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        return Rule(result.shape, (self._access(),), all_but(result.rank))

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        (x,) = operands
        taps = tuple(range(x.ndim, 2 * x.ndim))
        return _reduce(self.combine, self._windows(x), taps).reshape(tile.shape)

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        vector = ceil_div(volume(result), combine_rate(target, self.combine))
        taps = volume(self.window)
        return target.loop_start_cycles + taps * (vector + target.vector_start_cycles)


@dataclass(frozen=True)
class Patches(Windowed):
    """Each window's elements, in row-major order, along one new last dimension."""

    mnemonic = "patches"

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        return TensorSpec((*self._counts(x), volume(self.window)), x.dtype)

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        return Rule(result.shape[:-1], (self._access(),), all_but(result.rank, [result.rank - 1]))

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return self._windows(operands[0]).reshape(tile.shape)


@dataclass(frozen=True)
class AlongAxis(Operation):
    """Needs one whole axis on each PE."""

    axis: int

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        loops = result.shape[: self.axis] + result.shape[self.axis + 1 :]
        access = list(all_but(len(loops)))
        access.insert(self.axis, None)
        return Rule(loops, (tuple(access),), tuple(access))


@dataclass(frozen=True)
class Cumulative(AlongAxis):
    """An inclusive scan."""

    mnemonic = "cumulative"
    combine: Combine

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        self.require_axes([self.axis], x)
        _require_combinable(self, self.combine, x)
        return x

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        x = widened(operands[0])
        return COMBINERS[self.combine].accumulate(x, self.axis, x.dtype)

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        return target.loop_start_cycles + volume(result)


@dataclass(frozen=True)
class Argsort(AlongAxis):
    """The positions that sort an axis: ascending, stable, NaN last, and -0 equal to 0."""

    mnemonic = "argsort"

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        self.require_axes([self.axis], x)
        return TensorSpec(x.shape, "int32")

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return np.argsort(widened(operands[0]), self.axis, kind="stable")

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        rounds = np.ceil(np.log2(np.maximum(result[self.axis], 2))).astype(np.int64)
        return target.loop_start_cycles + _MERGE_CYCLES * rounds * volume(result)


@dataclass(frozen=True)
class MergeRank(Operation):
    """Both operands are the same sorted runs, [..., runs, length]. Gives each element's position
    in their stable merge, by counting those of the first operand that come before it."""

    mnemonic = "merge_rank"

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        others, own = self.unpack(operands, 2)
        self.require(others == own and own.rank > 1, "two tensors of the same runs", *operands)
        return TensorSpec(own.shape, "int32")

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        *batch, runs = range(result.rank - 1)
        others, own = along([*batch, runs + 1, None]), along([*batch, runs, None])
        return Rule((*result.shape[:-1], result.shape[-2]), (others, own), own)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        others, own = map(widened, operands)
        counts = np.zeros(own.shape, np.int32)
        numbers = tile.origin[-2] + np.arange(own.shape[-2])[:, None]
        for *batch, run in np.ndindex(others.shape[:-1]):
            keys, mine = others[(*batch, run)], own[(*batch, ...)]
            low, high = (np.searchsorted(keys, mine, side) for side in ("left", "right"))
            # An equal element comes first if its run does, or if it is earlier in the same run.
            run += tile.operand_origin[-2]
            within = np.clip(np.arange(mine.shape[-1]), low, high)
            counts[(*batch, ...)] += np.select([run < numbers, run > numbers], [high, low], within)
        return counts

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        merges = volume(result[:-1]) * operands[0][-2]
        return merges * (target.loop_start_cycles + 2 * _MERGE_CYCLES * result[-1])
