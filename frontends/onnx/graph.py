"""Walks a graph's nodes, and turns each into nn ops, a host op or a problem."""

import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    helper,
)

from dialects.diagnostics import Problem, ShapeError, limits
from dialects.nn import Value, isa
from frontends.onnx import contrib, functions
from frontends.onnx.definition import Definition, Node
from frontends.onnx.errors import NotConstant, require
from frontends.onnx.host import OneNode, StaticType, names_read
from frontends.onnx.loading import BadDataFile, Source
from frontends.onnx.ops import DEFINITIONS
from frontends.onnx.schemas import NEWEST_OPSET, Schema, find_schema, require_current
from frontends.onnx.tensors import Item, Tensor, TensorBuilder, numpy_type
from frontends.refusals import AlreadyReported, Refusal, Unsupported

# On 64-bit constants these can outgrow 32 bits, so they are folded at full width.
_GROWING = frozenset(
    {"Add", "Sub", "Mul", "Pow", "BitShift", "CumSum", "CumProd", "ReduceSum", "ReduceProd"}
)
# These do arithmetic on the values of their first input, and not only on indices.
_ARITHMETIC = _GROWING | {
    "Abs", "Einsum", "Gemm", "MatMul", "Neg", "PRelu", "ReduceL1", "ReduceL2", "ReduceMean",
    "ReduceSumSquare", "ScatterElements", "ScatterND",
}  # fmt: skip


class Missing:
    """Stands for a result that could not be imported."""


class TooManyNodes(Exception):
    pass


@dataclass(frozen=True)
class Scope:
    names: ChainMap[str, Item | Missing]
    opsets: Mapping[str, int]
    declared: Mapping[str, TypeProto]
    # The layer of the node whose body this is. A standard op's body adds no names of its own.
    outer_layer: str = ""
    standard: bool = False
    depth: int = 0

    def get(self, name: str) -> Item:
        if not name:
            return None
        require(name in self.names, f"it reads {name!r}, which no earlier node defines")
        if isinstance(item := self.names[name], Missing):
            raise AlreadyReported
        return item

    def layer_of(self, node: NodeProto) -> str:
        own = node.name or f"{node.op_type}_{next(filter(None, node.output), '')}"
        return (
            self.outer_layer if self.standard else "/".join(filter(None, [self.outer_layer, own]))
        )


