"""Sampling an image at positions that are known only at run time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import check_table, require
from frontends.onnx.ops.common import (
    channels_first,
    channels_last,
    clamp,
    one_of,
    pick,
    reshape,
    unsqueeze,
)
from frontends.onnx.ops.resize import cubic_weight
from frontends.onnx.ops.windows import make_window
from frontends.refusals import Unsupported
from frontends.tensor_ops import where

ops = Family("Sampling")
# Along one axis: whole-numbered positions as floats, each with its weight.
Taps = list[tuple[Value, Value | None]]


def _taps(position: Value, mode: str) -> Taps:
    b = position.builder
    if mode == "nearest":
        return [(b.map("round", position), None)]
    below = b.map("floor", position)
    part = position - below
    if mode == "linear":
        return [(below, 1 - part), (below + 1, part)]
    distances = {-1: part + 1, 0: part, 1: 1 - part, 2: 2 - part}
    return [(below + step, cubic_weight(d, -0.75, step in (0, 1))) for step, d in distances.items()]


def _samples(table: Value, batch: int, sizes: Sequence[int], axes: Sequence[Taps]) -> list[Value]:
    """The weighted neighbours of each point, from table[*B, prod(sizes), C]; zeros outside."""
    b, terms = table.builder, []
    for corner in itertools.product(*axes):
        flat, inside, weight = b.scalar(0, "int32"), b.scalar(1, "bool"), b.scalar(1, "float32")
        for (position, part), size in zip(corner, sizes):
            index = b.convert(position, "int32")
            inside = b.map("and", inside, b.map("lt", b.apply(isa.Bitcast("uint32"), index), size))
            flat, weight = flat * size + index, weight * part if part else weight
        rows = b.apply(isa.Gather(batch), table, where(inside, flat, -1))
        terms.append(
            b.convert(rows, "float32") * unsqueeze(weight, weight.rank) if weight.rank else rows
        )
    return terms


def _reflected(position: Value, low: float, high: float) -> Value:
    b, span = position.builder, high - low
    if not span:
        return position * 0
    turned = b.map("rem", b.map("abs", position - low), 2 * span)
    return b.map("min", turned, 2 * span - turned) + low


@ops.define("GridSample", in_float32=True)
def grid_sample(
    node: Node,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    sizes = x.shape[2:]
    mode = one_of("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    require(
        grid.shape[-1] == len(sizes), f"a grid {list(grid.shape)} cannot sample {list(x.shape)}"
    )
    if len(sizes) > 3:
        raise Unsupported("it samples more than 3 spatial axes")
    margin = 0 if align_corners else 0.5

    def kept_inside(position: Value, size: int) -> Value:
        if padding_mode == "reflection":
            position = _reflected(position, -margin, size - 1 + margin)
        return position if padding_mode == "zeros" else clamp(position, 0, size - 1)

    axes = []
    for axis, size in enumerate(sizes):
        unit = pick(grid, grid.rank - 1, len(sizes) - 1 - axis) + 1
        position = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode == "cubic":
            axes.append([(kept_inside(tap, size), part) for tap, part in _taps(position, mode)])
        else:
            axes.append(_taps(kept_inside(position, size), mode))
    table = reshape(channels_last(x), x.shape[0], math.prod(sizes), x.shape[1])
    first, *others = _samples(table, 1, sizes, axes)
    return channels_first(sum(others, first))


@ops.define("RoiAlign", in_float32=True, note="sampling_ratio above 0")
def roi_align(
    node: Node,
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    if sampling_ratio <= 0:
        raise Unsupported("with a sampling_ratio of 0 the number of samples depends on the boxes")
    b, (batch, channels, *sizes) = node.b, x.shape
    centred = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = reshape(rois * spatial_scale - (0.5 if centred else 0), rois.shape[0], 4, 1, 1, 1, 1)
    # Points have the axes [box, row, column, sample's row, sample's column].
    axes: list[Taps] = [[(b.convert(reshape(images, rois.shape[0], 1, 1, 1, 1), "float32"), None)]]
    for axis, (size, bins) in enumerate(zip(sizes, (output_height, output_width))):
        check_table(bins, sampling_ratio)
        start = pick(corners, 1, 1 - axis)
        length = pick(corners, 1, 3 - axis) - start
        spots = np.arange(bins)[:, None] + (np.arange(sampling_ratio) + 0.5) / sampling_ratio
        spots = np.expand_dims(spots / bins, (0, 2 - axis, 4 - axis)).astype(np.float32)
        position = start + (length if centred else b.map("max", length, 1)) * b.constant(spots)
        near = b.map("and", b.map("ge", position, -1), b.map("le", position, size))
        axes.append(_taps(where(near, clamp(position, 0, size - 1), -2), "linear"))
    table = reshape(channels_last(x), batch * math.prod(sizes), channels)
    first, *others = _samples(table, 0, [batch, *sizes], axes)
    if one_of("mode", mode, "avg", "max") == "avg":
        return channels_first(b.reduce("add", sum(others, first), [3, 4]) / sampling_ratio**2)
    for other in others:
        first = b.map("max", first, other)
    return channels_first(b.reduce("max", first, [3, 4]))


@ops.define("DeformConv", in_float32=True, note="2 spatial axes")
def deformable_conv(
    node: Node,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> Value:
    if x.rank != 4:
        raise Unsupported(f"it has {x.rank - 2} spatial axes, not 2")
    b, (batch, channels, *sizes), outputs = node.b, x.shape, offsets.shape[2:]
    window = make_window(sizes, w.shape[2:], **geometry)
    # Points have the axes [image, offset group, tap's row, tap's column, row, column].
    points = (batch, offset_group, *window.taps, *outputs)
    offsets = reshape(offsets, *points[:4], 2, *outputs)
    axes = []
    for axis in range(2):
        taps = np.arange(window.taps[axis])[:, None] * window.dilations[axis]
        spots = taps + np.arange(outputs[axis]) * window.strides[axis] - window.low[axis]
        spots = np.expand_dims(spots, (1 - axis, 3 - axis)).astype(np.float32)
        axes.append(_taps(pick(offsets, 4, axis) + b.constant(spots), "linear"))
    table = reshape(x, batch, offset_group, channels // offset_group, math.prod(sizes))
    first, *others = _samples(b.transpose(table, (0, 1, 3, 2)), 2, sizes, axes)
    samples = sum(others, first) * (reshape(mask, *points, 1) if mask else 1)
    samples = b.transpose(samples, (0, 1, 6, 2, 3, 4, 5))
    samples = reshape(samples, batch, group, channels // group, *points[2:])
    y = b.contract(
        "ngcrshw,gkcrs->ngkhw", samples, reshape(w, group, w.shape[0] // group, *w.shape[1:])
    )
    y = reshape(y, batch, w.shape[0], *outputs)
    return y + reshape(bias, w.shape[0], 1, 1) if bias else y
