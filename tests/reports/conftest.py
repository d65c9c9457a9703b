import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import waferc

HOSTILE_NAMES = (
    '</script><img src=x onerror="alert(1)"><!--',
    "a&amp;b 'q' \"r\" $x^$ ${style} ]]> \\",
    "\x1b[31mred\x07\r\nline\u202e",
    "層/طبقة/слой",
)


def residual_model(names=("first", "second", "third", "last"), width=48, gain=0.1, batch="batch"):
    """Four dense layers, with a skip connection from the first to the last."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for i, (name, x) in enumerate(zip(names, ("x", "a0", "a1", "a2"))):
        values = rng.standard_normal((width, width), np.float32) * np.float32(gain if i else 0.1)
        weights.append(numpy_helper.from_array(values, f"w{i}"))
        nodes.append(helper.make_node("MatMul", [x, f"w{i}"], [f"h{i}"], name))
        nodes.append(helper.make_node("Relu", [f"h{i}"], [f"a{i}"], f"relu{i}"))
    nodes.append(helper.make_node("Add", ["a3", "a0"], ["y"], "skip"))
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [batch, width]) for n in "xy")
    graph = helper.make_graph(nodes, "residual", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def compiled(model, target="12x12", batch=4, **settings):
    return waferc.compile(model, target, dims={"batch": batch}, effort=0, **settings)


@pytest.fixture(scope="session")
def make_model():
    return residual_model


@pytest.fixture(scope="session")
def build():
    return compiled


@pytest.fixture(scope="session")
def residual():
    return compiled(residual_model())


@pytest.fixture(scope="session")
def hostile_names():
    return HOSTILE_NAMES


@pytest.fixture(scope="session")
def hostile():
    return compiled(residual_model(HOSTILE_NAMES))


@pytest.fixture(scope="session")
def two_phases():
    """A host op in the middle, on a damaged fabric."""
    model = residual_model()
    model.graph.node[3].op_type = "Det"
    model.graph.node[3].input[0], model.graph.node[3].output[0] = "square", "det"
    shape = numpy_helper.from_array(np.array([4, 48, 1, 1]), "shape")
    model.graph.initializer.append(shape)
    model.graph.node.insert(3, helper.make_node("Reshape", ["h1", "shape"], ["square"], "view"))
    model.graph.node[5].input[0] = "det"
    target = waferc.Target(
        width=12, height=12, unusable=[{"x": 5, "y": 3, "width": 2, "height": 2}]
    )
    return compiled(model, target, allow_host=True)


@pytest.fixture
def command(run_line):
    return lambda line: run_line(f"waferc {line}")


@pytest.fixture(scope="session")
def deadlocked(tmp_path_factory):
    """Two hand-written kernels that each send before they receive."""

    def kernel(name, x):
        return f"""
        fabric.rect {{name = "{name}", kind = "generic", x = {x}, y = 0, width = 1, height = 1}}
        pe.program "{name}" {{
          pe.buffer {{name = "t", shape = [64], kind = "constant", values = {[x] * 64}}}
          pe.buffer {{name = "u", shape = [64]}}
          pe.send {{buffer = "t", color = {x}}}
          pe.recv {{buffer = "u", color = {1 - x}}}
        }}"""

    rows = [
        [0, 0, 1, 1, 0, 16, 2],
        [1, 0, 1, 1, 0, 8, 16],
        [1, 0, 1, 1, 1, 16, 8],
        [0, 0, 1, 1, 1, 2, 16],
    ]
    file = tmp_path_factory.mktemp("deadlock") / "pair.mlir"
    target = 'fabric.target {name = "2x1", width = 2, height = 1}'
    routes = f'fabric.routes {{name = "both", rows = {rows}}}'
    file.write_text("\n".join([target, kernel("a", 0), kernel("b", 1), routes]))
    return waferc.assemble(file)
