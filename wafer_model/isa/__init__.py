"""The tensor operations of the instruction set. A new one is a class here and a row in `xla`."""

from collections.abc import Mapping
from typing import Any

from wafer_model.errors import ShapeError
from wafer_model.isa.elementwise import FUNCTIONS, Bitcast, Convert, Elementwise, Map
from wafer_model.isa.halves import HALVES, Half, Narrow, Widen
from wafer_model.isa.indexing import Concat, Gather, Iota, Scatter
from wafer_model.isa.operation import Combine, Operation, evaluate, identity
from wafer_model.isa.products import Contract, Conv, Product
from wafer_model.isa.reductions import Argsort, Cumulative, MergeRank, Patches, Pool, Reduce
from wafer_model.isa.tensor import DTYPES, FLOATS, INTEGERS, Shape, TensorSpec, spec_of_array
from wafer_model.isa.views import Broadcast, Pad, Reshape, Reverse, Slice, Transpose, View
from wafer_model.records import from_plain

_CLASSES: tuple[type[Operation], ...] = (
    *(Convert, Bitcast, Reshape, Transpose, Slice, Pad, Reverse, Broadcast, Contract, Conv),
    *(Reduce, Pool, Patches, Cumulative, Argsort, Iota, Concat, Gather, Scatter, Narrow, Widen),
    MergeRank,
)
OPERATIONS: Mapping[str, type[Operation]] = dict.fromkeys(FUNCTIONS, Map) | {
    kind.mnemonic: kind for kind in _CLASSES
}


def make_operation(name: str, attributes: dict[str, Any]) -> Operation:
    """The inverse of an operation's `name` and `attributes`."""
    if name not in OPERATIONS:
        raise ShapeError(f"{name!r} is not an operation of the instruction set")
    named = {"function": name} if name in FUNCTIONS else {}
    return from_plain(OPERATIONS[name], attributes | named)


__all__ = [
    "DTYPES", "FLOATS", "FUNCTIONS", "HALVES", "INTEGERS", "OPERATIONS", "Argsort", "Bitcast",
    "Broadcast", "Combine", "Concat", "Contract", "Conv", "Convert", "Cumulative", "Elementwise",
    "Gather", "Half", "Iota", "Map", "MergeRank", "Narrow", "Operation", "Pad", "Patches", "Pool",
    "Product", "Reduce", "Reshape", "Reverse", "Scatter", "Shape", "Slice", "TensorSpec",
    "Transpose", "View", "Widen", "evaluate", "identity", "make_operation", "spec_of_array",
]  # fmt: skip
