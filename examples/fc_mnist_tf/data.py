"""MNIST as tf.data datasets, each image a row of 784 pixels."""

from typing import Any, Literal

import tensorflow as tf

from estimator_api.mnist import load_mnist


def samples(split: Literal["train", "test"], settings: dict[str, Any]) -> tf.data.Dataset:
    images, labels = load_mnist(split, settings.get("data_dir"))
    columns: Any = {"image": images}, labels
    return tf.data.Dataset.from_tensor_slices(columns)


def train_input_fn(params: dict[str, Any]) -> tf.data.Dataset:
    settings = params["train_input"]
    dataset = samples("train", settings)
    if settings["shuffle"]:
        dataset = dataset.shuffle(dataset.cardinality())
    return dataset.repeat().batch(settings["batch_size"])


def eval_input_fn(params: dict[str, Any]) -> tf.data.Dataset:
    settings = params["eval_input"]
    return samples("test", settings).batch(settings["batch_size"])
