"""Nodes that onnx.reference runs: on constants now, or later as host ops."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.shape_inference import InferenceError, infer_shapes

from dialects.nn import HostCall, isa
from dialects.nn.builder import MOST_FOLDED_ELEMENTS
from frontends.onnx.errors import check_shape, check_table
from frontends.onnx.schemas import type_proto
from frontends.onnx.tensors import DType, Tensor, TensorBuilder, narrow, numpy_type
from frontends.refusals import Refusal, Unsupported

StaticType = tuple[isa.Shape, DType]
_DRAWS_NUMBERS = ("Random", "Multinomial", "Bernoulli", "Dropout")


def nested_graphs(nodes: Sequence[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield graph
                yield from nested_graphs(graph.node)


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from the graphs around them."""
    graphs = list(nested_graphs([node]))
    inner = [found for graph in graphs for found in graph.node]
    defined = {name for found in inner for name in found.output}
    defined |= {value.name for graph in graphs for value in (*graph.input, *graph.initializer)}
    read = [name for found in inner for name in found.input]
    read += [value.name for graph in graphs for value in graph.output]
    names = dict.fromkeys([*node.input, *(name for name in read if name not in defined)])
    return [name for name in names if name]


def is_inert(model: ModelProto) -> bool:
    """Whether running the model reads no file and calls only ONNX's own ops."""
    graphs = [model.graph, *nested_graphs(model.graph.node)]
    nodes = [node for graph in graphs for node in graph.node]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [tensor for a in attributes for tensor in (a.sparse_tensor, *a.sparse_tensors)]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [tensor for a in attributes for tensor in (a.t, *a.tensors)]
    tensors += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    external = any(tensor.data_location == TensorProto.EXTERNAL for tensor in tensors)
    standard = all(not node.domain or node.domain.startswith("ai.onnx") for node in nodes)
    return standard and not external and not model.functions


def evaluator(model: ModelProto) -> Any:
    """Raises Refusal if onnx.reference may not or cannot run the model."""
    from onnx.reference import ReferenceEvaluator  # Slow to import, and rarely needed.

    if not is_inert(model):
        raise Refusal("it reads external data or calls an op that ONNX does not define")
    try:
        return ReferenceEvaluator(model)
    except Exception as error:  # The reference has no exception type of its own.
        raise Refusal(f"onnx.reference cannot load it ({_first_line(error)})") from None


def encoded(model: ModelProto) -> str:
    return base64.b64encode(model.SerializeToString(deterministic=True)).decode()


def run_reference(model: ModelProto, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    session = evaluator(model)
    feeds = {
        value.name: np.asarray(operand, numpy_type(value.type.tensor_type.elem_type))
        for value, operand in zip(model.graph.input, operands)
    }
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in session.run(None, feeds)]
    except Exception as error:
        raise Refusal(f"onnx.reference cannot run it ({_first_line(error)})") from None


def _first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:160]


def _is_embedded(tensor: Tensor) -> bool:
    """Small constants may decide a result's shape, and some cannot be held by PEs."""
    if tensor.constant is None:
        return False
    try:
        return narrow(tensor.constant).size <= MOST_FOLDED_ELEMENTS
    except Unsupported:
        return True


def _without_values(types: Sequence[Any]) -> list[Tensor] | None:
    """Constants of the inferred types, if those are whole."""
    for kind in types:
        sized = kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim)
        if not sized or not kind.elem_type:
            return None
    return [
        Tensor(numpy_type(kind.elem_type), absent=tuple(dim.dim_value for dim in kind.shape.dim))
        for kind in types
    ]


class OneNode:
    """A node as a model of its own, whose inputs are `operands`."""

    def __init__(
        self, node: NodeProto, reads: Mapping[str, Tensor], opsets: Mapping[str, int]
    ) -> None:
        self.node = node
        graph = GraphProto(name="host", node=[node])
        self.operands: list[Tensor] = []
        for name, tensor in reads.items():
            if _is_embedded(tensor):
                graph.initializer.append(numpy_helper.from_array(np.asarray(tensor.constant), name))
            else:
                graph.input.append(helper.make_value_info(name, type_proto(tensor)))
                self.operands.append(tensor)
        graph.output.extend(helper.make_empty_tensor_value_info(n) for n in node.output if n)
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        self.model = helper.make_model(graph, opset_imports=imports)

    def inferred_outputs(self) -> Sequence[Any]:
        try:
            return infer_shapes(self.model).graph.output
        except InferenceError:
            return self.model.graph.output

    def fold(self) -> list[Tensor] | None:
        """The results, if the node gives the same ones in every run."""
        arrays = [x.constant for x in self.operands if x.constant is not None]
        nodes = [self.node, *(node for graph in nested_graphs([self.node]) for node in graph.node)]
        varies = any(node.op_type.startswith((*_DRAWS_NUMBERS, "Loop")) for node in nodes)
        if varies or not all(x.is_constant for x in self.operands):
            return None
        outputs = [value.type.tensor_type for value in self.inferred_outputs()]
        for output in outputs:
            check_table(*(dim.dim_value for dim in output.shape.dim))
        if len(arrays) < len(self.operands):
            return _without_values(outputs)
        return [
            Tensor.of(array.astype(numpy_type(output.elem_type)) if output.elem_type else array)
            for array, output in zip(run_reference(self.model, arrays), outputs)
        ]

    def add_host_op(
        self, b: TensorBuilder, results: Sequence[StaticType], reason: str
    ) -> list[Tensor]:
        for value, (shape, dtype) in zip(self.model.graph.output, results):
            check_shape(shape)
            code = helper.np_dtype_to_tensor_dtype(dtype)
            value.type.CopyFrom(helper.make_tensor_type_proto(code, shape))
        evaluator(self.model)
        specs = [isa.TensorSpec(shape, b.held(dtype)) for shape, dtype in results]
        operands = [b.value(x) for x in self.operands]
        values = b.host(HostCall(self.node.op_type, reason, encoded(self.model)), operands, specs)
        return [Tensor(dtype, value) for value, (_, dtype) in zip(values, results)]
