"""`tf.compat.v1.estimator.inputs`."""

from collections.abc import Callable
from typing import Any

from frontends.extras import require


def numpy_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
) -> Callable[[], Any]:
    """Batches run on across epochs. With no queue to size, a shuffle takes in all samples."""

    def input_fn() -> Any:
        samples = require("tensorflow").data.Dataset.from_tensor_slices(x if y is None else (x, y))
        if shuffle:
            samples = samples.shuffle(samples.cardinality())
        return samples.repeat(num_epochs).batch(batch_size)

    return input_fn
