"""A fully connected classifier, as Estimator-era TensorFlow writes it."""

from typing import Any

import keras
import tensorflow as tf

from estimator_api import CSEstimatorSpec, ModeKeys
from estimator_api.tf.optimizers import minimize

CLASSES = 10


def accuracy_on_host(labels: Any, classes: Any) -> dict[str, Any]:
    return {"accuracy": tf.compat.v1.metrics.accuracy(labels, classes)}


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> CSEstimatorSpec:
    settings, x = params["model"], features["image"]
    for number, units in enumerate(settings["hidden_sizes"], 1):
        x = keras.layers.Dense(units, settings["activation_fn"].lower(), name=f"hidden{number}")(x)
        x = keras.layers.Dropout(settings["dropout"])(x, training=mode == ModeKeys.TRAIN)
    logits = keras.layers.Dense(CLASSES, name="logits")(x)
    classes = tf.argmax(logits, -1, tf.int32)
    if mode == ModeKeys.PREDICT:
        return CSEstimatorSpec(mode, predictions={"logits": logits, "classes": classes})

    with tf.name_scope("loss"):
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    if mode == ModeKeys.TRAIN:
        return CSEstimatorSpec(mode, loss=loss, train_op=minimize(loss, params["optimizer"]))
    return CSEstimatorSpec(mode, loss=loss, host_call=(accuracy_on_host, [labels, classes]))
