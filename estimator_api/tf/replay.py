"""Copies ops of a captured graph into the function being traced."""

from collections.abc import Iterable, Mapping
from typing import Any

from estimator_api.tf import randomness
from estimator_api.tf.graph import ancestors, tf

# They say nothing once the graph is one XLA function.
_DROPPED_ATTRIBUTES = ("_class", "_gradient_op_type", "_lower_using_switch_merge")


class Replay:
    """Ops are known by name. `given` holds the values of placeholders and variable handles."""

    def __init__(self, graph: Any, given: Mapping[str, Any], seed: Any, step: Any) -> None:
        self._target = tf.compat.v1.get_default_graph()
        self._seed, self._step = seed, step
        self._done: dict[str, list[Any]] = {name: [value] for name, value in given.items()}
        for function in graph._functions.values():  # The bodies of loops and branches.
            self._target._add_function_recursive(function)

    def run(self, ops: Iterable[Any]) -> None:
        for op in ops:
            if op.name not in self._done:
                self._done[op.name] = self._copy(op, list(map(self.value, op.inputs)))

    def value(self, tensor: Any) -> Any:
        return self._done[tensor.op.name][tensor.value_index]

    def value_now(self, tensor: Any, variables: Iterable[str]) -> Any:
        """Computes a tensor again from the present values of `variables`."""
        again: dict[str, list[Any]] = {name: self._done[name] for name in variables}

        def newest(x: Any) -> Any:
            return again.get(x.op.name, self._done[x.op.name])[x.value_index]

        for op in ancestors([tensor.op], controls=False):
            if any(x.op.name in again for x in op.inputs) and not writes(op):
                again[op.name] = self._copy(op, list(map(newest, op.inputs)))
        return newest(tensor)

    def _copy(self, op: Any, inputs: list[Any]) -> list[Any]:
        if randomness.is_random(op):
            with tf.name_scope(op.name + "/"):
                return [randomness.draw(op, inputs, self._seed, self._step)]
        attributes = {k: v for k, v in op.node_def.attr.items() if k not in _DROPPED_ATTRIBUTES}
        types = [tensor.dtype for tensor in op.outputs]
        copy = self._target.create_op(op.type, inputs, types, name=op.name, attrs=attributes)
        return copy.outputs


def writes(op: Any) -> list[str]:
    """The variables that an op may change. One that calls a function may change any it takes."""
    if op.type in ("ReadVariableOp", "VarIsInitializedOp", "VariableShape", "ResourceGather"):
        return []
    return [tensor.op.name for tensor in op.inputs if tensor.op.type == "VarHandleOp"]
