"""Function bodies: those that ONNX gives for its own ops, and those that a model defines."""

from collections.abc import Iterable, Mapping, Sequence

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, defs

from frontends.onnx.schemas import type_proto
from frontends.onnx.tensors import Item
from frontends.refusals import Unsupported


def domain_of(holder: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if holder.domain == "ai.onnx" else holder.domain


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def has_body(schema: defs.OpSchema) -> bool:
    return schema.has_function or schema.has_context_dependent_function  # pyright: ignore


def standard_body(
    schema: defs.OpSchema, node: NodeProto, inputs: Sequence[Item], opset: int
) -> FunctionProto:
    """The op's meaning in simpler ops, with its attributes' defaults."""

    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    try:
        if versions := schema.context_dependent_function_opset_versions:  # pyright: ignore
            types = [type_proto(item).SerializeToString() for item in inputs]
            raw = schema.get_context_dependent_function_with_opset_version(  # pyright: ignore
                nearest(versions), node.SerializeToString(), types
            )
        else:
            version = nearest(schema.function_opset_versions)  # pyright: ignore
            raw = schema.get_function_with_opset_version(version)  # pyright: ignore
    except Exception:  # onnx raises several unrelated types from C++.
        raw = b""
    if not raw:
        raise Unsupported("ONNX gives no expansion for these inputs and attributes")
    body = FunctionProto.FromString(raw)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.name)
    return body


def instantiate(function: FunctionProto, call: NodeProto) -> Sequence[NodeProto]:
    """The function's nodes, with the call's attributes in place of references to them."""
    copy = FunctionProto(node=function.node)
    _resolve(
        copy.node, {found.name: found for found in (*function.attribute_proto, *call.attribute)}
    )
    return copy.node


def _resolve(nodes: Iterable[NodeProto], given: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
            elif attribute.HasField("g"):
                _resolve(attribute.g.node, given)
