"""A PyTorch module and its example inputs to the nn dialect."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error
from frontends.torch.capture import capture
from frontends.torch.graph import Graph
from frontends.torch.importer import import_graph
from frontends.torch.nesting import IsLeaf, leaves, map_leaves, named_results
from frontends.torch.recorder import Recorder, outside_the_trace
from frontends.torch.slots import Slots
from frontends.torch.tensors import from_numpy
from frontends.trees import bind_examples


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def traced_input(recorder: Recorder, name: str, example: Any) -> torch.Tensor:
    """An input with the shape and type of a tensor, an array or a number."""
    if not is_array(example):
        example = np.asarray(example, np.float32 if isinstance(example, float) else None)
    if isinstance(dtype := example.dtype, np.dtype):
        if dtype.kind in "OUSMm":
            raise Error(f"{name}: an array of type {dtype} holds no numbers. Convert it first.")
        with outside_the_trace():
            dtype = from_numpy(np.zeros((), dtype)).dtype
    return recorder.input(name, example.shape, dtype)


def slots_of(module: torch.nn.Module) -> Slots:
    for part in module.modules() if isinstance(module, torch.nn.Module) else [module]:
        if not isinstance(part, torch.nn.Module) or isinstance(part, torch.jit.ScriptModule):
            raise Error(
                f"a {type(part).__name__} cannot be traced. Give the torch.nn.Module that it was "
                "made from, or export it to ONNX."
            )
    slots = Slots()
    slots.add_module(module)
    return slots


def import_torch(module: Any, example_inputs: Any) -> ModuleOp:
    """The module in evaluation mode. Buffers that it changes are state."""
    seed = torch.initial_seed() % 2**32
    return import_graph(_capture_module(module, example_inputs), random=(seed, 0))


def _capture_module(module: Any, example_inputs: Any) -> Graph:
    slots = slots_of(module)
    examples = bind_examples(module.forward, example_inputs)
    bound, roots = examples.bound, examples.roots

    def step_with(is_input: IsLeaf) -> Callable[[Recorder], Any]:
        def step(recorder: Recorder) -> dict[str, torch.Tensor]:
            call = bound.signature.bind_partial()
            for name, root in roots.items():
                call.arguments[name] = map_leaves(
                    lambda path, x: traced_input(recorder, path, x),
                    bound.arguments[name],
                    root,
                    is_input,
                )
            with torch.no_grad():
                # An override of train() may write to weights, as when it merges an adapter.
                module.eval()
                recorder.settle()
                return named_results(module(*call.args, **call.kwargs))

        return step

    title = type(module).__name__
    numbers = leaves(bound.arguments, is_leaf=lambda x: type(x) in (int, float))
    try:
        graph = capture(title, step_with(lambda x: is_array(x) or type(x) in (int, float)), slots)
    except Error:
        if not numbers:
            raise
        # A Python number is an input if it can be one, and otherwise a setting such as an axis.
        graph = capture(title, step_with(is_array), slots_of(module))
    if not graph.outputs:
        raise Error(f"{title}: it returns no tensors. Return the results to compute.")
    return graph
