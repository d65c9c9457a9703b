"""A model's inputs and outputs: their pinned shapes and their declared types."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from dialects.diagnostics import Problem, limits
from dialects.nn import TensorSpec
from frontends.onnx.errors import check_shape, check_table, require
from frontends.onnx.functions import opsets_of
from frontends.onnx.graph import Importer, Missing, Scope, TooManyNodes, declared_types
from frontends.onnx.loading import Source
from frontends.onnx.schemas import NEWEST_OPSET
from frontends.onnx.tensors import DType, Item, Tensor, numpy_type
from frontends.refusals import AlreadyReported, Refusal


@dataclass(frozen=True)
class Pins:
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    bound: Mapping[str, Any]


def import_model(source: Source, pins: Pins) -> Importer:
    importer = Importer(source, pins.dims)
    graph, opsets = source.model.graph, opsets_of(source.model.opset_import)
    if opsets.get("", 0) > NEWEST_OPSET:
        cause = f"opset {opsets['']} is newer than {NEWEST_OPSET}"
        importer.b.problem(
            Problem("the model", cause, f"Export it for opset {NEWEST_OPSET} or older")
        )
        return importer
    scope = Scope(ChainMap(), opsets, declared_types(graph))
    importer.add_initializers(graph, scope)
    # Older exporters list every weight as an input too.
    inputs = [v for v in graph.input if v.name not in scope.names or v.name in pins.bound]
    _add_inputs(importer, inputs, pins, scope)
    try:
        importer.add_nodes(graph.node, scope)
    except TooManyNodes:
        most = limits.MOST_ONNX_NODES
        cause = f"with loops and functions expanded, it is past the limit of {most:,} nodes"
        importer.b.problem(Problem("the model", cause, "Run fewer steps in each call"))
        return importer
    for value in {value.name: value for value in graph.output}.values():
        with importer.reporting(f"output {value.name!r}"):
            _add_output(importer, value, scope.get(value.name))
    importer.b.output_checks()
    return importer


def _add_inputs(
    importer: Importer, inputs: Sequence[ValueInfoProto], pins: Pins, scope: Scope
) -> None:
    names = [value.name for value in inputs]
    _check_names(importer, "input", [*pins.shapes, *pins.bound], names)
    named_dims = [dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim]
    declared_dims = [d.dim_param for t in scope.declared.values() for d in t.tensor_type.shape.dim]
    _check_names(importer, "dimension", list(pins.dims), named_dims, declared_dims)
    bound: dict[str, np.ndarray] = {}
    for value in inputs:
        if value.name in pins.bound:
            with importer.reporting(f"input {value.name!r}"):
                bound[value.name] = _bound_array(value, pins.bound[value.name])
    # One number fills an input of any shape.
    shaped = {value.name for value in inputs if value.type.tensor_type.HasField("shape")}
    given = {name: x.shape for name, x in bound.items() if x.ndim or name not in shaped}
    given = {**pins.shapes, **given}
    for value in inputs:
        for dim, size in zip(value.type.tensor_type.shape.dim, given.get(value.name, ())):
            if dim.dim_param:
                importer.dims.setdefault(dim.dim_param, int(size))
    for value in inputs:
        scope.names[value.name] = Missing()
        with importer.reporting(f"input {value.name!r}"):
            dtype = _element_type(value)
            shape = _pinned_shape(importer, value, given.get(value.name), pins.dims)
            check_shape(shape)
            if value.name in bound:
                check_table(*() if bound[value.name].ndim else shape)
                tensor = Tensor.of(np.broadcast_to(bound[value.name], shape).copy(), value.name)
            else:
                spec = TensorSpec(shape, importer.b.held(dtype))
                tensor = Tensor(dtype, importer.b.input(value.name, spec, _wider(dtype, spec)))
            scope.names[value.name] = tensor


def _bound_array(value: ValueInfoProto, given: Any) -> np.ndarray:
    """In the input's own type, which must hold it."""
    dtype = _element_type(value)
    try:
        array = np.asarray(given)
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if array.dtype == dtype or dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    except (OverflowError, TypeError, ValueError):
        pass
    raise Refusal(f"its bound value is no {dtype}", "Bind it to a value of that type")


def _check_names(
    importer: Importer, kind: str, given: list[str], known: list[str], also: Sequence[str] = ()
) -> None:
    choices = ", ".join(map(repr, dict.fromkeys(filter(None, known))))
    for name in given:
        if not name or name not in (*known, *also):
            remedy = f"Use one of {choices}" if choices else "Leave it out"
            importer.b.problem(Problem(f"{kind} {name!r}", f"the model has no such {kind}", remedy))


def _element_type(value: ValueInfoProto) -> DType:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        shown = (kind or "undeclared_type").replace("_", " ")
        raise Refusal(f"it has {shown}, and only tensors reach the wafer", "Export it as tensors")
    return numpy_type(value.type.tensor_type.elem_type)


def _pinned_shape(
    importer: Importer, value: ValueInfoProto, given: Sequence[int] | None, dims: Mapping[str, int]
) -> tuple[int, ...]:
    declared = value.type.tensor_type.shape.dim
    remedy = f"Give its shape with --shape {value.name}=AxBxC"
    if not value.type.tensor_type.HasField("shape"):
        if given is None:
            raise Refusal("its shape is not declared", remedy)
        return tuple(map(int, given))
    known = dims if given is not None else importer.dims
    sizes = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else known.get(dim.dim_param)
        for dim in declared
    ]
    if given is not None:
        if len(given) != len(sizes) or any(size not in (None, n) for size, n in zip(sizes, given)):
            shown = ", ".join(
                str(d.dim_param or "?" if n is None else n) for d, n in zip(declared, sizes)
            )
            raise Refusal(f"its shape is [{shown}], not {list(given)}", "Give a shape that fits")
        return tuple(map(int, given))
    unpinned = [axis for axis, size in enumerate(sizes) if size is None]
    for axis in unpinned:
        if not (name := declared[axis].dim_param):
            raise Refusal(f"its dimension {axis} has no size", remedy)
        cause = "it has no size, and the wafer needs static shapes"
        flag = f"--dim {name}={'SIZE' if name == 'N' else 'N'}"
        importer.b.problem(Problem(f"dimension {name!r}", cause, f"Pin it with {flag}"))
    if unpinned:
        raise AlreadyReported
    return tuple(int(size or 0) for size in sizes)


def _wider(dtype: DType, held: TensorSpec) -> str | None:
    return None if dtype.name == held.dtype else dtype.name


def _add_output(importer: Importer, value: ValueInfoProto, item: Item) -> None:
    if not isinstance(item, Tensor):
        raise Refusal(
            "it is not a tensor, and only tensors leave the wafer", "Export it as tensors"
        )
    if code := value.type.tensor_type.elem_type:
        dtype = numpy_type(code)
        require(dtype == item.dtype, f"it is declared as {dtype}, but computed as {item.dtype}")
    held = importer.b.value(item)
    importer.b.output(value.name, held, _wider(item.dtype, held.spec))
