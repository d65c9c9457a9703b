"""Pooling, running sums, and the gradient of max pooling."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from dialects.nn import Value, isa
from frontends.refusals import Unsupported
from frontends.stablehlo.layout import pad
from frontends.stablehlo.reader import Op
from frontends.stablehlo.reductions import combine_of, starts_neutral, with_start
from frontends.stablehlo.tensors import Context, Handler, Result, Tensor
from frontends.tensor_ops import inverse, lazy_iota, slice_axis


class _Window:
    def __init__(self, op: Op, rank: int) -> None:
        self.sizes, self.strides, self.spread, self.dilations = (
            tuple(op.attributes.get(name, [1] * rank))
            for name in (
                "window_dimensions", "window_strides", "base_dilations", "window_dilations",
            )
        )  # fmt: skip
        padding = op.attributes.get("padding", np.zeros((rank, 2), int))
        self.low, self.high = (padding[:, side].tolist() for side in (0, 1))

    def padded(self, x: Tensor, fill: Tensor) -> Value:
        return pad(x.dense, fill, self.low, self.high, [gap - 1 for gap in self.spread])

    def patches(self, padded: Value) -> Value:
        return padded.builder.apply(isa.Patches(self.sizes, self.strides, self.dilations), padded)

    def scan(self, shape: isa.Shape) -> tuple[int, bool] | None:
        """The axis and whether it runs backwards, if each window is a prefix or a suffix."""
        axes = [axis for axis, taps in enumerate(self.sizes) if taps > 1]
        if len(axes) != 1 or {*self.strides, *self.spread, *self.dilations} != {1}:
            return None
        (axis,) = axes
        reach = [shape[axis] - 1 if a == axis else 0 for a in range(len(shape))]
        none = [0] * len(shape)
        whole = self.sizes[axis] == shape[axis]
        if whole and (self.low, self.high) in ((reach, none), (none, reach)):
            return axis, self.high == reach
        return None


def _reduce_window(context: Context, op: Op, *operands: Tensor) -> Sequence[Result]:
    builder, (body,) = context.builder, op.regions
    inputs, starts = operands[: len(op.results)], operands[len(op.results) :]
    window = _Window(op, inputs[0].rank)
    if combine := combine_of(body):
        x, start = inputs[0], starts[0]
        if starts_neutral(combine, start) and (scan := window.scan(x.shape)):
            axis, backwards = scan
            flip = isa.Reverse((axis,) if backwards else ())
            running = builder.apply(isa.Cumulative(axis, combine), builder.apply(flip, x.dense))
            return [builder.apply(flip, running)]
        pool = isa.Pool(window.sizes, window.strides, window.dilations, combine)
        return [with_start(combine, builder.apply(pool, window.padded(x, start)), start)]
    patches = [window.patches(window.padded(x, start)) for x, start in zip(inputs, starts)]
    totals = [start.resized(op.shape) for start in starts]
    for tap in range(math.prod(window.sizes)):
        totals = context.run(body, [*totals, *(Tensor.of(_tap(x, tap)) for x in patches)])
    return totals


def _tap(patches: Value, tap: int) -> Value:
    found = slice_axis(patches, patches.rank - 1, tap, tap + 1)
    return patches.builder.reshape(found, patches.shape[:-1])


def _select_and_scatter(
    context: Context, op: Op, x: Tensor, source: Tensor, start: Tensor
) -> Value:
    builder, window = context.builder, _Window(op, x.rank)
    pairs = [np.array(side).astype(isa.DTYPES[x.dtype]) for side in ([1, 1, 0], [0, 1, 1])]
    (keeps_first,) = context.probe(op.regions[0], pairs)
    answers = None if keeps_first is None else keeps_first.tolist()
    if answers is None or answers[0] == answers[2] or combine_of(op.regions[1]) != "add":
        cause = "select_and_scatter is no gradient of max or min pooling"
        raise Unsupported(cause, "Select with a comparison and scatter with a sum")
    combine: isa.Combine = "max" if answers[0] else "min"
    tie: isa.Combine = "min" if answers[1] else "max"

    padded = builder.pad(x.dense, window.low, window.high, value=isa.identity(combine, x.dtype))
    patches = window.patches(padded)
    last = [x.rank]
    taps = lazy_iota(builder, patches.shape, x.rank)
    best = builder.map("eq", patches, builder.reduce(combine, patches, last, keepdims=True))
    candidates = builder.map("select", best, taps, isa.identity(tie, "int32"))
    chosen = builder.map("eq", taps, builder.reduce(tie, candidates, last, keepdims=True))
    shares = builder.map("select", chosen, builder.reshape(source.dense, (*source.shape, 1)), 0)

    overlap = any(taps > stride for taps, stride in zip(window.sizes, window.strides))
    total = (_sum_taps if overlap else _interleave)(shares, window, x.shape)
    return with_start("add", total, start)


def _fit(x: Value, low: list[int], shape: isa.Shape, interior: list[int]) -> Value:
    """Places `x`, spread by `interior`, at `low` in zeros of `shape`, cropping what sticks out."""
    spans = [(size - 1) * (gap + 1) + 1 for size, gap in zip(x.shape, interior)]
    high = [size - start - span for size, start, span in zip(shape, low, spans)]
    return x.builder.pad(x, low, high, interior)


def _interleave(shares: Value, window: _Window, shape: isa.Shape) -> Value:
    """Windows that do not overlap go back to their places by views alone."""
    builder, counts = shares.builder, shares.shape[:-1]
    moving = [axis for axis, stride in enumerate(window.strides) if stride > 1]
    blocks = builder.reshape(shares, [*counts, *(window.sizes[axis] for axis in moving)])
    gaps = [0] * len(counts) + [window.strides[axis] - window.sizes[axis] for axis in moving]
    blocks = builder.pad(blocks, [0] * blocks.rank, gaps)
    places = [*range(len(counts)), *(axis + 0.5 for axis in moving)]
    blocks = builder.transpose(blocks, inverse([sorted(places).index(place) for place in places]))
    joined = builder.reshape(blocks, [n * stride for n, stride in zip(counts, window.strides)])
    return _fit(joined, [-low for low in window.low], shape, [0] * len(shape))


def _sum_taps(shares: Value, window: _Window, shape: isa.Shape) -> Value:
    gaps = [stride - 1 for stride in window.strides]
    placed = [
        _fit(_tap(shares, tap), [at - low for at, low in zip(offsets, window.low)], shape, gaps)
        for tap, offsets in enumerate(itertools.product(*map(range, window.sizes)))
    ]
    return functools.reduce(Value.__add__, placed)


HANDLERS: dict[str, Handler] = {
    "reduce_window": _reduce_window,
    "select_and_scatter": _select_and_scatter,
}
