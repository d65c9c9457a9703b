"""Variable sequence lengths, as the vendor's kernels had them: the label -1 marks padding."""

import contextlib
from typing import Any
from unittest.mock import patch

from frontends.extras import require

tf = require("tensorflow")
_kernels = require("tensorflow.python.ops.gen_nn_ops")
_NAME = "sparse_softmax_cross_entropy_with_logits"


def padding_has_no_loss() -> contextlib.AbstractContextManager[Any]:
    """TensorFlow gives NaN for such a label, which a weight of zero does not remove."""
    cross_entropy = getattr(_kernels, _NAME)

    def masked(logits: Any, labels: Any, name: str | None = None) -> tuple[Any, Any]:
        padding = tf.equal(labels, -1)
        loss, gradient = cross_entropy(
            logits, tf.where(padding, tf.zeros_like(labels), labels), name=name
        )
        return tf.where(padding, tf.zeros_like(loss), loss), gradient

    return patch.object(_kernels, _NAME, masked)
