"""Tensor types, and the attribute that refers to a weight."""

import functools
from dataclasses import dataclass
from typing import Any, cast

from xdsl.dialects import builtin
from xdsl.dialects.builtin import IntegerType, Signedness, TensorType
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from dialects.nn.weights import Weight, weight_from_plain
from dialects.syntax import parse_checked, print_plain
from wafer_model.errors import Error
from wafer_model.isa import DTYPES, Shape, TensorSpec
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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightAttr) and self.data.identity == other.data.identity

    def __hash__(self) -> int:
        return hash(self.data.identity)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Weight:
        with parser.in_angle_brackets():
            return parse_checked(parser, _parse_weight)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_plain(printer, to_plain(self.data.spec) | self.data.plain_values())
