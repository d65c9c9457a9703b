"""Convolutions. Each is built channel-last; a later pass cancels the transposes between them."""

from typing import Any

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import require
from frontends.onnx.ops.common import channels_first, channels_last, reshape, reverse
from frontends.onnx.ops.windows import Window, make_window, share_padding

ops = Family("Convolution")


def _convolve(x: Value, w: Value, bias: Value | None, window: Window, gaps: Ints) -> Value:
    """x[N, C, *S] with w[*R, G, C / G, K], and `gaps` zeros between the elements of x."""
    b, (groups, channels, features) = x.builder, w.shape[-3:]
    image = reshape(channels_last(x), x.shape[0], *x.shape[2:], groups, channels)
    image = b.pad(image, [0, *window.low, 0, 0], [0, *window.high, 0, 0], [0, *gaps, 0, 0])
    y = b.apply(isa.Conv(window.strides, window.dilations), image, w)
    if bias:
        require(bias.shape == (groups * features,), f"its bias has the shape {list(bias.shape)}")
        y = y + reshape(bias, groups, features)
    return channels_first(reshape(y, *y.shape[:-2], groups * features))


def _misfit(x: Value, w: Value, group: int) -> str:
    return f"weights {list(w.shape)} in {group} group(s) do not fit an input {list(x.shape)}"


@ops.define("Conv")
def conv(
    node: Node,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> Value:
    fits = x.rank == w.rank > 2 and group > 0 and x.shape[1] == w.shape[1] * group
    require(fits and w.shape[0] % group == 0, _misfit(x, w, group))
    require(
        kernel_shape in (None, list(w.shape[2:])), "its kernel_shape is not that of its weights"
    )
    window = make_window(x.shape[2:], w.shape[2:], **geometry)
    grouped = reshape(w, group, w.shape[0] // group, *w.shape[1:])
    w = node.b.transpose(grouped, [*range(3, grouped.rank), 0, 2, 1])
    return _convolve(x, w, bias, window, [0] * (x.rank - 2))


@ops.define("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    **geometry: Any,
) -> Value:
    fits = x.rank == w.rank > 2 and group > 0 and x.shape[1] == w.shape[0]
    require(fits and w.shape[0] % group == 0, _misfit(x, w, group))
    require(
        kernel_shape in (None, list(w.shape[2:])), "its kernel_shape is not that of its weights"
    )
    sizes, auto_pad = x.shape[2:], geometry.get("auto_pad", "NOTSET")
    window = make_window(sizes, w.shape[2:], **geometry)
    low, high, extra = window.low, window.high, output_padding or [0] * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [size * stride for size, stride in zip(sizes, window.strides)]
        steps = zip(sizes, window.strides, window.spans, extra, wanted[-len(sizes) :], strict=True)
        totals = [
            stride * (size - 1) + span + more - want for size, stride, span, more, want in steps
        ]
        low, high = share_padding([max(total, 0) for total in totals], auto_pad)
        # An output longer than the taps reach grows at its end.
        extra = [more - min(total, 0) for more, total in zip(extra, totals)]
    full = Window(
        window.taps,
        (1,) * len(sizes),
        window.dilations,
        tuple(span - 1 - crop for span, crop in zip(window.spans, low)),
        tuple(span - 1 - crop + more for span, crop, more in zip(window.spans, high, extra)),
    )
    grouped = reshape(w, group, w.shape[0] // group, *w.shape[1:])
    w = reverse(node.b.transpose(grouped, [*range(3, grouped.rank), 0, 1, 2]), *range(len(sizes)))
    return _convolve(x, w, bias, full, [stride - 1 for stride in window.strides])
