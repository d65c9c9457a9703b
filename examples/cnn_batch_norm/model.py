"""A convolutional classifier with batch norm, in Keras layers."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from estimator_api import EstimatorSpec, ModeKeys
from estimator_api.params import chosen_word
from estimator_api.tf.optimizers import minimize

POOLS = {"max": layers.MaxPooling2D, "average": layers.AveragePooling2D}
CLASSES = 10


def network(settings: dict[str, Any]) -> keras.Sequential:
    pool = chosen_word(settings["pooling"], POOLS, "model: pooling")
    model = keras.Sequential(name="cnn")
    for number, filters in enumerate(settings["filters"], 1):
        model.add(layers.Conv2D(filters, 3, padding="same", use_bias=False, name=f"conv{number}"))
        model.add(layers.BatchNormalization(momentum=0.9, name=f"norm{number}"))
        model.add(layers.Activation(settings["activation_fn"].lower()))
        model.add(pool(2, name=f"pool{number}"))
    model.add(layers.Flatten())
    model.add(layers.Dropout(settings["dropout"]))
    model.add(layers.Dense(CLASSES, name="logits"))
    return model


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> EstimatorSpec:
    logits = network(params["model"])(features, training=mode == ModeKeys.TRAIN)
    classes = tf.argmax(logits, -1, tf.int32)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"logits": logits, "classes": classes})

    with tf.name_scope("loss"):
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    if mode == ModeKeys.TRAIN:
        return EstimatorSpec(mode, loss=loss, train_op=minimize(loss, params["optimizer"]))
    accuracy = tf.compat.v1.metrics.accuracy(labels, classes)
    return EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})
