"""A PyTorch module as a JAX function, whose gradient is the one that PyTorch's autograd gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node

from dialects.nn import Builder, TensorSpec, Value, apply_jax, interpret
from frontends.checks import CheckingBuilder
from frontends.torch.capture import capture
from frontends.torch.graph import Graph, LiftedTensor, ancestors
from frontends.torch.importer import Importer
from frontends.torch.modules import is_array, slots_of, traced_input
from frontends.torch.nesting import leaves, map_leaves
from frontends.torch.recorder import Recorder

Arrays = dict[Node, Any]
_INPUT, _RESULT, _COTANGENT, _GRADIENT = "input", "result", "cotangent of ", "gradient of "


def _is_input(value: Any) -> bool:
    return is_array(value) or isinstance(value, float)


class TorchFunction:
    """`variables` are the tensors of `state_dict` that the module uses, and any that it changes.

    Only arrays among the arguments are inputs; a flag or a count is fixed.
    """

    def __init__(self, module: Any, args: Any, kwargs: Any, training: bool) -> None:
        self._module, self._training = module, training
        self._arguments = map_leaves(lambda _, x: jnp.asarray(x), (args, kwargs), "", _is_input)
        self._result: Any = None
        self._graph = graph = capture(type(module).__name__, self._step, slots_of(module), training)
        saved = module.state_dict().keys()
        self.variables: list[LiftedTensor] = [x for x in graph.held if x.update or x.name in saved]

    def _step(self, recorder: Recorder) -> dict[str, torch.Tensor]:
        def as_input(name: str, x: Any) -> torch.Tensor:
            # PyTorch's indices are int64, and JAX has narrowed them.
            like = jax.ShapeDtypeStruct(x.shape, np.int64 if x.dtype == np.int32 else x.dtype)
            tensor = traced_input(recorder, name, like)
            if tensor.is_floating_point():
                sources[name] = tensor.requires_grad_()
            # The module may write to its input, which autograd forbids for a leaf.
            return tensor.clone()

        sources = {name: x for name, x in self._module.named_parameters() if x.requires_grad}
        with torch.no_grad():
            self._module.train(self._training)
        recorder.settle()
        with torch.enable_grad():
            args, kwargs = map_leaves(as_input, self._arguments, _INPUT, is_array)
            result = self._module(*args, **kwargs)
        results = leaves(result, _RESULT)
        self._result = map_leaves(lambda name, _: _Named(name), result, _RESULT)
        ends = {name: x for name, x in results.items() if x.requires_grad}
        if not ends:
            return results
        seeds = [recorder.input(_COTANGENT + name, x.shape, x.dtype) for name, x in ends.items()]
        # Unlike autograd.grad, this also reaches into a reentrant checkpoint.
        for source in sources.values():
            source.grad = None
        torch.autograd.backward(list(ends.values()), seeds)
        found = {name: x.grad for name, x in sources.items() if x.grad is not None}
        return results | {_GRADIENT + name: gradient for name, gradient in found.items()}

    def __call__(
        self, variables: Mapping[str, Any], new_key: Callable[[], jax.Array]
    ) -> tuple[Any, dict[str, Any]]:
        """The module's result, and the next values of the variables that it changes."""
        graph = self._graph
        given = {**variables, **leaves(self._arguments, _INPUT, is_array)}
        sources = {x.name: x.node for x in self.variables} | graph.inputs
        seeds, gradients = (
            _with_prefix(graph.inputs, _COTANGENT),
            _with_prefix(graph.outputs, _GRADIENT),
        )
        results = {name: x for name, x in graph.outputs.items() if name.startswith(_RESULT)}
        updates = {x.name: x.update for x in self.variables if x.update}
        saved = _saved_for_backward(list(gradients.values()), list(seeds.values()))
        saved = [node for node in saved if node.op == "call_function" or node in sources.values()]

        def forward(values: dict[str, Any]) -> tuple[Any, list[Any]]:
            known = {sources[name]: x for name, x in values.items()}
            wanted = [*results.values(), *updates.values(), *saved]
            found = _evaluate(graph, known, wanted, new_key)
            ends = ({name: found[x] for name, x in part.items()} for part in (results, updates))
            return tuple(ends), [found[node] for node in saved]

        def backward(residuals: list[Any], cotangents: Any) -> tuple[dict[str, Any]]:
            known = dict(zip(saved, residuals))
            known |= {node: cotangents[0][name] for name, node in seeds.items()}
            found = _evaluate(graph, known, list(gradients.values()), new_key)
            return ({name: found.get(cast(Node, gradients.get(name))) for name in given},)

        function = jax.custom_vjp(lambda values: forward(values)[0])
        function.defvjp(forward, backward)
        outputs, changed = function(given)
        named = lambda x: isinstance(x, _Named)  # noqa: E731
        return map_leaves(lambda _, name: outputs[name], self._result, "", named), changed


class _Named(str):
    """Stands in the module's result for the tensor of this name."""


def _with_prefix(nodes: Mapping[str, Node], prefix: str) -> dict[str, Node]:
    return {name.removeprefix(prefix): x for name, x in nodes.items() if name.startswith(prefix)}


def _saved_for_backward(gradients: Sequence[Node], seeds: Sequence[Node]) -> list[Node]:
    """The values that need no cotangent, and that the gradients read directly."""
    later, saved = set(seeds), set(gradients)
    for node in ancestors(gradients):
        if later.intersection(node.all_input_nodes):
            later.add(node)
            saved.update(node.all_input_nodes)
    return sorted(saved - later)


def _evaluate(
    graph: Graph, known: Arrays, wanted: Sequence[Node], new_key: Callable[[], jax.Array]
) -> Arrays:
    feeds: dict[str, Any] = {}

    def bits(builder: Builder, shape: Sequence[int]) -> Value:
        name = f"bits {len(feeds)}"
        feeds[name] = jax.random.bits(new_key(), shape, jnp.uint32)
        return builder.input(name, TensorSpec(tuple(shape), "uint32"))

    importer = Importer(CheckingBuilder(), bits)
    for node, value in known.items():
        importer.input(node.name, node)
        feeds[node.name] = value
    for held in graph.held:
        if held.node not in known:
            importer.weight(held.name, held.node, held.tensor)
    importer.outputs({node.name: node for node in wanted})
    outputs = interpret(importer.builder.module, feeds, apply=apply_jax).outputs
    return {node: jnp.asarray(outputs[node.name]) for node in wanted}
