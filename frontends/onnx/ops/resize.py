"""Resizing, one axis at a time, with sample positions and weights worked out at compile time."""

import math
import string
from dataclasses import dataclass
from typing import Any

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import check_table, require
from frontends.onnx.ops.common import along, axes_in, one_of, take_known
from frontends.refusals import Unsupported
from frontends.tensor_ops import where

ops = Family("Resizing")


@dataclass(frozen=True)
class Axis:
    size: int
    outputs: int
    scale: float
    region: tuple[float, float]

    def sources(self, mode: str) -> np.ndarray:
        """Where each output lies among the inputs."""
        x = np.arange(self.outputs, dtype=np.float64)
        centred = (x + 0.5) / self.scale - 0.5
        fractions = x / max(self.outputs - 1, 1)
        start, end = self.region
        cropped = start + (end - start) * (fractions if self.outputs > 1 else x + 0.5)
        formulas = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (self.size - self.outputs / self.scale) / 2,
            "pytorch_half_pixel": centred if self.outputs > 1 else x,
            "tf_half_pixel_for_nn": centred + 0.5,
            "align_corners": fractions * (self.size - 1),
            "asymmetric": x / self.scale,
            "tf_crop_and_resize": cropped * (self.size - 1),
        }
        # Rounding keeps a position that is whole, or a half, from falling just short of it.
        return formulas[one_of("coordinate_transformation_mode", mode, *formulas)].round(9)


@dataclass(frozen=True)
class Sampler:
    """The attributes of Resize that say how to sample."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0.0

    def resample(self, x: Value, index: int, axis: Axis) -> Value:
        check_table(axis.outputs, 8)
        sources = axis.sources(self.coordinate_transformation_mode)
        if np.array_equal(sources, np.arange(axis.size)):
            return x
        if one_of("mode", self.mode, "nearest", "linear", "cubic") == "nearest":
            return take_known(x, self._nearest(sources).clip(0, axis.size - 1).astype(int), index)
        if x.dtype not in isa.FLOATS:
            raise Unsupported(f"ONNX does not say how to round {self.mode} samples of integers")
        taps, weights = self._weights(sources, axis)
        out = string.ascii_uppercase[: x.rank]
        equation = f"{out[: index + 1]}t{out[index + 1 :]},{out[index]}t->{out}"
        samples = take_known(x, taps.clip(0, axis.size - 1), index)
        return x.builder.contract(equation, samples, x.builder.constant(weights.astype(np.float32)))

    def extrapolate(self, y: Value, index: int, axis: Axis) -> Value:
        if self.coordinate_transformation_mode != "tf_crop_and_resize":
            return y
        sources = axis.sources(self.coordinate_transformation_mode)
        outside = (sources < 0) | (sources > axis.size - 1)
        if not outside.any():
            return y
        return where(along(y.builder.constant(outside), index, y.rank), self.extrapolation_value, y)

    def _nearest(self, sources: np.ndarray) -> np.ndarray:
        rounded = {
            "round_prefer_floor": np.ceil(sources - 0.5),
            "round_prefer_ceil": np.floor(sources + 0.5),
            "floor": np.floor(sources),
            "ceil": np.ceil(sources),
        }
        return rounded[one_of("nearest_mode", self.nearest_mode, *rounded)]

    def _weights(self, sources: np.ndarray, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
        squeeze = min(axis.scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        check_table(axis.outputs, 2 * reach)
        taps = np.floor(sources).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
        distance, a = np.abs(taps - sources[:, None]) * squeeze, self.cubic_coeff_a
        if self.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            near, far = cubic_weight(distance, a, True), cubic_weight(distance, a, False)
            weights = np.select([distance <= 1, distance < 2], [near, far])
        if self.exclude_outside:
            weights = weights * ((taps >= 0) & (taps < axis.size))
        sums = weights.sum(1, keepdims=True)
        return taps, weights / np.where(sums == 0, 1, sums)


def cubic_weight(distance: Any, a: float, near: bool) -> Any:
    """Keys' kernel at a distance below 1 (`near`), or between 1 and 2."""
    if near:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a


def _apply(x: Value, axes: dict[int, Axis], sampler: Sampler) -> Value:
    # Axes that shrink go first, so that less is sampled.
    for index, axis in sorted(axes.items(), key=lambda entry: entry[1].scale):
        x = sampler.resample(x, index, axis)
    for index, axis in axes.items():
        x = sampler.extrapolate(x, index, axis)
    return x


def _scaled(size: int, scale: float, region: tuple[float, float] = (0, 1)) -> Axis:
    require(0 < scale < math.inf, f"a scale is {scale}")
    # Exporters round the scale to float32 and expect the product to round the same way.
    return Axis(size, int(np.float32(size) * np.float32(scale)), float(scale), region)


@ops.define("Upsample", in_float32=True)
def upsample(node: Node, x: Value, scales: np.ndarray, *, mode: str = "nearest") -> Value:
    axes = [_scaled(size, scale) for size, scale in zip(x.shape, scales, strict=True)]
    for index, axis in enumerate(axes):
        sampler = Sampler(mode, "asymmetric", "floor" if axis.scale >= 1 else "ceil")
        x = sampler.resample(x, index, axis)
    return x


@ops.define("Resize", in_float32=True, note="integers only with mode nearest")
def resize(
    node: Node,
    x: Value,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: Ints | None = None,
    *,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **sampling: Any,
) -> Value:
    if node.opset < 11:
        return upsample(node, x, np.asarray(roi), **sampling)
    axes = axes_in(x.rank, axes or range(x.rank))
    before = [x.shape[axis] for axis in axes]
    given = sizes or ([] if scales is None else scales.tolist())
    require(len(given) == len(axes), f"it needs one scale or size for each of {len(axes)} axes")
    regions = [(0.0, 1.0)] * len(axes)
    if sampling.get("coordinate_transformation_mode") == "tf_crop_and_resize" and roi is not None:
        regions = list(zip(*roi.reshape(2, len(axes)).tolist()))
    if not sizes:
        plans = list(map(_scaled, before, given, regions))
        return _apply(x, dict(zip(axes, plans)), Sampler(**sampling))
    ratios = [after / size for after, size in zip(sizes, before)]
    policy = keep_aspect_ratio_policy
    if one_of("policy", policy, "stretch", "not_larger", "not_smaller") != "stretch":
        ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        sizes = [int(ratios[0] * size + 0.5) for size in before]
    return _apply(
        x, dict(zip(axes, map(Axis, before, sizes, ratios, regions))), Sampler(**sampling)
    )
