"""An input_fn that returns tensors, or needs a graph as TensorFlow's Estimator gave it one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from frontends.extras import require

tf = require("tensorflow")
v1 = tf.compat.v1


def open_input(open_dataset: Callable[[int], Any], seed: int) -> Any:
    """What input_fn returns, if that works eagerly; otherwise its batches from a session."""
    if not tf.executing_eagerly():
        return _in_graph(open_dataset, seed)
    try:
        dataset = open_dataset(seed)
    except RuntimeError as error:
        if "eager" not in str(error):
            raise
        return _in_graph(open_dataset, seed)
    return _in_graph(open_dataset, seed) if _is_tensors(dataset) else dataset


def _is_tensors(result: Any) -> bool:
    if not isinstance(result, tuple | dict):
        return tf.is_tensor(result)
    leaves = [leaf for leaf in tf.nest.flatten(result) if leaf is not None]
    return bool(leaves) and all(map(tf.is_tensor, leaves))


def _in_graph(open_dataset: Callable[[int], Any], seed: int) -> Any:
    with tf.Graph().as_default() as graph:
        v1.set_random_seed(seed)
        result = open_dataset(seed)
        if isinstance(result, tf.data.Dataset):
            result = v1.data.make_initializable_iterator(result).get_next()
        elif not _is_tensors(result):
            return result
        variables = [v1.global_variables_initializer(), v1.local_variables_initializer()]
        iterators = [op for op in graph.get_operations() if op.type == "MakeIterator"]
        return GraphInput(graph, result, [variables, v1.tables_initializer(), iterators])


class GraphInput:
    def __init__(self, graph: Any, tensors: Any, setup: list[Any]) -> None:
        self._graph, self._tensors, self._setup = graph, tensors, setup

    def __iter__(self) -> Iterator[Any]:
        parts = self._tensors if isinstance(self._tensors, tuple) else (self._tensors,)
        wanted = tuple(part for part in parts if part is not None)
        coordinator = tf.train.Coordinator()
        with contextlib.closing(v1.Session(graph=self._graph)) as session:
            for op in self._setup:
                session.run(op)
            for runner in self._graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
                runner.create_threads(session, coordinator, daemon=True, start=True)
            try:
                while True:
                    yield session.run(wanted)
            except tf.errors.OutOfRangeError:
                coordinator.raise_requested_exception()
            finally:
                coordinator.request_stop()
