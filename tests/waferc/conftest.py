import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


def _model(nodes, shape, weights):
    rng = np.random.default_rng(0)
    tensors = [
        numpy_helper.from_array((rng.standard_normal(dims) * gain).astype(np.float32), name)
        for name, (dims, gain) in weights.items()
    ]
    x, y = (
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)
        for n, s in (("x", shape), ("y", None))
    )
    graph = helper.make_graph(nodes, "test", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@pytest.fixture
def mlp():
    """331-517-129-7, with a batch dimension to pin."""
    sizes, nodes, weights = (331, 517, 129, 7), [], {}
    for i, (x, y) in enumerate(zip(("x", "a0", "a1"), ("h0", "h1", "y"))):
        weights |= {f"w{i}": (sizes[i : i + 2], sizes[i] ** -0.5), f"b{i}": (sizes[i + 1], 0.1)}
        nodes.append(helper.make_node("Gemm", [x, f"w{i}", f"b{i}"], [y], f"dense{i}"))
        nodes += [helper.make_node("Relu", [y], [f"a{i}"], f"relu{i}")] * (y != "y")
    return _model(nodes, ["batch", 331], weights)


@pytest.fixture
def cnn():
    nodes = [
        helper.make_node("Conv", ["x", "k1", "b1"], ["c1"], "conv1", pads=[1, 2, 1, 0]),
        helper.make_node("Relu", ["c1"], ["r1"], "relu"),
        helper.make_node("MaxPool", ["r1"], ["p1"], "pool", kernel_shape=[3, 2], strides=[2, 2]),
        helper.make_node("Conv", ["p1", "k2"], ["c2"], "conv2", strides=[2, 1]),
        helper.make_node("Flatten", ["c2"], ["flat"], "flatten"),
        helper.make_node("MatMul", ["flat", "w"], ["logits"], "dense"),
        helper.make_node("Softmax", ["logits"], ["y"], "softmax"),
    ]
    weights = {
        "k1": ((7, 3, 3, 3), 0.2),
        "b1": (7, 0.1),
        "k2": ((5, 7, 2, 3), 0.15),
        "w": ((100, 11), 0.1),
    }
    return _model(nodes, ["batch", 3, 17, 15], weights)
