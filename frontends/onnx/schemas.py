"""Checks a node against its op's schema in the model's opset, and reads result types from it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx import NodeProto, TensorProto, TypeProto, defs, helper

from frontends.onnx.errors import require
from frontends.onnx.tensors import DType, Item, Tensor
from frontends.refusals import Refusal

OLDEST_OPSET = 7
NEWEST_OPSET = defs.onnx_opset_version()
_ELEMENT_TYPES = {
    f"tensor({TensorProto.DataType.Name(code).lower()})": helper.tensor_dtype_to_np_dtype(code)
    for code in helper.get_all_tensor_dtypes()
}


class Formal(NamedTuple):
    name: str
    # Parameters that share a type variable have one element type; "" where they need not.
    variable: str
    dtypes: frozenset[DType]


class Schema:
    """Holds what each node needs of an `OpSchema`, whose properties are slow to read."""

    def __init__(self, raw: defs.OpSchema) -> None:
        self.raw = raw
        self._inputs = [_formal(parameter) for parameter in raw.inputs]
        self._outputs = [_formal(parameter) for parameter in raw.outputs]
        self._attributes = {name: found.type.value for name, found in raw.attributes.items()}  # pyright: ignore
        self._required = {name for name, found in raw.attributes.items() if found.required}

    def check(self, node: NodeProto, inputs: Sequence[Item]) -> None:
        raw = self.raw
        require(raw.min_input <= len(inputs) <= raw.max_input, f"it has {len(inputs)} input(s)")
        count = len(node.output)
        require(raw.min_output <= count <= raw.max_output, f"it has {count} output(s)")
        for attribute in node.attribute:
            cause = f"version {raw.since_version} of the op has no attribute {attribute.name!r}"
            require(attribute.name in self._attributes, cause)
            cause = f"its attribute {attribute.name!r} has the wrong type"
            require(self._attributes[attribute.name] == attribute.type, cause)
        for name in sorted(self._required - {attribute.name for attribute in node.attribute}):
            raise Refusal(f"it lacks the attribute {name!r}")
        self._type_variables(inputs)

    def _type_variables(self, inputs: Sequence[Item]) -> dict[str, DType]:
        found: dict[str, DType] = {}
        for index, item in enumerate(inputs):
            formal = self._inputs[min(index, len(self._inputs) - 1)]
            if not isinstance(item, Tensor):
                continue
            if item.dtype not in formal.dtypes:
                raise Refusal(f"its input {formal.name} cannot be a tensor of {item.dtype}")
            if formal.variable and found.setdefault(formal.variable, item.dtype) != item.dtype:
                raise Refusal(f"its inputs mix {found[formal.variable]} and {item.dtype}")
        return found

    def result_types(self, inputs: Sequence[Item], count: int) -> list[DType | None]:
        """Each output's element type, where the op and its inputs decide it."""
        found = self._type_variables(inputs)
        formals = [self._outputs[min(index, len(self._outputs) - 1)] for index in range(count)]
        return [
            next(iter(formal.dtypes)) if len(formal.dtypes) == 1 else found.get(formal.variable)
            for formal in formals
        ]


def _formal(parameter: defs.OpSchema.FormalParameter) -> Formal:
    dtypes = frozenset(_ELEMENT_TYPES[name] for name in parameter.types if name in _ELEMENT_TYPES)
    variable = parameter.type_str if parameter.is_homogeneous else ""
    return Formal(parameter.name, variable, dtypes)


@functools.lru_cache(maxsize=1024)
def find_schema(op_type: str, domain: str, opset: int) -> Schema | None:
    try:
        return Schema(defs.get_schema(op_type, opset, domain))
    except (defs.SchemaError, TypeError):
        return None


def require_current(schema: Schema, opset: int) -> None:
    """An older opset will do for an op that had not changed by the oldest supported one."""
    if schema.raw.domain or opset >= OLDEST_OPSET:
        return
    if defs.get_schema(schema.raw.name, OLDEST_OPSET).since_version != schema.raw.since_version:
        cause = f"opset {opset} is older than {OLDEST_OPSET}"
        raise Refusal(cause, "Upgrade the model with onnx.version_converter")


def type_proto(item: Item) -> TypeProto:
    if isinstance(item, list):
        return helper.make_sequence_type_proto(type_proto(item[0] if item else None))
    if item is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(item.dtype), item.shape)
