"""Writes model.onnx, a small classifier with random weights, and in.npz, a batch of 8 for it."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
classifier (float[batch, 32] x) => (float[batch, 10] probabilities) {
    [hidden] sums = Gemm(x, w1, b1)
    [relu] features = Relu(sums)
    [logits] scores = Gemm(features, w2, b2)
    [softmax] probabilities = Softmax(scores)
}
"""
SHAPES = {"w1": (32, 48), "b1": (48,), "w2": (48, 10), "b2": (10,)}

rng, model = np.random.default_rng(0), parser.parse_model(GRAPH)
for name, shape in SHAPES.items():
    weight = rng.standard_normal(shape, np.float32) / 6
    model.graph.initializer.append(numpy_helper.from_array(weight, name))
onnx.save(model, "model.onnx")
np.savez("in.npz", x=rng.standard_normal((8, 32), np.float32))
print("Wrote model.onnx and in.npz")
