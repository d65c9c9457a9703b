"""Ops that rearrange elements."""

import itertools
import math

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import NotConstant, check_shape, check_table, require
from frontends.onnx.ops.common import (
    axes_in,
    axis_in,
    cut,
    one_of,
    pad_axis,
    pick,
    positions,
    reshape,
    reverse,
    take_known,
)
from frontends.onnx.ops.positions import sampled
from frontends.onnx.tensors import Tensor
from frontends.refusals import Unsupported
from frontends.tensor_ops import take, where

ops = Family("Layout")


@ops.define("Reshape")
def reshape_(node: Node, x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    cause = f"it cannot reshape {list(x.shape)} to {shape}"
    require(allowzero or 0 not in shape[x.rank :], cause)
    sizes = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)]
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)):
        sizes[sizes.index(-1)] = x.spec.size // rest
    require(math.prod(sizes) == x.spec.size and min(sizes, default=0) >= 0, cause)
    return reshape(x, *sizes)


@ops.define("Flatten")
def flatten(node: Node, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else axis_in(x.rank, axis)
    return reshape(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@ops.define("Squeeze")
def squeeze(node: Node, x: Value, axes: Ints | None = None) -> Value:
    units = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = axes_in(x.rank, axes) if axes else units
    require(set(dropped) <= set(units), f"it cannot squeeze axes {axes} of {list(x.shape)}")
    return reshape(x, *(size for axis, size in enumerate(x.shape) if axis not in dropped))


@ops.define("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Ints) -> Value:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    new = axes_in(rank, axes)
    return reshape(x, *[1 if axis in new else next(sizes) for axis in range(rank)])


@ops.define("Transpose")
def transpose(node: Node, x: Value, *, perm: Ints | None = None) -> Value:
    return node.b.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@ops.define("Expand")
def expand(node: Node, x: Value, shape: Ints) -> Value:
    check_shape(shape)
    pairs = itertools.zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)
    return node.b.broadcast(x, [have if want == 1 else want for have, want in pairs][::-1])


@ops.define("Tile")
def tile(node: Node, x: Value, repeats: Ints) -> Value:
    require(len(repeats) == x.rank, f"it has {len(repeats)} repeats for {x.rank} axes")
    spaced = reshape(x, *(n for size in x.shape for n in (1, size)))
    spread = node.b.broadcast(spaced, [n for pair in zip(repeats, x.shape) for n in pair])
    return reshape(spread, *(times * size for times, size in zip(repeats, x.shape)))


@ops.define("Concat")
def concat(node: Node, *parts: Value, axis: int) -> Value:
    parts = tuple(part for part in parts if part.shape != (0,)) or parts
    return node.b.concat(parts, axis_in(parts[0].rank, axis))


def split_into(x: Value, axis: int, sizes: Ints) -> list[Value]:
    fits = sum(sizes) == x.shape[axis] and min(sizes, default=0) >= 0
    require(fits, f"it cannot split {x.shape[axis]} elements into {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [cut(x, axis, start, limit) for start, limit in bounds]


@ops.define("Split")
def split_(
    node: Node, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Value, ...]:
    axis, count = axis_in(x.rank, axis), len(node.proto.output)
    if not split:
        size = x.shape[axis]
        chunk = -(-size // count) if num_outputs else size // count
        split = [min(chunk, max(size - index * chunk, 0)) for index in range(count)]
    require(len(split) == count, f"it has {count} outputs for {len(split)} parts")
    return tuple(split_into(x, axis, split))


@ops.define("Slice", note="a fed start needs an end at a fixed distance, and steps above 0")
def slice_(
    node: Node,
    x: Value,
    starts: Tensor | Ints,
    ends: Tensor | Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    bounds = _slice_bounds(
        node, *(Tensor.of(n) if isinstance(n, list) else n for n in (starts, ends))
    )
    axes = axes_in(x.rank, range(len(bounds)) if axes is None else axes)
    for axis, (start, end), step in zip(axes, bounds, steps or [1] * len(axes), strict=True):
        require(step != 0, "a step is 0")
        if isinstance(start, Value):
            x = _window(node, x, axis, start, end, step)
            continue
        size = x.shape[axis]
        # Unlike Python, ONNX moves a start that lies before the axis to its first element.
        kept = range(size)[max(start, -size) : end : step]
        rising = kept if step > 0 else kept[::-1]
        x = cut(x, axis, *((rising[0], rising[-1] + 1, min(rising.step, size)) if kept else (0, 0)))
        x = x if step > 0 else reverse(x, axis)
    return x


def _slice_bounds(node: Node, starts: Tensor, ends: Tensor) -> list[tuple[int | Value, int]]:
    """For each axis, a start and an end; or a start that is fed, and the distance to the end."""
    b = node.b
    try:
        first, last = b.known(starts, "its input starts"), b.known(ends, "its input ends")
        return list(zip(first.ravel().tolist(), last.ravel().tolist(), strict=True))
    except NotConstant:
        if ends.constant is not None:
            raise
        fed = reshape(b.value(starts), math.prod(starts.shape))
        first, last = sampled(fed, b.value(ends))
        if np.ptp(last - first, axis=0).any():
            raise
    return [
        (pick(fed, 0, at), end - start) if np.ptp(first[:, at]) else (start, end)
        for at, (start, end) in enumerate(zip(first[0].tolist(), last[0].tolist()))
    ]


def _window(node: Node, x: Value, axis: int, start: Value, width: int, step: int) -> Value:
    b, size = node.b, x.shape[axis]
    if step < 0 or not 0 < width <= size:
        raise Unsupported(
            f"it takes {width} of {size} elements at a fed position, by steps of {step}"
        )
    from_end = b.map("lt", start, 0)
    # Counted from the end, a window that reaches 0 is empty.
    outside = where(from_end, b.map("ge", start, -width), b.map("gt", start, size - width))
    cause = f"its window of {width} leaves the axis of {size}, which would change its shape"
    b.fail_if(b.map("or", outside, b.map("lt", start, -size)), cause, "Feed a position inside it")
    first = where(from_end, start + size, start)
    return take(x, first + b.constant(np.arange(0, width, step, dtype=np.int32)), axis)


@ops.define("Pad")
def pad(
    node: Node,
    x: Value,
    pads: Ints,
    fill: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    b, axes = node.b, axes_in(x.rank, range(x.rank) if axes is None else axes)
    require(len(pads) == 2 * len(axes), f"it has {len(pads)} pads for {len(axes)} axes")
    amounts = dict(zip(axes, zip(pads, pads[len(axes) :])))
    low, high = ([amounts.get(axis, (0, 0))[side] for axis in range(x.rank)] for side in (0, 1))
    if one_of("mode", mode, "constant", "edge", "reflect", "wrap") != "constant":
        for axis in axes:
            x = _pad_from_itself(x, axis, low[axis], high[axis], mode)
        return x
    if fill is None or fill.constant is not None:
        return b.pad(
            x, low, high, value=value if fill is None else np.asarray(fill.constant).item()
        )
    inside = b.pad(b.broadcast(b.scalar(1, "bool"), x.shape), low, high)
    return where(inside, b.pad(x, low, high), reshape(fill))


def _pad_from_itself(x: Value, axis: int, low: int, high: int, mode: str) -> Value:
    x = pad_axis(x, axis, min(low, 0), min(high, 0))
    size, low, high = x.shape[axis], max(low, 0), max(high, 0)
    if not low and not high:
        return x
    if mode == "reflect" and max(low, high) < size:
        before = reverse(cut(x, axis, 1, low + 1), axis)
        after = reverse(cut(x, axis, size - 1 - high, size - 1), axis)
    else:
        check_table(low + size + high)
        sources = np.pad(np.arange(size), (low, high), mode)  # pyright: ignore
        before, after = (
            take_known(x, part, axis) for part in (sources[:low], sources[low + size :])
        )
    return x.builder.concat([before, x, after], axis)


@ops.define("DepthToSpace")
def depth_to_space(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, height, width = x.shape
    side, channels = blocksize, depth // blocksize**2
    if one_of("mode", mode, "DCR", "CRD") == "DCR":
        blocks, perm = reshape(x, batch, side, side, channels, height, width), (0, 3, 4, 1, 5, 2)
    else:
        blocks, perm = reshape(x, batch, channels, side, side, height, width), (0, 1, 4, 2, 5, 3)
    return reshape(node.b.transpose(blocks, perm), batch, channels, height * side, width * side)


@ops.define("SpaceToDepth")
def space_to_depth(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    side, rows, columns = blocksize, height // blocksize, width // blocksize
    blocks = reshape(x, batch, channels, rows, side, columns, side)
    perm = (0, 3, 5, 1, 2, 4) if one_of("mode", mode, "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(node.b.transpose(blocks, perm), batch, channels * side**2, rows, columns)


@ops.define("Trilu")
def triangle(node: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = positions(x, axis_in(x.rank, -1)) - positions(x, axis_in(x.rank, -2))
    return where(node.b.map("ge" if upper else "le", diagonal, reshape(k) if k else 0), x, 0)


@ops.define("Col2Im")
def columns_to_image(
    node: Node,
    x: Value,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    b, spatial = node.b, len(image_shape)
    pads, ones = pads or [0] * 2 * spatial, [1] * spatial
    padded = [size + low + high for size, low, high in zip(image_shape, pads, pads[spatial:])]
    check_table(*padded)
    check_table(*padded, *block_shape)
    windows = isa.Patches(tuple(block_shape), tuple(strides or ones), tuple(dilations or ones))
    pixels = np.arange(math.prod(image_shape), dtype=np.int32).reshape(image_shape)
    pixels = np.pad(pixels, list(zip(pads, pads[spatial:])), constant_values=-1)
    targets = isa.evaluate(windows, [pixels], windows.infer(isa.spec_of_array(pixels)))
    taps, (batch, depth, blocks) = math.prod(block_shape), x.shape
    updates = b.transpose(reshape(x, batch, depth // taps, taps, blocks), (3, 2, 0, 1))
    blank = b.broadcast(b.scalar(0, x.dtype), (math.prod(image_shape), batch, depth // taps))
    image = b.apply(isa.Scatter(0, "add"), blank, b.constant(targets.reshape(-1, taps)), updates)
    return reshape(b.transpose(image, (1, 2, 0)), batch, depth // taps, *image_shape)
