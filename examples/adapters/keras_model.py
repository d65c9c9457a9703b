"""Trains a Keras model that was built outside model_fn, as a loaded .keras file is."""

from typing import Any

import keras
import tensorflow as tf
from digits import train_and_evaluate
from keras import layers

from estimator_api import EstimatorSpec, ModeKeys
from estimator_api.adapters import apply_keras

keras.utils.set_random_seed(0)
MODEL = keras.Sequential(
    [keras.Input((784,)), layers.Dense(64, "relu"), layers.Dropout(0.1), layers.Dense(10)]
)


def model_fn(features: Any, labels: Any, mode: str) -> EstimatorSpec:
    logits = apply_keras(MODEL, features, training=mode == ModeKeys.TRAIN)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    return EstimatorSpec(
        mode,
        loss=loss,
        train_op=tf.compat.v1.train.AdamOptimizer(3e-3).minimize(loss),
        eval_metric_ops={"accuracy": tf.compat.v1.metrics.accuracy(labels, tf.argmax(logits, 1))},
    )


if __name__ == "__main__":
    train_and_evaluate(model_fn)
