"""Runs on the host what hooks ask of the model's graph and a step does not give."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator_api.capture.steps import Arrays
from estimator_api.tf.graph import ancestors, eagerly, tf, writes
from estimator_api.tf.replay import Replay
from frontends.extras import require

_SessionInterface = require("tensorflow.python.client.session").SessionInterface


class HostGraph:
    """The part of a graph that leads to `targets`, from the tensors and ops that are `given`."""

    def __init__(self, targets: list[Any], given: Callable[[Any], bool]) -> None:
        self._targets = targets
        # Names of the tensors that the caller supplies.
        self.inputs: dict[str, Any] = {}

        def is_given(element: Any) -> bool:
            if (found := given(element)) and not isinstance(element, tf.Operation):
                self.inputs[element.name] = element
            return found

        roots = [getattr(x, "op", x) for x in targets if not is_given(x)]
        self.ops = ancestors(roots, stop_at=is_given)
        self.reads = [op.name for op in self.ops if op.type == "VarHandleOp"]
        self.writes = list({name: None for op in self.ops for name in writes(op)})
        self._variables: dict[str, Any] = {}
        self._function = tf.function(self._trace, autograph=False)
        self._function._omit_frequent_tracing_warning = True

    def _trace(self, inputs: Mapping[str, Any], seed: Any, count: Any) -> list[Any]:
        handles = {f"{name}:0": variable.handle for name, variable in self._variables.items()}
        replay = Replay(self._targets[0].graph, {**inputs, **handles}, seed, count)
        replay.run(self.ops)
        return [None if isinstance(x, tf.Operation) else replay.value(x) for x in self._targets]

    def run(
        self, inputs: Mapping[str, Any], state: Arrays, seed: int, count: int
    ) -> tuple[list[Any], Arrays]:
        """The targets' values, and the variables that they wrote."""
        if not self.ops:
            return [inputs.get(x.name) for x in self._targets], {}
        with eagerly(), tf.device("CPU"):
            for name in self.reads:
                if name in self._variables:
                    self._variables[name].assign(state[name])
                else:
                    self._variables[name] = tf.Variable(state[name])
            given = {name: tf.constant(inputs[name], x.dtype) for name, x in self.inputs.items()}
            results = self._function(given, tf.constant(seed, tf.uint32), tf.constant(count))
            written = {name: np.array(self._variables[name].numpy()) for name in self.writes}
        return [None if x is None else x.numpy() for x in results], written


class GraphSession(_SessionInterface):
    """The estimator's session, as the type that a Saver insists on."""

    def __init__(self, session: Any, graph: Any) -> None:
        self._session, self._graph = session, graph

    @property
    def graph(self) -> Any:
        return self._graph

    def run(self, fetches: Any, feed_dict: Any = None, *_: Any, **__: Any) -> Any:
        return self._session.run(fetches, feed_dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)
