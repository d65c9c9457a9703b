"""Copies ops of a captured graph into the function being traced."""

from collections.abc import Iterable, Mapping
from typing import Any

from estimator_api.tf import randomness
from estimator_api.tf.graph import ancestors, tf, writes

# They say nothing once the graph is one XLA function.
_DROPPED_ATTRIBUTES = ("_class", "_gradient_op_type", "_lower_using_switch_merge")


class Replay:
    """`given` holds, by tensor name, the values of placeholders, variable handles and feeds."""

    def __init__(self, graph: Any, given: Mapping[str, Any], seed: Any, step: Any) -> None:
        self._target = tf.compat.v1.get_default_graph()
        self._seed, self._step = seed, step
        self._values = dict(given)
        for function in graph._functions.values():  # The bodies of loops and branches.
            self._target._add_function_recursive(function)

    def run(self, ops: Iterable[Any]) -> None:
        for op in ops:
            names = [tensor.name for tensor in op.outputs]
            if not names or not all(name in self._values for name in names):
                for name, value in zip(names, self._copy(op, list(map(self.value, op.inputs)))):
                    self._values.setdefault(name, value)

    def value(self, tensor: Any) -> Any:
        return self._values[tensor.name]

    def value_now(self, tensor: Any, variables: Iterable[str]) -> Any:
        """Computes a tensor again from the present values of `variables`."""
        again = {f"{name}:0": self._values[f"{name}:0"] for name in variables}

        def newest(x: Any) -> Any:
            return again[x.name] if x.name in again else self.value(x)

        for op in ancestors([tensor.op], controls=False):
            if any(x.name in again for x in op.inputs) and not writes(op):
                copies = self._copy(op, list(map(newest, op.inputs)))
                again.update(zip((x.name for x in op.outputs), copies))
        return newest(tensor)

    def _copy(self, op: Any, inputs: list[Any]) -> list[Any]:
        if randomness.is_random(op):
            with tf.name_scope(op.name + "/"):
                return [randomness.draw(op, inputs, self._seed, self._step)]
        attributes = {k: v for k, v in op.node_def.attr.items() if k not in _DROPPED_ATTRIBUTES}
        types = [tensor.dtype for tensor in op.outputs]
        copy = self._target.create_op(op.type, inputs, types, name=op.name, attrs=attributes)
        return copy.outputs