class Importer:
    def __init__(self, source: Source, dims: Mapping[str, int]) -> None:
        self.source, self.dims, self.b = source, dict(dims), TensorBuilder()
        self.needed_inputs: set[str] = set()
        self._nodes_left = limits.MOST_ONNX_NODES
        self._functions = {
            (functions.domain_of(function), function.name, function.overload): function
            for function in source.model.functions
        }

    @contextmanager
    def reporting(self, place: str) -> Iterator[None]:
        try:
            yield
        except AlreadyReported:
            pass
        except Refusal as refusal:
            place = refusal.place if isinstance(refusal, BadDataFile) else place
            self.b.problem(Problem(place, refusal.cause, refusal.remedy))

    def add_initializers(self, graph: GraphProto, scope: Scope) -> None:
        named: list[tuple[str, TensorProto | SparseTensorProto]] = [
            *((tensor.name, tensor) for tensor in graph.initializer),
            *((tensor.values.name, tensor) for tensor in graph.sparse_initializer),
        ]
        for name, tensor in named:
            scope.names[name] = Missing()
            with self.reporting(f"initializer {name!r}"):
                scope.names[name] = self.source.tensor(tensor, name)

    def add_nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        self._nodes_left -= len(nodes) + 1
        if self._nodes_left < 0:
            raise TooManyNodes
        for node in nodes:
            layer = scope.layer_of(node)
            results: Sequence[Item] | None = None
            with self.b.in_layer(layer), self.reporting(f"{layer} ({node.op_type})"):
                results = self._import(node, scope)
            for index, name in enumerate(node.output):
                scope.names[name] = (
                    self._stand_in(name, scope) if results is None else results[index]
                )

    def static_type(self, declared: TypeProto | None) -> StaticType | None:
        if declared is None or not declared.tensor_type.HasField("shape"):
            return None
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else self.dims.get(dim.dim_param, -1)
            for dim in declared.tensor_type.shape.dim
        )
        if min(shape, default=0) < 0 or not declared.tensor_type.elem_type:
            return None
        return shape, numpy_type(declared.tensor_type.elem_type)

    def _stand_in(self, name: str, scope: Scope) -> Tensor | Missing:
        try:
            static = self.static_type(scope.declared.get(name))
            return self.b.stand_in(*static) if static else Missing()
        except Refusal:
            return Missing()

    def _import(self, node: NodeProto, scope: Scope) -> Sequence[Item]:
        domain = functions.domain_of(node)
        if function := self._functions.get((domain, node.op_type, node.overload)):
            return self._call(function, node, scope, scope.standard)
        opset = scope.opsets.get(domain, 0)
        if (schema := find_schema(node.op_type, domain, opset)) is None:
            if definition := contrib.DEFINITIONS.get((domain, node.op_type)):
                return self._express_contrib(node, definition, scope)
            where = f"domain {domain!r}" if domain else f"opset {opset}"
            remedy = "Export the model with standard ONNX ops; `waferc ops` lists them"
            if domain == f"{contrib.DOMAIN}.nchwc":
                remedy = "It is laid out for one CPU: optimise at ORT_ENABLE_EXTENDED or lower"
            raise Refusal(f"{node.op_type} is not a known op of {where}", remedy)
        require_current(schema, opset)
        try:
            return self._express(node, schema, opset, scope)
        except Unsupported as unsupported:
            if isinstance(unsupported, NotConstant):
                self.needed_inputs.update(unsupported.sources)
            if (results := self._leave_to_host(node, scope, unsupported.cause)) is None:
                raise
            return results

    def _express(self, node: NodeProto, schema: Schema, opset: int, scope: Scope) -> Sequence[Item]:
        definition = None if schema.raw.domain else DEFINITIONS.get(node.op_type)
        if definition is None and not functions.has_body(schema.raw):
            raise Unsupported(f"{node.op_type} has no form that PEs can run")
        inputs = [scope.get(name) for name in node.input]
        schema.check(node, inputs)
        if definition is None:
            body = functions.standard_body(schema.raw, node, inputs, opset)
            return self._call(body, node, scope, standard=True)
        if node.op_type in _GROWING and _may_outgrow_32_bits(node, inputs):
            raise Unsupported("its result may not fit in 32 bits")
        results = self._results(node, definition, opset, inputs, scope)
        typed = zip(results, schema.result_types(inputs, len(node.output)))
        return [self.b.tensor(x, dtype) if isinstance(x, Value) else x for x, dtype in typed]

    def _express_contrib(self, node: NodeProto, definition: Definition, scope: Scope) -> list[Item]:
        """With no schema to say so, a float result has the type of the first float input."""
        inputs = [scope.get(name) for name in node.input]
        results = self._results(node, definition, NEWEST_OPSET, inputs, scope)
        types = [x.dtype for x in inputs if isinstance(x, Tensor)]
        floats = next((dtype for dtype in types if dtype.name in (*isa.FLOATS, "float64")), None)
        for name, result in zip(node.output, results):
            if name and result is None:
                raise Unsupported(f"its output {name!r} cannot be computed on PEs")
        return [
            self.b.tensor(x, floats if x.dtype in isa.FLOATS else None)
            if isinstance(x, Value)
            else x
            for x in results
        ]

    def _results(
        self, node: NodeProto, definition: Definition, opset: int, inputs: list[Item], scope: Scope
    ) -> list[Any]:
        """A Value, an Item or None for each output."""
        attributes = {found.name: self._attribute(found) for found in node.attribute}
        context = Node(self.b, node, opset, inputs, functools.partial(self._run, scope))
        try:
            with self.b.in_64_bits(_computes_in_64_bits(node, inputs)):
                found = definition.call(context, attributes)
        except ShapeError as error:
            raise Refusal(str(error)) from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # No definition can spell out every way in which a malformed node breaks it.
            shapes = ", ".join(str(list(x.shape)) for x in inputs if isinstance(x, Tensor))
            raise Refusal(f"its attributes do not fit inputs of shapes {shapes}") from None
        results = found if isinstance(found, tuple) else (found,)
        if any(node.output[len(results) :]):
            raise Unsupported(f"only its first {len(results)} output(s) can be computed on PEs")
        return [*results, *[None] * len(node.output)][: len(node.output)]

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto | SparseTensorProto):
            tensor = self.source.tensor(value)
            return tensor if tensor.array is None else tensor.array
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _inner(self, scope: Scope, **changes: Any) -> Scope:
        cause = f"functions and subgraphs nest past the limit of {limits.MOST_NESTING}"
        require(scope.depth < limits.MOST_NESTING, cause)
        return replace(scope, outer_layer=self.b.layer, depth=scope.depth + 1, **changes)

    def _call(
        self, function: FunctionProto, node: NodeProto, scope: Scope, standard: bool
    ) -> list[Item]:
        fits = len(node.input) <= len(function.input) and len(node.output) <= len(function.output)
        require(fits, "it has more inputs or outputs than its function")
        given = {formal: scope.get(name) for formal, name in zip(function.input, node.input)}
        inner = self._inner(
            scope,
            names=ChainMap(dict.fromkeys(function.input) | given),
            opsets={**scope.opsets, **functions.opsets_of(function.opset_import)},
            declared={value.name: value.type for value in function.value_info},
            standard=standard,
        )
        self.add_nodes(functions.instantiate(function, node), inner)
        return [inner.get(name and formal) for name, formal in zip(node.output, function.output)]

    def _run(self, scope: Scope, graph: GraphProto, inputs: Sequence[Item]) -> list[Item]:
        inner = self._inner(scope, names=scope.names.new_child(), declared=declared_types(graph))
        self.add_initializers(graph, inner)
        names = [value.name for value in graph.input]
        fits = len(inputs) <= len(names) and set(names[len(inputs) :]) <= set(inner.names.maps[0])
        require(fits, f"its subgraph takes {len(names)} inputs, not {len(inputs)}")
        inner.names.update(zip(names, inputs))
        self.add_nodes(graph.node, inner)
        return [inner.get(value.name) for value in graph.output]

    def _leave_to_host(self, node: NodeProto, scope: Scope, reason: str) -> list[Item] | None:
        """Folds the node or adds a host op; gives None where neither can be done."""
        try:
            reads = {name: scope.get(name) for name in names_read(node)}
            tensors = {name: item for name, item in reads.items() if isinstance(item, Tensor)}
            if len(tensors) < len(reads):
                return None
            alone = OneNode(node, tensors, scope.opsets)
            results = alone.fold()
            if results is None:
                types = [
                    self.static_type(value.type) or self.static_type(scope.declared.get(value.name))
                    for value in alone.inferred_outputs()
                ]
                if any(static is None for static in types):
                    return None
                results = alone.add_host_op(self.b, list(filter(None, types)), reason)
        except (Refusal, AlreadyReported):
            return None
        found = iter(results)
        return [next(found) if name else None for name in node.output]


def declared_types(graph: GraphProto) -> dict[str, TypeProto]:
    return {value.name: value.type for value in (*graph.value_info, *graph.output)}


def _computes_in_64_bits(node: NodeProto, inputs: Sequence[Item]) -> bool:
    first = inputs[0] if node.op_type in _ARITHMETIC else None
    return isinstance(first, Tensor) and first.dtype.name in ("int64", "uint64")


def _may_outgrow_32_bits(node: NodeProto, inputs: Sequence[Item]) -> bool:
    if not _computes_in_64_bits(node, inputs):
        return False
    arrays = [x.constant for x in inputs if isinstance(x, Tensor) and x.constant is not None]
    if len(arrays) < len(node.input):
        return False
    small = all(abs(array.astype(float)).max(initial=0) < 2**15 for array in arrays)
    return not (small and node.op_type in ("Add", "Sub", "Mul"))
