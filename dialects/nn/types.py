"""Tensor types and the weights that stand beside the IR."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import IntegerType, Signedness, TensorType
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from dialects.syntax import parse_checked, print_plain
from wafer_model.errors import Error
from wafer_model.isa import DTYPES, FLOATS, Shape, TensorSpec
from wafer_model.records import from_plain, to_plain

_ELEMENT_TYPES: dict[str, Attribute] = {
    "float32": builtin.f32,
    "float16": builtin.f16,
    "bfloat16": builtin.bf16,
    "bool": builtin.i1,
    **{f"int{bits}": IntegerType(bits) for bits in (8, 16, 32)},
    **{f"uint{bits}": IntegerType(bits, Signedness.UNSIGNED) for bits in (8, 16, 32)},
}
_DTYPE_NAMES = {element: name for name, element in _ELEMENT_TYPES.items()}
MOST_PRINTED_ELEMENTS = 64
_MOST_COMPARED_ELEMENTS = 1024


@functools.lru_cache(maxsize=4096)
def tensor_type(spec: TensorSpec) -> TensorType[Any]:
    return TensorType(_ELEMENT_TYPES[spec.dtype], spec.shape)


def spec_of(value: SSAValue) -> TensorSpec:
    if not isinstance(value.type, TensorType):
        raise VerifyException(f"{value.type} is not a tensor type")
    tensor = cast(TensorType[Any], value.type)
    shape = tensor.get_shape()
    if tensor.element_type not in _DTYPE_NAMES or min(shape, default=0) < 0:
        raise VerifyException(f"{tensor} needs a static shape and a type that PEs hold")
    return TensorSpec(shape, _DTYPE_NAMES[tensor.element_type])


@dataclass(frozen=True, eq=False)
class Weight:
    """An array held by reference. The text form spells out only small ones."""

    spec: TensorSpec
    array: np.ndarray | None

    def values(self) -> np.ndarray:
        if self.array is None:
            raise Error(
                f"the IR's text leaves out the values of a {self.spec} weight. Compile from the "
                "model itself, or write `values = [...]` in the text. A module on the meta device "
                "has no values either: load its weights, or only validate it."
            )
        return self.array

    def plain_values(self) -> dict[str, Any]:
        if self.array is None or self.spec.size > MOST_PRINTED_ELEMENTS:
            return {}
        flat = self.array.ravel()
        if self.spec.dtype in FLOATS:
            # The shortest digits that give the same float32.
            return {"values": to_plain([float(str(x)) for x in flat.astype(np.float32)])}
        return {"values": flat.tolist()}


def weight_from_plain(spec: TensorSpec, values: list[float] | tuple[float, ...] | None) -> Weight:
    if values is None:
        return Weight(spec, None)
    if len(values) != spec.size:
        raise Error(f"{spec} needs {spec.size} values, not {len(values)}")
    return Weight(spec, np.array(values).astype(DTYPES[spec.dtype]).reshape(spec.shape))


@dataclass(frozen=True)
class _WeightText:
    shape: Shape
    dtype: str
    values: tuple[float, ...] | None = None


def _parse_weight(plain: Any) -> Weight:
    text = from_plain(_WeightText, plain)
    if text.dtype not in DTYPES:
        raise Error(f"{text.dtype!r} is not a type that PEs hold")
    return weight_from_plain(TensorSpec(text.shape, text.dtype), text.values)


@irdl_attr_definition
class WeightAttr(Data[Weight]):
    """Equal only to itself, but for small integer tables: floats are data, and never compared."""

    name = "nn.weight"

    def _identity(self) -> Hashable:
        spec, array = self.data.spec, self.data.array
        if array is None or spec.dtype in FLOATS or spec.size > _MOST_COMPARED_ELEMENTS:
            return self.data
        return spec, array.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightAttr) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Weight:
        with parser.in_angle_brackets():
            return parse_checked(parser, _parse_weight)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_plain(printer, to_plain(self.data.spec) | self.data.plain_values())
