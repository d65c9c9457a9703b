"""Pooling over windows, and over whole images."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import check_table
from frontends.onnx.ops.common import mean, p_th_power, p_th_root, positions, reshape, total
from frontends.onnx.ops.windows import Window, make_window
from frontends.refusals import Unsupported
from frontends.tensor_ops import where

ops = Family("Pooling")


def _rounded_up(x: Value, window: Window, ceil_mode: int) -> Window:
    """Pads the end for a last, partial window, unless that would start in the padding."""
    if not ceil_mode:
        return window
    highs = []
    for size, span, stride, low, high in zip(
        x.shape[2:], window.spans, window.strides, window.low, window.high
    ):
        last = -((span - low - size - high) // stride) * stride
        last -= stride if last >= low + size else 0
        highs.append(last + span - low - size)
    return replace(window, high=tuple(highs))


def _padded(x: Value, window: Window, value: float) -> Value:
    return x.builder.pad(x, [0, 0, *window.low], [0, 0, *window.high], value=value)


def _steps(window: Window) -> tuple[isa.Shape, isa.Shape, isa.Shape]:
    return (1, 1, *window.taps), (1, 1, *window.strides), (1, 1, *window.dilations)


def _pool(x: Value, window: Window, combine: isa.Combine) -> Value:
    padded = _padded(x, window, isa.identity(combine, x.dtype))
    return x.builder.apply(isa.Pool(*_steps(window), combine), padded)


@ops.define("MaxPool")
def max_pool(
    node: Node, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> tuple[Value, Value | None]:
    b, sizes = node.b, x.shape[2:]
    window = _rounded_up(x, make_window(sizes, **geometry), ceil_mode)
    largest = _pool(x, window, "max")
    if not node.wants(1):
        return largest, None
    pixels, patches = math.prod(sizes), isa.Patches(*_steps(window))
    places = b.apply(patches, _padded(reshape(b.iota([pixels], 0), 1, 1, *sizes), window, pixels))
    values = b.apply(patches, _padded(x, window, 0))
    hit = b.map("eq", values, reshape(largest, *largest.shape, 1))
    hit = b.map("or", hit, b.map("ne", values, values))
    place = b.reduce("min", where(hit, places, pixels), [x.rank])
    if storage_order:
        terms = [
            b.map("rem", place / math.prod(sizes[axis + 1 :]), size) * math.prod(sizes[:axis])
            for axis, size in enumerate(sizes)
        ]
        place = sum(terms[1:], terms[0])
    return largest, place + (positions(x, 0) * x.shape[1] + positions(x, 1)) * pixels


@ops.define(
    "AveragePool",
    in_float32=True,
    note="not with dilations, ceil_mode and count_include_pad all at once",
)
def average_pool(
    node: Node, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Value:
    window = make_window(x.shape[2:], **geometry)
    rounded = _rounded_up(x, window, ceil_mode)
    overhangs = any(map(int.__gt__, rounded.high, window.high))
    if overhangs and count_include_pad and max(window.dilations) > 1:
        cause = "onnx and onnxruntime disagree on the size of a dilated window that passes the edge"
        raise Unsupported(cause, "Set count_include_pad or ceil_mode to 0")
    sums = _pool(x, rounded, "add")
    counts = []
    for axis, (size, outputs) in enumerate(zip(x.shape[2:], sums.shape[2:])):
        check_table(outputs, window.taps[axis])
        low, high = window.low[axis], window.high[axis]
        starts = np.arange(outputs)[:, None] * window.strides[axis] - low
        taps = starts + np.arange(window.taps[axis]) * window.dilations[axis]
        # What ceil_mode adds never counts, even where the declared padding does.
        first, limit = (-low, size + high) if count_include_pad else (0, size)
        count = ((taps >= first) & (taps < limit)).sum(1)
        counts.append(count[:1] if (count == count[0]).all() else count)
    check_table(*map(len, counts))
    return sums / node.b.constant(functools.reduce(np.multiply.outer, counts).astype(np.float32))


@ops.define("LpPool", in_float32=True)
def lp_pool(node: Node, x: Value, *, ceil_mode: int = 0, p: int = 2, **geometry: Any) -> Value:
    window = _rounded_up(x, make_window(x.shape[2:], **geometry), ceil_mode)
    return p_th_root(_pool(p_th_power(x, p), window, "add"), p)


@ops.define("GlobalAveragePool", in_float32=True)
def global_average_pool(node: Node, x: Value) -> Value:
    return mean(x, range(2, x.rank))


@ops.define("GlobalMaxPool")
def global_max_pool(node: Node, x: Value) -> Value:
    return node.b.reduce("max", x, range(2, x.rank), keepdims=True)


@ops.define("GlobalLpPool", in_float32=True)
def global_lp_pool(node: Node, x: Value, *, p: int = 2) -> Value:
    return p_th_root(total(p_th_power(x, p), range(2, x.rank)), p)


@ops.define("MaxUnpool")
def max_unpool(
    node: Node, x: Value, indices: Value, output_shape: Ints | None = None, **geometry: Any
) -> Value:
    b, window = node.b, make_window(x.shape[2:], **geometry)
    steps = zip(x.shape[2:], window.strides, window.taps, window.low, window.high)
    sizes = [(size - 1) * stride + taps - low - high for size, stride, taps, low, high in steps]
    shape = output_shape or [*x.shape[:2], *sizes]
    blank = b.broadcast(b.scalar(0, x.dtype), [math.prod(shape)])
    return b.reshape(b.apply(isa.Scatter(0, "set"), blank, indices, x), shape)
