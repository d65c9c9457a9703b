"""Fine-tunes an ONNX classifier of 784 pixels: `python onnx_file.py [MODEL.onnx]`."""

import sys

import jax
import numpy as np
import onnx
from digits import classifier_spec, train_and_evaluate

from estimator_api import EstimatorSpec, ModeKeys
from estimator_api.adapters import apply_onnx

UNTRAINED = """
<ir_version: 9, opset_import: ["" : 18]>
classifier (float[batch, 784] image) => (float[batch, 10] logits) {
    product = Gemm(image, hidden_weight, hidden_bias)
    hidden = Relu(product)
    logits = Gemm(hidden, logits_weight, logits_bias)
}
"""


def untrained_model() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(UNTRAINED), np.random.default_rng(0)
    for layer, shape in {"hidden": (784, 64), "logits": (64, 10)}.items():
        weights = {"weight": random.normal(0, shape[0] ** -0.5, shape), "bias": np.zeros(shape[1])}
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array.astype(np.float32), f"{layer}_{name}")
            for name, array in weights.items()
        )
    return model


def main(model: str | onnx.ModelProto) -> None:
    def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
        outputs = apply_onnx(model, features, training=mode == ModeKeys.TRAIN)
        return classifier_spec(mode, next(iter(outputs.values())), labels)

    train_and_evaluate(model_fn)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else untrained_model())
