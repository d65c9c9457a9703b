"""A captured graph to the nn dialect."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node, map_arg
from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error, Problem, ShapeError, limits
from dialects.nn import Value, Weight
from frontends.checks import CheckingBuilder
from frontends.refusals import Unsupported
from frontends.torch.graph import Graph, ancestors, example, is_random
from frontends.torch.ops import handler_of
from frontends.torch.ops.call import Call, RandomBits
from frontends.torch.ops.random import counter_bits
from frontends.torch.tensors import declared_type, dtype_of, held_array, is_weight, spec_of

# The state of a step that draws random numbers: a seed, and the count of steps so far.
RANDOM_SEED, RANDOM_STEP = "random_seed", "random_step"
# These do arithmetic on their operands' values, and not only on indices.
_ARITHMETIC = frozenset({
    "__lshift__", "_to_copy", "_unsafe_index_put", "abs", "add", "addmm", "arange",
    "bitwise_left_shift", "bmm", "convert_element_type", "convolution", "copy", "cumprod", "cumsum",
    "index_put", "iota", "mm", "mul", "neg", "pow", "prod", "scatter", "scatter_add",
    "scatter_reduce", "sub", "sum",
})  # fmt: skip


class Importer:
    """Lowers nodes into `builder`. An op with no nn form becomes a problem of the module."""

    def __init__(self, builder: CheckingBuilder, bits: RandomBits) -> None:
        self.builder, self._bits = builder, bits
        self.values: dict[Node, Any] = {}
        self._layers: dict[Node, str] = {}
        self._refused: set[Node] = set()

    def input(self, name: str, node: Node) -> None:
        def make() -> Value:
            return self.builder.input(name, spec_of(example(node)), declared_type(example(node)))

        self.values[node] = _at(name, make)

    def weight(self, name: str, node: Node, tensor: torch.Tensor, is_state: bool = False) -> None:
        def make() -> Value:
            array = None if tensor.is_meta else held_array(tensor)
            data = Weight(spec_of(tensor), array, opaque=bool(name))
            return self.builder.state(name, data) if is_state else self.builder.constant(data, name)

        self._layers[node] = name.rpartition(".")[0]
        with self.builder.in_layer(self._layers[node]):
            self.values[node] = _at(name, make)

    def lower(self, wanted: Iterable[Node]) -> None:
        for node in ancestors(wanted, self.values):
            if node.op == "get_attr":
                self.weight("", node, example(node))
            elif node not in self.values:
                self._lower(node)

    def outputs(self, nodes: Mapping[str, Node]) -> None:
        self.lower(nodes.values())
        for name, node in nodes.items():
            if node not in self._refused:
                self.builder.output(name, self.values[node], declared_type(example(node)))

    def update(self, state: Node, node: Node) -> None:
        self.lower([node])
        if node not in self._refused:
            self.builder.update(self.values[state], self.values[node])

    def _lower(self, node: Node) -> None:
        kind = getattr(node.target, "__name__", "").partition(".")[0]
        # A loss or an update, which no module computes, goes with the layer that feeds it.
        inherited = (self._layers.get(operand) for operand in node.all_input_nodes)
        layer = self._layers[node] = node.meta.get("layer") or next(filter(None, inherited), "")
        try:
            handler = handler_of(node.target)
            if self._refused.intersection(node.all_input_nodes):
                self._refuse(node)
                return
            args: Any = map_arg(node.args, self.values.__getitem__)
            kwargs: Any = map_arg(node.kwargs, self.values.__getitem__)
            call = Call(self.builder, node, self._bits)
            wide = kind in _ARITHMETIC and declared_type(example(node)) in ("int64", "uint64")
            with self.builder.in_layer(layer or kind), self.builder.in_64_bits(wide):
                self.values[node] = self._fitted(handler(call, *args, **kwargs), example(node))
        except (Unsupported, ShapeError) as error:
            where = ", ".join(filter(None, (layer, node.meta.get("line"))))
            cause = getattr(error, "cause", str(error))
            remedy = getattr(error, "remedy", "Write this op in another way")
            self.builder.problem(Problem(f"{where} ({kind})".strip(), cause, remedy))
            self._refuse(node)

    def _refuse(self, node: Node) -> None:
        self._refused.add(node)
        self.values[node] = None

    def _fitted(self, result: Any, like: Any) -> Any:
        """A handler may leave its result in another type, or unstretched."""
        if isinstance(like, tuple | list):
            return [self._fitted(*pair) for pair in zip(result, like)]
        if result is None or like is None:
            return None
        spec, builder = spec_of(like), self.builder
        result = builder.convert(result, spec.dtype)
        resize = builder.reshape if result.spec.size == spec.size else builder.broadcast
        return resize(result, spec.shape)


def _at(name: str, make: Callable[[], Value]) -> Value:
    try:
        return make()
    except Unsupported as error:
        raise Error(f"{name or 'a constant'}: {error.cause}. {error.remedy}.") from None
    except ShapeError as error:
        raise Error(f"{name or 'a constant'}: {error}. Split it into smaller tensors.") from None


def draws_random_numbers(graph: Graph) -> bool:
    return any(map(is_random, ancestors(graph.results)))


def import_graph(
    graph: Graph,
    state: Collection[str] = (),
    random: tuple[int, int] = (0, 0),
    no_weights: bool = False,
) -> ModuleOp:
    """The tensors that the step changes are state, and so are those that `state` names.

    `random` has the first values of RANDOM_SEED and RANDOM_STEP.
    """
    builder, key = CheckingBuilder(limits.MOST_IR_ELEMENTS, saturates=False), []
    if draws_random_numbers(graph):
        names = RANDOM_SEED, RANDOM_STEP
        key = [builder.state(name, np.uint32(word)) for name, word in zip(names, random)]
    importer = Importer(builder, counter_bits(key))
    for name, node in graph.inputs.items():
        importer.input(name, node)
    for held in graph.held:
        tensor = held.tensor.to("meta") if no_weights and is_weight(held.tensor) else held.tensor
        importer.weight(held.name, held.node, tensor, bool(held.update) or held.name in state)
    sources = [*graph.inputs.values(), *(held.node for held in graph.held)]
    if any(dtype_of(example(node)) == torch.float64 for node in sources):
        message = "the model uses float64, which PEs do not hold; it is computed in float32"
        warnings.warn(message, stacklevel=2)
    importer.lower(graph.results)
    importer.outputs(graph.outputs)
    for held in graph.held:
        if held.update:
            importer.update(held.node, held.update)
    if key:
        builder.update(key[1], key[1] + 1)
    builder.output_checks()
    return builder.module
