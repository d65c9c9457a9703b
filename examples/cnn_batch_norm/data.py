"""MNIST as tf.data datasets, each image 28x28x1."""

from typing import Any

import tensorflow as tf

from estimator_api.mnist import load_mnist


def train_input_fn(params: dict[str, Any]) -> tf.data.Dataset:
    settings = params["train_input"]
    images, labels = load_mnist("train", settings.get("data_dir"))
    dataset = tf.data.Dataset.from_tensor_slices((images.reshape(-1, 28, 28, 1), labels))
    if settings["shuffle"]:
        dataset = dataset.shuffle(len(labels))
    return dataset.repeat().batch(settings["batch_size"])


def eval_input_fn(params: dict[str, Any]) -> tf.data.Dataset:
    settings = params["eval_input"]
    images, labels = load_mnist("test", settings.get("data_dir"))
    dataset = tf.data.Dataset.from_tensor_slices((images.reshape(-1, 28, 28, 1), labels))
    return dataset.batch(settings["batch_size"])
