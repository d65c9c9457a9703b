"""An ONNX model as a differentiable JAX function of its inputs and weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from dialects.diagnostics import Error
from dialects.nn import interpret
from frontends.jax.kinks import apply_with_kinks
from frontends.onnx import import_onnx, inputs_to_bind
from frontends.onnx.loading import load
from frontends.refusals import Refusal

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
# The first opset in which BatchNormalization has a training mode.
_TRAINING_OPSET = 14


class OnnxFunction:
    """`weights` are the float initializers that are no scalars and decide no shape.

    `statistics` names those of them that batch norm keeps. In `training`, batch norm uses the
    batch's own, and a call gives their next values.
    """

    def __init__(
        self, source: str | Path | onnx.ModelProto, inputs: Any, training: bool = False
    ) -> None:
        model = _whole_copy(source)
        if training and self._batch_norms(model):
            model = _upgraded(model)
        graph = model.graph
        initialized = {tensor.name for tensor in graph.initializer}
        self.input_names = [value.name for value in graph.input if value.name not in initialized]
        self.output_names = [value.name for value in graph.output]
        self.statistics = {name for node in self._batch_norms(model) for name in node.input[3:]}
        self._updating = _train_batch_norms(graph, initialized) if training else []

        weights = _lift_weights(graph)
        feeds = {name: np.zeros(x.shape, x.dtype) for name, x in self.named(inputs).items()}
        fixed = {name for name in inputs_to_bind(model, feeds | weights) if name in weights}
        self.weights = {name: array for name, array in weights.items() if name not in fixed}
        shapes = {name: feed.shape for name, feed in feeds.items()}
        self._module = import_onnx(model, None, shapes, {name: weights[name] for name in fixed})

    @staticmethod
    def _batch_norms(model: onnx.ModelProto) -> list[onnx.NodeProto]:
        return [node for node in model.graph.node if node.op_type == "BatchNormalization"]

    def named(self, inputs: Any) -> dict[str, Any]:
        """A dict by name, a sequence in the model's order, or the only input."""
        given = inputs
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, tuple | list) else [inputs]
            given = dict(zip(self.input_names, listed))
        if any(name not in given for name in self.input_names):
            raise Error(f"the ONNX model takes {', '.join(self.input_names)}. Give each of them.")
        return {name: given[name] for name in self.input_names}

    def __call__(
        self, inputs: Any, weights: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outputs and the next statistics."""
        values = self.named(inputs) | dict(weights)
        results = interpret(self._module, values, apply=apply_with_kinks).outputs
        updates = {
            statistic: results[new]
            for node in self._updating
            for statistic, new in zip(node.input[3:], node.output[1:])
        }
        return {name: jnp.asarray(results[name]) for name in self.output_names}, updates


def _whole_copy(source: str | Path | onnx.ModelProto) -> onnx.ModelProto:
    """A model to edit, holding the weights that lay in files beside it."""
    loaded, model = load(source), onnx.ModelProto()
    model.CopyFrom(loaded.model)
    for tensor in model.graph.initializer:
        try:
            tensor.CopyFrom(numpy_helper.from_array(loaded.read(tensor), tensor.name))
        except Refusal as refusal:
            raise Error(f"{tensor.name}: {refusal.cause}. {refusal.remedy}.") from None
    return model


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset >= _TRAINING_OPSET:
        return model
    try:
        return version_converter.convert_version(model, _TRAINING_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise Error(
            f"batch norm trains from opset {_TRAINING_OPSET}, and the model's opset {opset} does "
            f"not convert ({str(error)[:200]}). Export it again, or pass training=False."
        ) from None


def _train_batch_norms(graph: onnx.GraphProto, initialized: set[str]) -> list[onnx.NodeProto]:
    """Turns on the training mode, and makes the nodes' results outputs of the graph."""
    updating = []
    for node in graph.node:
        if node.op_type != "BatchNormalization" or not initialized.issuperset(node.input[3:]):
            continue
        kept = [attribute for attribute in node.attribute if attribute.name != "training_mode"]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute("training_mode", 1)])
        node.output[1:] = [f"{node.output[0]}:{part}" for part in ("mean", "variance")]
        known = {value.name for value in graph.output}
        added = [name for name in node.output if name not in known]
        graph.output.extend(map(helper.make_empty_tensor_value_info, added))
        updating.append(node)
    return updating


def _lift_weights(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Turns the initializers that could be trained into inputs."""
    lifted = [x for x in graph.initializer if x.data_type in _FLOATS and x.dims and min(x.dims)]
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in lifted}
    inputs = [value for value in graph.input if value.name not in weights]
    inputs += [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in lifted]
    others = [tensor for tensor in graph.initializer if tensor.name not in weights]
    del graph.input[:], graph.initializer[:]
    graph.input.extend(inputs)
    graph.initializer.extend(others)
    return weights
