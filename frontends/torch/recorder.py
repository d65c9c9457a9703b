"""Stands between a step and PyTorch's tracer, so that no real tensor is read or written.

Each real tensor that an op meets is replaced by a placeholder. So a step may reach its weights,
optimizer and counters in any way, and whichever it writes to become its state.
"""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, cast

import torch
from torch._C._autograd import _get_sequence_nr
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import (
    FakeTensorMode,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node, map_arg
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from dialects.diagnostics import Error
from frontends.refusals import dynamic_shape
from frontends.torch.graph import Graph, LiftedTensor, ancestors, is_random
from frontends.torch.slots import Slots

aten = torch.ops.aten
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_THE_USERS = (
    *(os.path.join(_ROOT, package, "") for package in ("frontends", "estimator_api", "waferc")),
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TAKES_MASKS = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these frames that is neither PyTorch's nor ours."""
    for frame, number in frames:
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return f"{frame.f_code.co_filename}:{number}"
    return ""


def is_traced(value: Any) -> bool:
    return isinstance(value, FunctionalTensor)


def outside_the_trace() -> Any:
    """A context in which ops run on real tensors."""
    return _disable_current_modes()


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    where = tensor.untyped_storage()._cdata, tensor.storage_offset()
    return *where, tuple(tensor.shape), tensor.stride(), tensor.dtype


class Recorder(TorchDispatchMode):
    """With `training`, what requires a gradient is taken to change from step to step."""

    def __init__(self, graph: Graph, slots: Slots, training: bool) -> None:
        super().__init__()
        self.graph, self.slots, self._training = graph, slots, training
        self._tracer: Any = cast(Any, proxy_tensor.get_proxy_mode()).tracer
        self._fake_mode = cast(FakeTensorMode, detect_fake_mode())
        on_meta = any(tensor.is_meta for _, tensor in slots.tensors())
        self._device = torch.device("meta" if on_meta else "cpu")
        self._by_memory: dict[tuple[Any, ...], LiftedTensor] = {}
        self._held_at: dict[Node, LiftedTensor] = {}
        self._stand_ins: dict[LiftedTensor, FunctionalTensor] = {}
        self._starts: dict[LiftedTensor, Node] = {}
        self._replaying_views = False
        # The tensors whose values Python has read as constants, and where.
        self.specialized_on: dict[LiftedTensor, str] = {}
        self.layers: list[str] = []
        self._forward_of: dict[int, dict[str, str]] = {}

    def _placeholder(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Any, Node]:
        with outside_the_trace(), self._fake_mode:
            fake = torch.empty(tuple(shape), dtype=dtype, device=self._device)
        name = f"tensor_{len(self._tracer.graph.nodes)}"
        proxy = self._tracer.create_proxy("placeholder", name, (), {})
        proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=self._tracer)
        return FunctionalTensor.to_functional(fake), proxy.node

    def input(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        traced, self.graph.inputs[name] = self._placeholder(shape, dtype)
        return traced

    def held(self, tensor: torch.Tensor) -> LiftedTensor:
        if (memory := _memory_of(tensor)) not in self._by_memory:
            traced, node = self._placeholder(tensor.shape, tensor.dtype)
            held = self._by_memory[memory] = self._held_at[node] = LiftedTensor(tensor, node)
            self._stand_ins[held], self._starts[held] = traced, node
            self.graph.held.append(held)
        return self._by_memory[memory]

    def find(self, tensor: torch.Tensor) -> LiftedTensor | None:
        return self._by_memory.get(_memory_of(tensor))

    def _traced(self, tensor: torch.Tensor) -> Any:
        return tensor if is_traced(tensor) else self._stand_ins[self.held(tensor)]

    def node_of(self, tensor: torch.Tensor) -> Node:
        """What the tensor holds now, after all writes to it and to its views."""
        traced, self._replaying_views = self._traced(tensor), True
        try:
            fake = traced.from_functional()
        finally:
            self._replaying_views = False
        return proxy_tensor.get_proxy_slot(fake, self._tracer).proxy.node

    def written(self, held: LiftedTensor) -> Node | None:
        node = self.node_of(held.tensor)
        return None if node is self._starts[held] else node

    def settle(self) -> None:
        """What was written so far is preparation, and does not repeat in each step."""
        self._starts = {held: self.node_of(held.tensor) for held in self.graph.held}

    def _is_constant(self, node: Node) -> bool:
        if node.op != "placeholder":
            return not is_random(node)
        held = self._held_at.get(node)
        if held is None or held.tensor.is_meta or self.written(held):
            return False
        return not (self._training and held.tensor.requires_grad)

    def is_constant(self, tensor: torch.Tensor) -> bool:
        return all(map(self._is_constant, ancestors([self.node_of(tensor)])))

    def _value_of(self, tensor: torch.Tensor) -> torch.Tensor:
        values: dict[Node, Any] = {}
        nodes, line = ancestors([self.node_of(tensor)]), users_line(traceback.walk_stack(None))
        with outside_the_trace():
            for node in nodes:
                if held := self._held_at.get(node):
                    self.specialized_on.setdefault(held, line)
                    values[node] = held.tensor.detach().cpu()
                elif node.op == "get_attr":
                    values[node] = getattr(self._tracer.root, str(node.target))
                else:
                    args, kwargs = cast(Any, map_arg((node.args, node.kwargs), values.__getitem__))
                    on_host = {"device": "cpu"} if "device" in kwargs else {}
                    values[node] = cast(Any, node.target)(*args, **{**kwargs, **on_host})
        return values[nodes[-1]]

    def _positions(self, index: Any) -> Sequence[Any]:
        """A constant mask selects a fixed number of elements."""
        if index is None or index.dtype != torch.bool or not self.is_constant(index):
            return [index]
        mask = self._value_of(index)
        with outside_the_trace():
            return [axis.clone() for axis in mask.nonzero(as_tuple=True)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.namespace == "prim" or self._replaying_views:
            return func(*args, **kwargs)
        if func in _TAKES_MASKS:
            args = args[0], [x for index in args[1] for x in self._positions(index)], *args[2:]
        elif _READS_VALUES.intersection(func.tags):
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
            if all(map(self.is_constant, tensors)):
                args, kwargs = tree_map_only(torch.Tensor, self._value_of, (args, kwargs))
                with outside_the_trace():
                    return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs["device"] = self._device
        last = next(iter(reversed(self._tracer.graph.nodes)), None)
        if func is aten.lift_fresh.default:
            result = func(*args)
        else:
            traced, keywords = tree_map_only(torch.Tensor, self._traced, (args, kwargs))
            result = func(*traced, **keywords)
            if func._schema.is_mutable and result is traced[0]:
                result = args[0]
        self._label_nodes_after(last, result)
        return result

    def _label_nodes_after(self, last: Node | None, result: Any) -> None:
        # A gradient belongs to the layer and the line of its forward op.
        backward = torch._C._current_autograd_node()
        label = self._forward_of.get(backward._sequence_nr()) if backward else None
        if label is None:
            line = users_line(traceback.walk_stack(sys._getframe()))
            label = {"layer": self.layers[-1] if self.layers else "", "line": line}
            self._forward_of.setdefault(_get_sequence_nr() - 1, label)
        for node in reversed(self._tracer.graph.nodes):
            if node is last:
                break
            node.meta |= label
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if not all(isinstance(size, int) for size in tensor.shape):
                refusal = dynamic_shape()
                raise Error(f"{label['line']}: {refusal.cause}. {refusal.remedy}.")


# Gives the step's outputs by name.
TracedFunction = Callable[[Recorder], Mapping[str, torch.Tensor]]
USE_WHERE = "Compute both sides and choose with torch.where, and keep shapes fixed"
