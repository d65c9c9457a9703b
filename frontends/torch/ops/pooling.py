"""Pooling over the last one, two or three axes, and its gradients."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dialects.nn import Value, isa
from frontends.tensor_ops import lazy_iota, move_axes, replaced, where
from frontends.torch.ops.call import Call, Handler, compare
from frontends.torch.ops.reductions import matches

Sizes = Sequence[int]


class _Window:
    """Takes `source` to `result`. Every list has an entry for each axis, pooled or not."""

    def __init__(
        self,
        count: int,
        source: isa.Shape,
        result: isa.Shape,
        kernel_size: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        dilation: Sizes = (1,),
    ) -> None:
        def each(sizes: Sizes, unpooled: int) -> isa.Shape:
            return (unpooled,) * (len(source) - count) + tuple(sizes) * (count // len(sizes))

        self.source, self.result, self.pooled = source, result, range(len(source))[-count:]
        self.sizes, self.strides = each(kernel_size, 1), each(stride or kernel_size, 1)
        self.low, self.dilations = each(padding, 0), each(dilation, 1)
        # The result's shape has already taken ceil_mode into account.
        self.high = [
            (n - 1) * stride + (taps - 1) * gap + 1 - size - low
            for n, stride, taps, gap, size, low in zip(
                result, self.strides, self.sizes, self.dilations, source, self.low
            )
        ]

    def _padded(self, x: Value, fill: float) -> Value:
        return x.builder.pad(x, self.low, self.high, value=fill)

    def pool(self, combine: isa.Combine, x: Value) -> Value:
        pool = isa.Pool(self.sizes, self.strides, self.dilations, combine)
        return x.builder.apply(pool, self._padded(x, isa.identity(combine, x.dtype)))

    def patches(self, x: Value, fill: float) -> Value:
        patches = isa.Patches(self.sizes, self.strides, self.dilations)
        return x.builder.apply(patches, self._padded(x, fill))

    def positions(self, op: Call) -> Value:
        """Each element's number within its plane, with size 1 on the other axes."""
        axes = [lazy_iota(op.builder, self.source, axis) for axis in self.pooled]
        steps = [math.prod(self.source[axis + 1 :]) for axis in self.pooled]
        return functools.reduce(Value.__add__, map(Value.__mul__, axes, steps))

    def spread(self, y: Value, tap: Sizes, shape: Sizes, fill: float = 0) -> Value:
        """Each window's value at the position of one of its taps, in a tensor of `shape`."""
        low = [at * gap - pad for at, gap, pad in zip(tap, self.dilations, self.low)]
        spans = [(n - 1) * stride + 1 for n, stride in zip(self.result, self.strides)]
        high = [size - start - span for size, start, span in zip(shape, low, spans)]
        return y.builder.pad(y, low, high, [stride - 1 for stride in self.strides], fill)

    def divisor(self, op: Call, count_padding: bool, override: int | None) -> Value:
        if override:
            return op.wide(override)
        counts = np.ones((), np.float32)
        for axis in self.pooled:
            starts = np.arange(self.result[axis]) * self.strides[axis] - self.low[axis]
            margin = self.low[axis] if count_padding else 0
            ends = np.minimum(starts + self.sizes[axis], self.source[axis] + margin)
            counts = np.multiply.outer(counts, ends - np.maximum(starts, -margin))
        uniform = counts.min() == counts.max()
        return op.builder.constant((counts.max() if uniform else counts).astype(np.float32))


def _max_pool(count: int) -> Handler:
    def handler(op: Call, x: Value, *geometry: Any) -> tuple[Value, Value]:
        window = _Window(count, x.shape, op.shape, *geometry[:4])
        best, nowhere = window.pool("max", x), isa.identity("min", "int32")
        taps = window.patches(x, isa.identity("max", x.dtype))
        found = matches(taps, op.builder.reshape(best, [*best.shape, 1]))
        positions = where(found, window.patches(window.positions(op), nowhere), nowhere)
        return best, op.builder.reduce("min", positions, [x.rank])

    return handler


def _max_pool_backward(count: int) -> Handler:
    def handler(op: Call, gradient: Value, x: Value, *rest: Any) -> Value:
        window, indices = _Window(count, x.shape, gradient.shape, *rest[:4]), rest[-1]
        positions, shares = window.patches(window.positions(op), -1), []
        for number, tap in enumerate(itertools.product(*map(range, window.sizes))):
            starts = replaced([0] * positions.rank, x.rank, number)
            here = op.builder.slice(positions, starts, [*positions.shape[:-1], number + 1])
            chosen = compare("eq", indices, op.builder.reshape(here, positions.shape[:-1]))
            shares.append(window.spread(where(chosen, op.wide(gradient), 0), tap, x.shape))
        return functools.reduce(Value.__add__, shares)

    return handler


