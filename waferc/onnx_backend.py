"""The `onnx.backend` interface. Every run goes through the whole compiler and the wafer model."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

import waferc
from frontends.onnx import import_onnx, inputs_to_bind


class PreparedModel(BackendRep):
    """Compiles at the first run, and again when shapes or the values of bound inputs change.

    `bound` names the inputs that the last run fixed as constants, such as a Reshape's shape.
    """

    def __init__(self, model: ModelProto, options: Mapping[str, Any]) -> None:
        self.model, self.options = model, options
        self.bound: list[str] = []
        self._key: Hashable = None
        self._program: Any = None

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        feeds = self._feeds(inputs)
        if self._key_of(feeds) != self._key:
            self._key, self.bound = None, inputs_to_bind(self.model, feeds)
            shapes = {name: feed.shape for name, feed in feeds.items()}
            bound = {name: feeds[name] for name in self.bound}
            module = import_onnx(self.model, shapes=shapes, bound=bound)
            self._program = waferc.compile(module, **self.options)
            self._key = self._key_of(feeds)
        free = {name: feed for name, feed in feeds.items() if name not in self.bound}
        outputs = self._program.run(free, **kwargs)
        names = [value.name for value in self.model.graph.output]
        return namedtupledict("Outputs", names)(*(outputs[name] for name in names))

    def _key_of(self, feeds: Mapping[str, np.ndarray]) -> Hashable:
        return tuple(
            (name, feed.shape, feed.tobytes() if name in self.bound else None)
            for name, feed in feeds.items()
        )

    def _feeds(self, inputs: Any) -> dict[str, np.ndarray]:
        if not isinstance(inputs, Mapping):
            weights = {tensor.name for tensor in self.model.graph.initializer}
            names = [value.name for value in self.model.graph.input if value.name not in weights]
            inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(inputs) != len(names):
                raise waferc.Error(f"the model takes the inputs {names}, but got {len(inputs)}.")
            inputs = dict(zip(names, inputs))
        return {name: _array(name, feed) for name, feed in inputs.items()}


def _array(name: str, feed: Any) -> np.ndarray:
    try:
        return numpy_helper.to_array(feed) if isinstance(feed, TensorProto) else np.asarray(feed)
    except ValueError:
        raise waferc.Error(f"input {name!r}: it is not a tensor. Feed one array.") from None


class WafercBackend(Backend):
    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Keyword arguments, such as `target`, go to `waferc.compile`."""
        if not cls.supports_device(device):
            raise waferc.Error(f"device {device!r}: the wafer model runs on the CPU. Use 'CPU'.")
        # onnx's test runner passes each case's tolerances along.
        return PreparedModel(model, {k: v for k, v in kwargs.items() if k not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


prepare = WafercBackend.prepare
run_model = WafercBackend.run_model
run_node = WafercBackend.run_node
supports_device = WafercBackend.supports_device
is_compatible = WafercBackend.is_compatible
