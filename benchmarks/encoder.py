"""A BERT-shaped encoder of any size, in ONNX, with random weights."""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper


def encoder(
    layers: int,
    width: int,
    length: int = 128,
    batch: int = 1,
    vocabulary: int = 30522,
    head_width: int = 64,
    pooled: bool = False,
) -> ModelProto:
    """It takes `ids`, int64[batch, length]. `pooled` gives the mean over each sequence."""
    rng, heads = np.random.default_rng(0), width // head_width
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, (batch, length))
    model = helper.make_model(
        helper.make_graph([], "encoder", [ids], []),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    graph, scope = model.graph, "embeddings"

    def constant(array: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(array, f"w{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def random(scale: float, *shape: int, mean: float = 0) -> str:
        return constant(mean + rng.standard_normal(shape, np.float32) * np.float32(scale))

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{scope}/{kind}_{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def dense(x: str, rows: int, columns: int) -> str:
        return op("Add", op("MatMul", x, random(rows**-0.5, rows, columns)), random(0.01, columns))

    def norm(x: str) -> str:
        return op("LayerNormalization", x, random(0.05, width, mean=1), random(0.01, width))

    def by_head(x: str, perm: list[int]) -> str:
        shape = constant(np.array([batch, length, heads, head_width]))
        return op("Transpose", op("Reshape", dense(x, width, width), shape), perm=perm)

    x = norm(op("Add", op("Gather", random(1, vocabulary, width), "ids"), random(1, length, width)))
    for layer in range(layers):
        scope = f"layer{layer}"
        scores = op("MatMul", by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1]))
        shares = op("Softmax", op("Mul", scores, constant(np.float32(head_width**-0.5))))
        mixed = op("Transpose", op("MatMul", shares, by_head(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        mixed = op("Reshape", mixed, constant(np.array([batch, length, width])))
        x = norm(op("Add", x, dense(mixed, width, width)))
        inner = dense(x, width, 4 * width)
        gate = op("Erf", op("Mul", inner, constant(np.float32(0.5**0.5))))
        gate = op("Mul", op("Add", gate, constant(np.float32(1))), constant(np.float32(0.5)))
        x = norm(op("Add", x, dense(op("Mul", inner, gate), 4 * width, width)))
    x = op("ReduceMean", x, axes=[1], keepdims=0) if pooled else x
    graph.output.append(helper.make_tensor_value_info(x, TensorProto.FLOAT, None))
    return model
