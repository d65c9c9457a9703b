"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from frontends.onnx.definition import Ints
from frontends.onnx.errors import require
from frontends.onnx.ops.common import one_of


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.dilations)]


def share_padding(totals: Sequence[int], auto_pad: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The amounts before and after; only SAME_UPPER puts an odd element after."""
    halves = tuple(total // 2 for total in totals)
    rests = tuple(total - half for total, half in zip(totals, halves))
    return (halves, rests) if auto_pad == "SAME_UPPER" else (rests, halves)


def make_window(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Window:
    spatial = len(sizes)
    steps = [tuple(given or [1] * spatial) for given in (kernel_shape, strides, dilations)]
    fits = spatial > 0 and all(len(given) == spatial and min(given) > 0 for given in steps)
    pads = pads if pads and auto_pad in ("", "NOTSET") else [0] * 2 * spatial
    cause = f"its kernel, strides, dilations or pads do not fit {spatial} spatial axes"
    require(fits and len(pads) == 2 * spatial, cause)
    low, high = tuple(pads[:spatial]), tuple(pads[spatial:])
    one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad.startswith("SAME"):
        totals = [
            max((size - 1) // stride * stride + (taps - 1) * gap + 1 - size, 0)
            for size, taps, stride, gap in zip(sizes, *steps)
        ]
        low, high = share_padding(totals, auto_pad)
    return Window(steps[0], steps[1], steps[2], low, high)
