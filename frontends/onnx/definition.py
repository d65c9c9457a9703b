"""How an ONNX op is defined: one function, whose signature says what it needs.

Positional parameters take the node's inputs, and any parameter takes the attribute of its name,
so one function serves opsets in which `axes` is an attribute and those in which it is an input.
A parameter's annotation decides what it gets: a `Value` on the wafer, a `Tensor` or `Item` as it
stands, or the elements of a constant as `Ints`, `int`, `float` or an array.
"""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

import numpy as np
from onnx import GraphProto, NodeProto

from dialects.nn import Value, isa
from frontends.onnx.errors import require
from frontends.onnx.tensors import Item, Tensor, TensorBuilder
from frontends.refusals import Refusal

Ints = list[int]
Handler = TypeVar("Handler", bound=Callable[..., Any])
_CONSTANT_KINDS = (Ints, int, float, np.ndarray)


@dataclass(frozen=True)
class Node:
    """The node being imported. `run` imports one of its subgraphs on the given inputs."""

    b: TensorBuilder
    proto: NodeProto
    opset: int
    inputs: Sequence[Item]
    run: Callable[[GraphProto, Sequence[Item]], list[Item]]

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def declared(self, index: int) -> str:
        """The model's own name for an input's element type."""
        item = self.inputs[index]
        return item.dtype.name if isinstance(item, Tensor) else ""


@dataclass(frozen=True)
class Definition:
    handler: Callable[..., Any]
    family: str
    # Takes 16-bit floats as float32, so that a chain of steps rounds only once.
    in_float32: bool
    note: str

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.handler)

    @functools.cached_property
    def _positional(self) -> list[inspect.Parameter]:
        parameters = list(self._signature.parameters.values())[1:]
        return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL)]

    @property
    def constant_inputs(self) -> list[int]:
        return [i for i, p in enumerate(self._positional) if _kind(p) in _CONSTANT_KINDS]

    def call(self, node: Node, attributes: dict[str, Any]) -> Any:
        variadic = any(p.kind == p.VAR_POSITIONAL for p in self._positional)
        count = len(node.inputs)
        require(variadic or count <= len(self._positional), f"it has {count} input(s)")
        arguments = []
        for index, item in enumerate(node.inputs):
            parameter = self._positional[min(index, len(self._positional) - 1)]
            arguments.append(self._argument(node, parameter, item))
        return self.handler(node, *arguments, **attributes)

    def _argument(self, node: Node, parameter: inspect.Parameter, item: Item) -> Any:
        kind = _kind(parameter)
        if item is None and parameter.default is not parameter.empty:
            return parameter.default
        if kind == Item or (item is None and type(None) in get_args(parameter.annotation)):
            return item
        if kind == list[Tensor]:
            require(isinstance(item, list), f"its input {parameter.name} must be a sequence")
            return item
        if not isinstance(item, Tensor):
            raise Refusal(f"its input {parameter.name} must be a tensor")
        if kind is Tensor:
            return item
        if kind is Value:
            value = node.b.value(item)
            widen = self.in_float32 and value.dtype in isa.FLOATS
            return node.b.convert(value, "float32") if widen else value
        array = node.b.known(item, f"its input {parameter.name}")
        if kind is np.ndarray:
            return array
        if kind == Ints:
            return [int(number) for number in array.ravel()]
        require(array.size == 1, f"its input {parameter.name} must hold one number")
        return kind(array.ravel()[0])


def _kind(parameter: inspect.Parameter) -> Any:
    kind = parameter.annotation
    return get_args(kind)[0] if isinstance(kind, types.UnionType) and kind != Item else kind


@dataclass
class Family:
    name: str
    ops: dict[str, Definition] = field(default_factory=dict)

    def define(
        self, *op_types: str, in_float32: bool = False, note: str = ""
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.ops |= dict.fromkeys(op_types, Definition(handler, self.name, in_float32, note))
            return handler

        return add
