"""Contraction and convolution: the multiply-add loops."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wafer_model.isa.halves import Half, decode
from wafer_model.isa.operation import (
    Count,
    Extents,
    Index,
    Operation,
    Rule,
    Tile,
    along,
    ceil_div,
    volume,
    widened,
)
from wafer_model.isa.reductions import sliding_windows, window_counts
from wafer_model.isa.tensor import NUMBERS, Shape, TensorSpec
from wafer_model.target import Target


@dataclass(frozen=True)
class Product(Operation):
    """With `half`, both operands are 16-bit floats of that format, and the sums are float32."""

    half: Half | None = field(default=None, kw_only=True)

    @abstractmethod
    def loops(self, operands: Sequence[Extents], result: Extents) -> Extents:
        """The extent of every loop, split or not."""

    def result_dtype(self, x: TensorSpec, y: TensorSpec) -> str:
        allowed = {"uint16"} if self.half else NUMBERS
        self.require(x.dtype == y.dtype and x.dtype in allowed, "one numeric type", x, y)
        return "float32" if self.half else x.dtype

    def decoded(self, operands: Sequence[Any], xp: Any = np) -> Sequence[Any]:
        return [decode(x, self.half, xp) for x in operands] if self.half else operands

    def _vectors(self, target: Target, count: Count, length: Count) -> Count:
        rate = target.half_multiply_rate if self.half else target.multiply_rate
        return target.loop_start_cycles + count * (
            ceil_div(length, rate) + target.vector_start_cycles
        )

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        """Vector multiply-adds along the longest loop."""
        loops = self.loops(operands, result)
        length = functools.reduce(np.maximum, loops, 1)
        return self._vectors(target, volume(loops) // length, length)

    def sparse_cycles(
        self,
        target: Target,
        operands: Sequence[Extents],
        result: Extents,
        weights: int,
        nonzeros: int,
    ) -> Count:
        """One vector multiply-add for each non-zero of the operand numbered `weights`."""
        length = volume(self.loops(operands, result)) // volume(operands[weights])
        return self._vectors(target, nonzeros, length)


def _einsum(
    x: np.ndarray, x_axes: list[int], y: np.ndarray, y_axes: list[int], out: list[int]
) -> np.ndarray:
    # Planning a contraction costs more than running a small one.
    large = x.size * y.size > 1 << 22
    return np.einsum(widened(x), x_axes, widened(y), y_axes, out, optimize=large)


@dataclass(frozen=True)
class Contract(Product):
    """An einsum of two operands, one letter a dimension: "mk,kn->mn"."""

    mnemonic = "contract"
    equation: str

    @property
    def terms(self) -> list[str]:
        return self.equation.replace("->", ",").split(",")

    def _loops(self) -> list[list[int]]:
        letters = list(dict.fromkeys("".join(self.terms)))
        return [[letters.index(letter) for letter in term] for term in self.terms]

    def _extents(self, shapes: Sequence[Extents]) -> list[Count]:
        sizes = dict(zip(self.terms[0] + self.terms[1], (*shapes[0], *shapes[1])))
        return list(sizes.values())

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        x, y = self.unpack(operands, 2)
        dtype = self.result_dtype(x, y)
        terms, letters = self.terms, "".join(self.terms)
        fits = len(terms) == 3 and all(len(set(term)) == len(term) for term in terms)
        fits = fits and all(c.isascii() and c.isalpha() and letters.count(c) > 1 for c in letters)
        self.require(fits, f"each letter of {self.equation!r} once in two or three of its terms")
        sizes = set(zip(terms[0] + terms[1], x.shape + y.shape))
        fits = (len(terms[0]), len(terms[1])) == (x.rank, y.rank) and len(sizes) == len(dict(sizes))
        self.require(fits, f"shapes that agree with {self.equation!r}", x, y)
        return TensorSpec(tuple(dict(sizes)[letter] for letter in terms[2]), dtype)

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        x, y, out = map(along, self._loops())
        return Rule(tuple(self._extents([operand.shape for operand in operands])), (x, y), out)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        operands = tuple(self.decoded(operands))
        x, y, out = self._loops()
        return _einsum(operands[0], x, operands[1], y, out)

    def loops(self, operands: Sequence[Extents], result: Extents) -> Extents:
        return self._extents(operands)


@dataclass(frozen=True)
class Conv(Product):
    """x[N, *S, G, C] with w[*R, G, C, K] gives [N, *O, G, K], for G groups and no padding."""

    mnemonic = "conv"
    strides: Shape
    dilations: Shape

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        x, w = self.unpack(operands, 2)
        spatial = len(self.strides)
        dtype = self.result_dtype(x, w)
        fits = x.rank == w.rank == spatial + 3 and x.shape[-2:] == w.shape[-3:-1]
        self.require(fits, "x[N, *S, G, C] and w[*R, G, C, K]", x, w)
        counts = window_counts(self, x.shape[1:-2], w.shape[:-3], self.strides, self.dilations)
        return TensorSpec((x.shape[0], *counts, x.shape[-2], w.shape[-1]), dtype)

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        x, w = operands
        loops = [x.shape[0], *w.shape[-3:]]
        batch, group, channel, feature = map(Index, range(4))
        image: list[Index] = []
        taps: list[Index | None] = []
        outs: list[Index | None] = []
        for out, tap, stride, gap in zip(result.shape[1:], w.shape, self.strides, self.dilations):
            # Only the longer of the two loops splits; in a weight's gradient that is the window.
            loop, by_output = len(loops), out >= tap
            loops.append(max(out, tap))
            scale, halo = (stride, (tap - 1) * gap) if by_output else (gap, (out - 1) * stride)
            image.append(Index(loop, scale, halo))
            outs.append(Index(loop) if by_output else None)
            taps.append(None if by_output else Index(loop))
        accesses = (batch, *image, group, channel), (*taps, group, channel, feature)
        return Rule(tuple(loops), accesses, (batch, *outs, group, feature))

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        x, w = self.decoded(operands)
        if not w.size:
            return np.zeros(tile.shape)
        axes = range(1, x.ndim - 2)
        windows = sliding_windows(x, axes, w.shape[:-3], self.strides, self.dilations)
        group, channel, feature = x.ndim - 2, x.ndim - 1, windows.ndim
        taps = list(range(x.ndim, windows.ndim))
        out = [*range(group), group, feature]
        return _einsum(windows, list(range(feature)), w, [*taps, group, channel, feature], out)

    def loops(self, operands: Sequence[Extents], result: Extents) -> Extents:
        w = operands[1]
        return [*result, *w[:-3], w[-2]]
