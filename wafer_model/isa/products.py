"""Contraction and convolution: the multiply-add loops."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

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
from wafer_model.isa.short_sums import patch_equation, run_letter, short_sums
from wafer_model.isa.tensor import NUMBERS, Shape, TensorSpec
from wafer_model.limits import MOST_RUN
from wafer_model.target import Target


class Dimensions(NamedTuple):
    """A product's loops by their roles: those of the first operand and the result, those of the
    second and the result, the summed ones, and those that all three share."""

    left: Count
    right: Count
    summed: Count
    shared: Count


@dataclass(frozen=True)
class Product(Operation):
    """With `half`, both operands are 16-bit floats of that format, and the sums are float32.

    With a `run`, that many terms at a time are first summed in 16 bits: see `short_sums`.
    """

    half: Half | None = field(default=None, kw_only=True)
    run: Annotated[int, Field(ge=0, le=MOST_RUN)] = field(default=0, kw_only=True)

    @abstractmethod
    def dimensions(self, operands: Sequence[Extents], result: Extents) -> Dimensions: ...

    @abstractmethod
    def run_extent(self, operands: Sequence[Extents]) -> Count:
        """The extent of the summed loop along which runs lie."""

    def result_dtype(self, x: TensorSpec, y: TensorSpec) -> str:
        allowed = {"uint16"} if self.half else NUMBERS
        self.require(x.dtype == y.dtype and x.dtype in allowed, "one numeric type", x, y)
        self.require(self.half or not self.run, "16-bit operands for its 16-bit sums", x, y)
        return "float32" if self.half else x.dtype

    def decoded(self, operands: Sequence[Any], xp: Any = np) -> Sequence[Any]:
        return [decode(x, self.half, xp) for x in operands] if self.half else operands

    def _in_runs(self, rule: Rule, loop: int) -> Rule:
        """A run is never cut, so that every tiling rounds alike."""
        if not self.run:
            return rule
        loops = tuple(ceil_div(n, self.run) if i == loop else n for i, n in enumerate(rule.loops))
        whole = Index(loop, self.run, self.run - 1)
        accesses = tuple(tuple(whole if i == Index(loop) else i for i in x) for x in rule.operands)
        return rule._replace(loops=loops, operands=accesses)

    def rate(self, target: Target) -> int:
        return target.half_multiply_rate if self.half else target.multiply_rate

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        """A multiply-add is a vector plus a vector times a scalar, so along a summed or shared
        dimension it takes a multiply and an add. Only the loop around the vector is quick."""
        left, right, summed, shared = self.dimensions(operands, result)
        start, gap, rate = target.loop_start_cycles, target.vector_start_cycles, self.rate(target)

        def nest(vector: Count, *loops: Count) -> Count:
            inner = functools.reduce(np.maximum, loops, 1)
            return volume(loops) // inner * (start + inner * vector)

        def fused(length: Count, scalars: Count) -> Count:
            if not self.run:
                return nest(ceil_div(length, rate) + gap, scalars, summed, shared)
            along = self.run_extent(operands)
            runs = summed // np.maximum(along, 1) * ceil_div(along, self.run)
            terms = summed * (ceil_div(length, target.short_multiply_rate) + gap)
            return scalars * shared * (terms + runs * (start + ceil_div(length, rate) + gap))

        def apart(length: Count, *loops: Count) -> Count:
            return nest(
                ceil_div(length, rate) + ceil_div(length, target.add_rate) + 2 * gap, *loops
            )

        ways = [fused(left, right), fused(right, left)]
        if not self.run:
            ways += [apart(summed, left, right, shared), apart(shared, left, right, summed)]
        return functools.reduce(np.minimum, ways)

    def sparse_cycles(
        self,
        target: Target,
        operands: Sequence[Extents],
        result: Extents,
        weights: int,
        nonzeros: int,
    ) -> Count:
        """One vector multiply-add for each non-zero of the operand numbered `weights`."""
        length = self.dimensions(operands, result)[1 - weights]
        vector = ceil_div(length, self.rate(target)) + target.vector_start_cycles
        return target.loop_start_cycles + nonzeros * vector


def _einsum(
    x: np.ndarray, x_axes: list[int], y: np.ndarray, y_axes: list[int], out: list[int]
) -> np.ndarray:
    if not (x.size and y.size):
        # NumPy would multiply the empty sum by whatever lies at an empty operand's address.
        x, y = (np.broadcast_to(np.zeros((), z.dtype), z.shape) for z in (x, y))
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
        self.require(run_letter(terms) or not self.run, "a summed letter for its runs")
        return TensorSpec(tuple(dict(sizes)[letter] for letter in terms[2]), dtype)

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        x, y, out = map(along, self._loops())
        rule = Rule(tuple(self._extents([operand.shape for operand in operands])), (x, y), out)
        return self._in_runs(rule, self._loops()[1][self._run_axis]) if self.run else rule

    @property
    def _run_axis(self) -> int:
        return self.terms[1].index(run_letter(self.terms))

    def run_extent(self, operands: Sequence[Extents]) -> Count:
        return operands[1][self._run_axis]

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        operands = tuple(self.decoded(operands))
        if self.half and self.run:
            return short_sums(self.equation, operands[0], operands[1], self.half, self.run)
        x, y, out = self._loops()
        return _einsum(operands[0], x, operands[1], y, out)

    def dimensions(self, operands: Sequence[Extents], result: Extents) -> Dimensions:
        sizes = dict(zip(self.terms[0] + self.terms[1], (*operands[0], *operands[1])))
        x, y, out = map(set, self.terms)
        roles = (x - y, y - x, x & y - out, x & y & out)
        return Dimensions(*(volume([sizes[letter] for letter in role]) for role in roles))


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
        return self._in_runs(Rule(tuple(loops), accesses, (batch, *outs, group, feature)), 2)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        x, w = self.decoded(operands)
        if not w.size:
            return np.zeros(tile.shape)
        axes = range(1, x.ndim - 2)
        windows = sliding_windows(x, axes, w.shape[:-3], self.strides, self.dilations)
        if self.half and self.run:
            patches, taps = (
                windows.reshape(*windows.shape[: x.ndim], -1),
                w.reshape(-1, *w.shape[-3:]),
            )
            return short_sums(patch_equation(x.ndim), patches, taps, self.half, self.run)
        group, channel, feature = x.ndim - 2, x.ndim - 1, windows.ndim
        taps = list(range(x.ndim, windows.ndim))
        out = [*range(group), group, feature]
        return _einsum(windows, list(range(feature)), w, [*taps, group, channel, feature], out)

    def run_extent(self, operands: Sequence[Extents]) -> Count:
        return operands[1][-2]

    def dimensions(self, operands: Sequence[Extents], result: Extents) -> Dimensions:
        *taps, groups, channels, features = operands[1]
        return Dimensions(volume(result[:-2]), features, volume(taps) * channels, groups)
