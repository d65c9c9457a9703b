"""16-bit floats for mixed precision. A PE holds them as their bits, in uint16."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from wafer_model.isa.elementwise import Elementwise
from wafer_model.isa.operation import Count, Extents, Tile, ceil_div, volume
from wafer_model.isa.tensor import TensorSpec
from wafer_model.target import Target

Half = Literal["fp16", "bfloat16", "cbfloat16", "cbfloat16-31"]
HALVES: tuple[Half, ...] = ("fp16", "bfloat16", "cbfloat16")
_NATIVE = {"fp16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# cbfloat16 has 6 exponent and 9 mantissa bits, and writes 6.0 as 0x5900. Subnormals, infinities and
# rounding are assumed to be as in IEEE 754. Format 1 artifacts were made with a bias of 31.
_BIASES = {"cbfloat16": 42, "cbfloat16-31": 31}
FORMAT_1_HALVES = {"cbfloat16": "cbfloat16-31"}
_DROPPED_BITS, _INFINITY = 14, 0x7E00


def _scales(half: Half) -> tuple[int, float]:
    """What float32's exponent field has more, and the step between subnormals."""
    return (127 - _BIASES[half]) << 23, 2.0 ** (-8 - _BIASES[half])


def encode(x: Any, half: Half, xp: Any = np) -> Any:
    """float32 to the bits of the nearest 16-bit float. `xp` is NumPy or jax.numpy."""
    if half in _NATIVE:
        return x.astype(_NATIVE[half]).view(np.uint16)
    (rebias, step), bits, size = _scales(half), x.view(np.int32), xp.abs(x)
    magnitude = xp.minimum(bits & 0x7FFFFFFF, 0x7F800000)
    tie = (1 << _DROPPED_BITS - 1) - 1 + (magnitude >> _DROPPED_BITS & 1)
    normal = xp.minimum(magnitude - rebias + tie >> _DROPPED_BITS, _INFINITY)
    tiny = size < 512 * step
    subnormal = xp.rint(xp.where(tiny, size, 0) / step).astype(np.int32)
    code = xp.where(xp.isnan(x), _INFINITY | 0x100, xp.where(tiny, subnormal, normal))
    return (code | bits >> 16 & 0x8000).astype(np.uint16)


def decode(bits: Any, half: Half, xp: Any = np) -> Any:
    if half in _NATIVE:
        return bits.view(_NATIVE[half]).astype(np.float32)
    (rebias, step), code = _scales(half), bits.astype(np.int32) & 0x7FFF
    wide = code << _DROPPED_BITS
    wide = xp.where(code >= _INFINITY, wide | 0x7F800000, wide + rebias).astype(np.int32)
    size = xp.where(code < 512, code.astype(np.float32) * step, wide.view(np.float32))
    return xp.where(bits >= 0x8000, -size, size)


@dataclass(frozen=True)
class _Recode(Elementwise):
    half: Half

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        return target.issue_cycles + ceil_div(volume(result), target.convert_rate)


@dataclass(frozen=True)
class Narrow(_Recode):
    mnemonic = "narrow"

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        self.require(x.dtype == "float32", "float32", x)
        return TensorSpec(x.shape, "uint16")

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return encode(operands[0], self.half)


@dataclass(frozen=True)
class Widen(_Recode):
    mnemonic = "widen"

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        self.require(x.dtype == "uint16", "the bits of 16-bit floats, as uint16", x)
        return TensorSpec(x.shape, "float32")

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return decode(operands[0], self.half)
