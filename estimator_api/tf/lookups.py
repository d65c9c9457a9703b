"""Gradients of embeddings: dense, since optimizers handle sparse ones with shapes that depend on
data, and yet with the rows left alone that TensorFlow's sparse updates leave alone."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from frontends.extras import require

tf = require("tensorflow")
_registry = require("tensorflow.python.framework.ops")._gradient_registry._registry
_Dense = require("tensorflow.python.training.optimizer")._DenseResourceVariableProcessor

_LOOKUPS = ("ResourceGather", "GatherV2")
# For the other optimizers, a row with no gradient moves as it does in a dense update.
_SKIP_UNUSED_ROWS = tuple(
    getattr(tf.compat.v1.train, f"{name}Optimizer")
    for name in (
        "Adadelta", "AdagradDA", "Ftrl", "Momentum", "ProximalAdagrad", "ProximalGradientDescent",
        "RMSProp",
    )
)  # fmt: skip


class Lookups:
    def __init__(self) -> None:
        # The rows behind each gradient that would have been sparse, by tensor and by variable.
        self._of_gradient: dict[int, tuple[Any, Any]] = {}
        self._of_variable: dict[str, list[Any] | None] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # A GradientTape ignores a graph's gradient_override_map, so the registry's entries change.
        dense = {
            name: _registry[name]
            | {"type": functools.partial(self._dense, _registry[name]["type"])}
            for name in _LOOKUPS
        }
        update = _Dense.update_op

        def update_rows(processor: Any, optimizer: Any, gradient: Any) -> Any:
            weight = processor.target()
            rows = self._of_variable.get(weight.op.name)
            if not rows or not isinstance(optimizer, _SKIP_UNUSED_ROWS):
                return update(processor, optimizer, gradient)
            slots = [optimizer.get_slot(weight, name) for name in optimizer.get_slot_names()]
            before = [(x, x.read_value()) for x in (weight, *slots) if x is not None]
            with tf.control_dependencies([update(processor, optimizer, gradient)]):
                used = _used(weight, rows, gradient)
                return tf.group([x.assign(tf.where(used, x, old)) for x, old in before])

        with patch.dict(_registry, dense), patch.object(_Dense, "update_op", update_rows):
            yield

    def _dense(self, sparse: Any, op: Any, gradient: Any) -> list[Any]:
        table, *rest = sparse(op, gradient)
        dense = tf.convert_to_tensor(table)
        if isinstance(table, tf.IndexedSlices):
            self._of_gradient[id(dense)] = dense, table.indices
        return [dense, *rest]

    def note(self, variable: str, gradient: Any) -> None:
        """Records a variable's whole gradient. One dense part makes all of it dense."""
        rows, earlier = self._rows(gradient), self._of_variable.get(variable, [])
        self._of_variable[variable] = None if rows is None or earlier is None else earlier + rows

    def _rows(self, gradient: Any) -> list[Any] | None:
        if id(gradient) in self._of_gradient:
            return [self._of_gradient[id(gradient)][1]]
        if not tf.is_symbolic_tensor(gradient) or gradient.op.type not in ("AddN", "Identity"):
            return None
        parts = [self._rows(part) for part in gradient.op.inputs]
        return None if any(part is None for part in parts) else [x for p in parts for x in p or ()]


def _used(weight: Any, rows: list[Any], gradient: Any) -> Any:
    count, rank = weight.shape[0], weight.shape.rank
    indices = tf.concat([tf.cast(x, tf.int32) for x in rows], 0)
    looked_up = tf.math.unsorted_segment_sum(tf.ones_like(indices), indices, count) > 0
    # A gradient summed over several batches has more rows than this one looked up.
    moved = tf.reduce_any(tf.not_equal(gradient, 0), list(range(1, rank)))
    return tf.reshape(looked_up | moved, [count] + [1] * (rank - 1))
