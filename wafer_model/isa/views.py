"""Operations that only move elements. The compiler folds them into the index maps of flows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wafer_model.isa.operation import Operation, Rule, Tile, all_but, along
from wafer_model.isa.tensor import Shape, TensorSpec
from wafer_model.limits import MOST_ELEMENTS


@dataclass(frozen=True)
class View(Operation):
    """Each element of the operand appears at most once in the result."""

    def sources(self, operand: TensorSpec) -> list[int | None]:
        """For each result dimension, the operand dimension that it derives from, if just one."""
        return list(range(operand.rank))

    def touched(self, operand: TensorSpec) -> list[int]:
        """Result dimensions whose elements change position along that dimension."""
        return []

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        (x,) = operands
        touched = self.touched(x)
        kept = {
            source: axis
            for axis, source in enumerate(self.sources(x))
            if source is not None and axis not in touched
        }
        loop_of = {axis: loop for loop, axis in enumerate(kept.values())}
        return Rule(
            tuple(result.shape[axis] for axis in loop_of),
            (along([loop_of[kept[axis]] if axis in kept else None for axis in range(x.rank)]),),
            along([loop_of.get(axis) for axis in range(result.rank)]),
        )


@dataclass(frozen=True)
class Reshape(View):
    mnemonic = "reshape"
    shape: Shape

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        fits = math.prod(self.shape) == x.size and min(self.shape, default=0) >= 0
        self.require(fits, f"as many elements as {list(self.shape)} has", x)
        return TensorSpec(self.shape, x.dtype)

    def sources(self, operand: TensorSpec) -> list[int | None]:
        def spans(shape: Shape) -> list[tuple[int, int]]:
            return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]

        known = {span: axis for axis, span in enumerate(spans(operand.shape)) if span[1] > 1}
        return [known.get(span) for span in spans(self.shape)]

    def blocks(self, operand: TensorSpec) -> list[tuple[list[int], list[int]]]:
        """The shortest runs of old and new dimensions, sizes of 1 apart, that make one another."""
        shapes, found, starts = (operand.shape, self.shape), [], (0, 0)
        ends = [{math.prod(x[: n + 1]): n + 1 for n in range(len(x))} for x in shapes]
        for size in sorted(ends[0].keys() & ends[1]):
            stops = ends[0][size], ends[1][size]
            old, new = (
                [n for n in range(a, b) if x[n] > 1] for a, b, x in zip(starts, stops, shapes)
            )
            found.append((old, new))
            starts = stops
        return found

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return operands[0].reshape(tile.shape)


@dataclass(frozen=True)
class Transpose(View):
    mnemonic = "transpose"
    perm: Shape

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        fits = sorted(self.perm) == list(range(x.rank))
        self.require(fits, f"a permutation of its axes, not {list(self.perm)}", x)
        return TensorSpec(tuple(x.shape[axis] for axis in self.perm), x.dtype)

    def sources(self, operand: TensorSpec) -> list[int | None]:
        return list(self.perm)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return operands[0].transpose(self.perm)


@dataclass(frozen=True)
class Slice(View):
    mnemonic = "slice"
    starts: Shape
    limits: Shape
    strides: Shape

    def __post_init__(self) -> None:
        # A longer stride keeps the same one element, and would overflow in XLA.
        object.__setattr__(self, "strides", tuple(min(n, MOST_ELEMENTS) for n in self.strides))

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        ranges = list(zip(self.starts, self.limits, self.strides))
        fits = len(self.starts) == len(self.limits) == len(self.strides) == x.rank and all(
            0 <= start <= limit <= size and stride > 0
            for (start, limit, stride), size in zip(ranges, x.shape)
        )
        self.require(fits, f"(start, limit, stride) inside each dimension, not {ranges}", x)
        return TensorSpec(tuple(len(range(*bounds)) for bounds in ranges), x.dtype)

    def touched(self, operand: TensorSpec) -> list[int]:
        kept = self.infer(operand).shape
        return [axis for axis, size in enumerate(operand.shape) if kept[axis] != size]

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return operands[0][tuple(map(slice, self.starts, self.limits, self.strides))]


@dataclass(frozen=True)
class Pad(View):
    """Puts `value` before, after and between the elements of each dimension."""

    mnemonic = "pad"
    low: Shape
    high: Shape
    interior: Shape
    value: float = 0.0

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        fits = len(self.low) == len(self.high) == len(self.interior) == x.rank
        fits = fits and min(self.low + self.high + self.interior, default=0) >= 0
        self.require(fits, "amounts of 0 or more for each dimension", x)
        short = max(self.interior, default=0) <= MOST_ELEMENTS
        self.require(short, f"gaps of at most {MOST_ELEMENTS:,}", x)
        shape = tuple(
            low + high + size + max(size - 1, 0) * gap
            for low, high, gap, size in zip(self.low, self.high, self.interior, x.shape)
        )
        return TensorSpec(shape, x.dtype)

    def touched(self, operand: TensorSpec) -> list[int]:
        padded = self.infer(operand).shape
        return [axis for axis, size in enumerate(operand.shape) if padded[axis] != size]

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        (x,) = operands
        padded = np.full(tile.shape, self.value, x.dtype)
        spots = zip(self.low, self.high, self.interior, tile.shape)
        padded[tuple(slice(low, size - high, gap + 1) for low, high, gap, size in spots)] = x
        return padded


@dataclass(frozen=True)
class Reverse(View):
    mnemonic = "reverse"
    axes: Shape

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        self.require_axes(self.axes, x)
        return x

    def touched(self, operand: TensorSpec) -> list[int]:
        return list(self.axes)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return np.flip(operands[0], self.axes)


@dataclass(frozen=True)
class Broadcast(Operation):
    """Stretches dimensions of size 1, or a scalar. It repeats elements, so it is no `View`."""

    mnemonic = "broadcast"
    shape: Shape

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        fits = x.rank in (0, len(self.shape)) and min(self.shape, default=0) >= 0
        fits = fits and all(size in (1, wanted) for size, wanted in zip(x.shape, self.shape))
        self.require(fits, f"a shape that stretches to {list(self.shape)}", x)
        return TensorSpec(self.shape, x.dtype)

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        (x,) = operands
        stretched = [axis for axis, size in enumerate(x.shape) if size != self.shape[axis]]
        return Rule(self.shape, (all_but(x.rank, stretched),), all_but(result.rank))

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return operands[0]
