"""Reads StableHLO through jaxlib's MLIR bindings into plain records."""

import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir as _ir
from jaxlib.mlir.dialects import stablehlo as _stablehlo

from dialects.diagnostics import Error

# The bindings ship without usable type stubs.
ir: Any = _ir
stablehlo: Any = _stablehlo

_ELEMENT_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "si": "int", "ui": "uint"}
_DIMENSION_NUMBERS = {
    "#stablehlo.dot<": stablehlo.DotDimensionNumbers,
    "#stablehlo.conv<": stablehlo.ConvDimensionNumbers,
    "#stablehlo.gather<": stablehlo.GatherDimensionNumbers,
    "#stablehlo.scatter<": stablehlo.ScatterDimensionNumbers,
}


class Type(NamedTuple):
    """A dimension that is not fixed is negative. `dtype` is NumPy's name where it has one."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Op:
    """Values are numbered. `name` has no dialect prefix."""

    name: str
    operands: list[int]
    operand_types: list[Type]
    results: list[int]
    types: list[Type]
    attributes: dict[str, Any]
    regions: list["Region"]
    scope: str
    line: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.types[0].shape

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]


@dataclass(frozen=True)
class Region:
    arguments: list[int]
    types: list[Type]
    ops: list[Op]
    returned: list[int]
    returned_types: list[Type]


Functions = dict[str, Region]


def read_text(text: str | bytes) -> Functions:
    with make_ir_context():
        try:
            return read_module(ir.Module.parse(text))
        except ir.MLIRError as error:
            detail = " ".join(str(error).split())[:300]
            raise Error(
                f"the model's StableHLO cannot be read ({detail}). Install the versions of "
                "TensorFlow and JAX that pyproject.toml names."
            ) from None


def read_module(module: Any) -> Functions:
    numbers: dict[Any, int] = {}
    return {
        op.attributes["sym_name"].value: _region(op.regions[0], numbers)
        for op in module.body.operations
        if op.operation.name == "func.func"
    }


def _region(region: Any, numbers: dict[Any, int]) -> Region:
    block = region.blocks[0]
    arguments = [numbers.setdefault(value, len(numbers)) for value in block.arguments]
    *body, terminator = block.operations
    ops = [_op(op.operation, numbers) for op in body]
    return Region(
        arguments,
        [_type(value.type) for value in block.arguments],
        ops,
        [numbers[value] for value in terminator.operands],
        [_type(value.type) for value in terminator.operands],
    )


def _op(op: Any, numbers: dict[Any, int]) -> Op:
    location = op.location
    lines = re.finditer(r'"([^"]+\.py)":(\d+)', str(location))
    line = next((found for found in lines if "-packages/" not in found[1]), None)
    return Op(
        op.name.partition(".")[2],
        [numbers[value] for value in op.operands],
        [_type(value.type) for value in op.operands],
        [numbers.setdefault(value, len(numbers)) for value in op.results],
        [_type(value.type) for value in op.results],
        {name: _attribute(op.attributes[name]) for name in op.attributes},
        [_region(region, numbers) for region in op.regions],
        _scope(location),
        f"{line[1].rpartition('/')[2]}:{line[2]}" if line else "",
    )


def _scope(location: Any) -> str:
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(_scope, reversed(location.locations))), "")
    if not isinstance(location, ir.NameLoc):
        return ""
    name, child = location.name_str, location.child_loc
    if name.endswith(":"):  # The op's type, wrapped around its name.
        return _scope(child)
    # With no name of its own, an op is located by the Python function that made it.
    return "" if isinstance(child, ir.FileLineColLoc) and "/" not in name else name


def _type(kind: Any) -> Type:
    if not isinstance(kind, ir.RankedTensorType):
        return Type((), "tuple" if isinstance(kind, ir.TupleType) else str(kind))
    element = str(kind.element_type)
    if element == "i1":
        element = "bool"
    elif match := re.fullmatch(r"(f|bf|i|si|ui)(\d+)", element):
        element = _ELEMENT_PREFIXES[match[1]] + match[2]
    return Type(tuple(kind.shape), element)


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.DenseElementsAttr):
        return _elements(attribute)
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(attribute)
    scalars = (ir.IntegerAttr, ir.FloatAttr, ir.BoolAttr, ir.StringAttr, ir.FlatSymbolRefAttr)
    if isinstance(attribute, scalars):
        return attribute.value
    text = str(attribute)
    for prefix, kind in _DIMENSION_NUMBERS.items():
        if text.startswith(prefix):
            numbers = kind(attribute)
            fields = [name for name in vars(kind) if re.search("dim|index", name)]
            return SimpleNamespace(**{name: getattr(numbers, name) for name in fields})
    enumerated = re.fullmatch(r"#\w+<\w+ (\w+)>", text)
    return enumerated[1] if enumerated else text


def _elements(attribute: Any) -> np.ndarray | None:
    """A constant of equal elements comes back with zero strides. None is an unknown type."""
    shape, dtype = _type(attribute.type)
    if dtype == "bfloat16":
        return _bfloat16_elements(str(attribute), shape)
    if not re.fullmatch(r"bool|(float|u?int)(8|16|32|64)", dtype):
        return None
    if 0 in shape:
        return np.zeros(shape, dtype)
    array = np.asarray(attribute)
    if attribute.is_splat:
        return np.broadcast_to(np.array(array[(0,) * array.ndim], dtype), shape)
    return np.array(array, dtype).reshape(shape)


def _bfloat16_elements(text: str, shape: tuple[int, ...]) -> np.ndarray:
    """The bindings give no buffer for bfloat16, so read the printed form."""
    body = text[text.index("<") + 1 : text.index(">")]
    if body.startswith('"'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), ml_dtypes.bfloat16).reshape(shape)
    numbers = [
        np.array(int(word, 16), np.uint16).view(ml_dtypes.bfloat16) if "x" in word else float(word)
        for word in re.findall(r"[^\s,\[\]]+", body)
    ]
    flat = np.array(numbers, ml_dtypes.bfloat16)
    return np.broadcast_to(flat[0], shape) if flat.size == 1 else flat.reshape(shape)
