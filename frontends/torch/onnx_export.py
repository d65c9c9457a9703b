"""PyTorch modules, through their ONNX export."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error
from frontends.extras import require
from frontends.jax.functions import first_lines
from frontends.onnx import import_onnx
from frontends.trees import bind_examples, named_outputs

_OPSET = 18
# The attribute under which the exported wrapper holds the module.
_INNER = "module"


def import_torch(module: Any, example_inputs: Any) -> ModuleOp:
    return import_onnx(export_torch(module, example_inputs)[0])


def export_torch(module: Any, example_inputs: Any) -> tuple[onnx.ModelProto, Any, list[str]]:
    """The module in evaluation mode, with its weights' own names; its result; its inputs."""
    torch = require("torch")
    bound = bind_examples(module.forward, example_inputs)
    examples = {
        name: x if torch.is_tensor(x) else torch.tensor(np.asarray(x))
        for name, x in bound.leaves.items()
    }

    def call(*leaves: Any) -> Any:
        result = bound.call(module, dict(zip(examples, leaves)))
        return dict(result) if isinstance(result, Mapping) else result

    wrapper = torch.nn.Module()
    wrapper.add_module(_INNER, module)
    wrapper.forward = lambda *leaves: tuple(named_outputs(call(*leaves)).values())
    modes = {part: part.training for part in module.modules()}
    exported = io.BytesIO()
    try:
        wrapper.eval()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            result = call(*examples.values())
            # Folding and merging equal weights would leave nothing to fine-tune by name.
            torch.onnx.export(
                wrapper, tuple(examples.values()), exported, dynamo=False, opset_version=_OPSET,
                input_names=list(examples), output_names=list(named_outputs(result)),
                do_constant_folding=False, keep_initializers_as_inputs=True,
            )  # fmt: skip
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise Error(
            f"{type(module).__name__}: PyTorch cannot export it to ONNX: {first_lines(error)}\n"
            "Make torch.onnx.export work with these example_inputs."
        ) from error
    finally:
        for part, training in modes.items():
            part.training = training
    return _without_wrapper(onnx.load_from_string(exported.getvalue())), result, list(examples)


def _without_wrapper(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    weights = {tensor.name: tensor.name.removeprefix(f"{_INNER}.") for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    taken = {value.name for value in [*inputs, *graph.output]}
    weights = {old: new for old, new in weights.items() if new not in taken and old not in taken}
    del graph.input[:]
    graph.input.extend(inputs)
    for tensor in graph.initializer:
        tensor.name = weights.get(tensor.name, tensor.name)
    _rename(graph, weights)
    return model


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.name = node.name.removeprefix(f"/{_INNER}/")
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)
