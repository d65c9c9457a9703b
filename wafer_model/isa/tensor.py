"""Element types and tensor types."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from wafer_model.errors import ShapeError
from wafer_model.limits import MOST_IR_ELEMENTS, shape_excess

Shape = tuple[int, ...]

DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype
    for dtype in map(
        np.dtype,
        [
            *(np.float32, np.float16, ml_dtypes.bfloat16, np.bool_),
            *(np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8),
        ],
    )
}
FLOATS = frozenset({"float32", "float16", "bfloat16"})
INTEGERS = frozenset(name for name in DTYPES if "int" in name)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {"bool"}
ALL_DTYPES = frozenset(DTYPES)


@dataclass(frozen=True)
class TensorSpec:
    shape: Shape
    dtype: str

    def __post_init__(self) -> None:
        if excess := shape_excess(self.shape, MOST_IR_ELEMENTS):
            raise ShapeError(excess)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def spec_of_array(array: np.ndarray) -> TensorSpec:
    return TensorSpec(array.shape, array.dtype.name)