def _average(
    count: int,
    op: Call,
    source: isa.Shape,
    result: isa.Shape,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[_Window, Value]:
    window = _Window(count, source, result, kernel_size, stride, padding)
    return window, window.divisor(op, count_include_pad, divisor_override)


def _average_pool(count: int) -> Handler:
    def handler(op: Call, x: Value, *options: Any) -> Value:
        window, divisor = _average(count, op, x.shape, op.shape, *options)
        return window.pool("add", op.wide(x)) / divisor

    return handler


def _average_pool_backward(count: int) -> Handler:
    def handler(op: Call, gradient: Value, x: Value, *options: Any) -> Value:
        window, divisor = _average(count, op, x.shape, gradient.shape, *options)
        last, ones = [taps - 1 for taps in window.sizes], (1,) * x.rank
        room = [size + reach for size, reach in zip(x.shape, last)]
        shares = window.spread(op.wide(gradient) / divisor, last, room)
        return op.builder.apply(isa.Pool(window.sizes, ones, ones, "add"), shares)

    return handler


def _adaptive_windows(size: int, count: int) -> np.ndarray:
    """For each of `count` windows, its positions; a shorter window is filled up with -1."""
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    positions = starts[:, None] + np.arange((ends - starts).max())
    return np.where(positions < ends[:, None], positions, -1).astype(np.int32)


def _window_sums(x: Value, axis: int, windows: np.ndarray) -> Value:
    """Sums the elements that each row of `windows` names; -1 names a zero."""
    builder, table = x.builder, move_axes(x, [axis], 0)
    found = builder.apply(isa.Gather(0), table, builder.constant(windows))
    return move_axes(builder.reduce("add", found, [1]), [0], axis)


def _lengths(x: Value, axis: int, windows: np.ndarray) -> Value:
    lengths = (windows >= 0).sum(1).astype(np.float32)
    return x.builder.constant(lengths.reshape(replaced([1] * x.rank, axis, -1)))


def _adaptive_average_pool(op: Call, x: Value, output_size: Sizes) -> Value:
    x, ones = op.wide(x), (1,) * x.rank
    if 0 in op.shape:
        return op.cast(0)
    if not any(size % count for size, count in zip(x.shape, op.shape)):
        taps = tuple(size // count for size, count in zip(x.shape, op.shape))
        return op.builder.apply(isa.Pool(taps, taps, ones, "add"), x) / math.prod(taps)
    for axis in range(x.rank - len(output_size), x.rank):
        windows = _adaptive_windows(x.shape[axis], op.shape[axis])
        x = _window_sums(x, axis, windows) / _lengths(x, axis, windows)
    return x


def _adaptive_average_pool_backward(op: Call, gradient: Value, x: Value) -> Value:
    shares = op.wide(gradient)
    if not gradient.spec.size:
        return op.cast(0)
    for axis, (size, count) in enumerate(zip(x.shape, gradient.shape)):
        if size != count:
            windows = _adaptive_windows(size, count)
            # The windows that hold each position are those of the pooling the other way round.
            holders = _adaptive_windows(count, size)
            shares = _window_sums(shares / _lengths(x, axis, windows), axis, holders)
    return shares


def _adaptive_max_pool(op: Call, x: Value, output_size: Sizes) -> tuple[Value, Value]:
    builder, count = op.builder, len(output_size)
    plane, positions = x.shape[-count:], np.zeros((1, 1), np.int32)
    for size, parts in zip(plane, output_size):
        windows = _adaptive_windows(size, parts)
        windows = np.where(windows < 0, windows[:, :1], windows)
        joined = positions[:, None, :, None] * size + windows[None, :, None, :]
        positions = joined.reshape(len(positions) * parts, -1)
    flat = builder.reshape(x, [*x.shape[:-count], math.prod(plane)])
    table, last = move_axes(flat, [flat.rank - 1], 0), [flat.rank]
    taps = builder.apply(isa.Gather(0), table, indices := builder.constant(positions))
    taps = move_axes(taps, [0, 1], taps.rank)
    best = builder.reduce("max", taps, last, keepdims=True)
    return best, builder.reduce("min", where(matches(taps, best), indices, math.prod(plane)), last)


def _adaptive_max_pool_backward(count: int) -> Handler:
    def handler(op: Call, gradient: Value, x: Value, indices: Value) -> Value:
        builder, batch = op.builder, x.shape[:-count]
        zeros = builder.broadcast(op.cast(0), [*batch, math.prod(x.shape[-count:])])
        return builder.apply(isa.Scatter(len(batch), "add"), zeros, indices, gradient)

    return handler


HANDLERS: dict[str, Handler] = {
    name.format(count): handler
    for count in (2, 3)
    for name, handler in {
        "max_pool{}d_with_indices": _max_pool(count),
        "max_pool{}d_with_indices_backward": _max_pool_backward(count),
        "avg_pool{}d": _average_pool(count),
        "avg_pool{}d_backward": _average_pool_backward(count),
        "_adaptive_avg_pool{}d": _adaptive_average_pool,
        "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_backward,
        "adaptive_max_pool{}d": _adaptive_max_pool,
        "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward(count),
    }.items()
}
