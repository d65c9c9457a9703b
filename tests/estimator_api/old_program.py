"""A program with the habits of code for the vendor's container. It never names waferc."""

import json
import sys

import numpy as np
import tensorflow as tf
from cerebras.pb.common.tri_state_pb2 import TS_ENABLED
from cerebras.pb.stack.full_pb2 import FullConfig
from cerebras.tf import cs_estimator, cs_estimator_spec
from cerebras.tf.run_config import CSRunConfig
from cerebras.tf.summary import cs1_enable_summaries
from cerebras.tf.tf_helper import GetWeights, summary_layer
from tensorflow.keras.mixed_precision.experimental import Policy
from tensorflow.keras.optimizers import Adam
from tensorflow_estimator.python.estimator.estimator import Estimator

v1 = tf.compat.v1
X = np.random.default_rng(0).standard_normal((21, 5)).astype(np.float32)
Y = X[:, :3].argmax(1)


class Spec(cs_estimator_spec.CSEstimatorSpec):
    def __new__(cls, mode, **fields):
        return super().__new__(cls, mode, **fields)


class Twins(tf.keras.layers.Layer):
    def __init__(self):
        super().__init__(name="twins", dtype=Policy("float32", loss_scale=None))
        self.dtype_policy = self._dtype_policy
        self.compute_dtype = self._dtype_policy.compute_dtype
        shared = tf.keras.initializers.TruncatedNormal(stddev=0.5)
        self.both = [tf.keras.layers.Dense(3, kernel_initializer=shared, name=x) for x in "ab"]

    def call(self, x):
        return self.both[0](x) + self.both[1](x)


def model_fn(features, labels, mode):
    logits = summary_layer(v1.layers.dense(Twins()(features["x"]), 3, name="head"))
    tracker = tf.keras.layers.BatchNormalization(momentum=0.0, input_shape=(5,), name="seen")
    tracker = tf.keras.Sequential([tracker])
    tracker(features["x"], training=mode == tf.estimator.ModeKeys.TRAIN)
    if mode == tf.estimator.ModeKeys.PREDICT:
        exports = {"logits": tf.estimator.export.PredictOutput(logits)}
        return tf.estimator.EstimatorSpec(mode, logits, export_outputs=exports)
    loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
    optimizer = Adam(lr=0.05)
    optimizer.iterations = v1.train.get_global_step()
    train_op = optimizer.get_updates(loss, v1.trainable_variables("twins|head"))

    def metrics(logits, labels):
        return {"accuracy": v1.metrics.accuracy(labels, tf.argmax(logits, 1))}

    return Spec(mode, loss=loss, train_op=train_op, host_call=(metrics, [logits, labels], []))


def main(folder):
    v1.disable_eager_execution()
    endless, once = (
        v1.estimator.inputs.numpy_input_fn({"x": X}, Y, 7, epochs, False) for epochs in (None, 1)
    )
    settings = FullConfig()
    settings.placement.wrap = TS_ENABLED
    settings.matching.disabled.append("Gather")
    stack = {"ir_mode": "mlir-cirh", "config": settings, "target": "32x32"}
    config = CSRunConfig("0.0.0.0:9000", stack_params=stack, save_checkpoints_steps=3)
    estimator = cs_estimator.CerebrasEstimator(model_fn, folder, config=config)
    with cs1_enable_summaries():
        estimator.compile(endless, validate_only=True)
        estimator.train(endless, max_steps=6)

    last = tf.train.latest_checkpoint(folder)
    warm = tf.estimator.WarmStartSettings(last, [".*"])
    results, _ = tf.estimator.train_and_evaluate(
        Estimator(model_fn, f"{folder}/warm", tf.estimator.RunConfig(device_fn=None), None, warm),
        tf.estimator.TrainSpec(endless, 7),
        tf.estimator.EvalSpec(once),
    )
    found = {
        "checkpoints": list(tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths),
        "weights": {name: value.tolist() for name, value in GetWeights(last)},
        "head": tf.train.load_variable(folder, "head/kernel").tolist(),
        "logits": np.stack(list(estimator.predict(once))).tolist(),
        "x": X.tolist(),
        "warm": results,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
