"""Which assignments a step makes beyond those that its train_op needs.

Eager code, and Keras with it, runs each assignment where it stands. Graph code builds some that
only a hook or a session will run.
"""

from collections.abc import Mapping
from typing import Any

from estimator_api.tf.graph import ModelGraph, ancestors, tf, writes


def implied_writes(
    graph: ModelGraph,
    variables: Mapping[str, Any],
    training: bool,
    asked: set[Any],
    held: list[Any],
) -> tuple[list[Any], list[Any]]:
    """The writes of each step, and those that give a variable its first value.

    `asked` is what the spec depends on, and `held` what hooks and scaffolds keep for later.
    """
    collected = [x for key in graph.get_all_collection_keys() for x in graph.get_collection(key)]
    kept = [op for x in [*held, *collected] if (op := op_of(x, graph))]
    groups = [op for op in graph.get_operations() if op.type == "NoOp"]
    for_later, each_step, once = set(ancestors([*kept, *groups])), [], []
    symbolic = _after_keras_inputs(graph)
    for op, author in graph.authors.items():
        if op in asked or op in symbolic:
            continue
        dropped = op not in for_later and graph.eager_style.intersection(writes(op))
        if (dropped or author == "setup") and _sets_up(op, author, variables):
            once.append(op)
        # A model_fn may build its optimizer in every mode.
        elif author == "layer" or (training and (author == "optimizer" or dropped)):
            each_step.append(op)
    return each_step, once


def _after_keras_inputs(graph: ModelGraph) -> set[Any]:
    """Keras 2 calls a model once on placeholders of its own, only to build it."""
    found = set()
    for op in graph.get_operations():
        is_input = op.type == "Placeholder" and hasattr(op.outputs[0], "_keras_history")
        if is_input or any(x.op in found for x in op.inputs):
            found.add(op)
    return found


def op_of(value: Any, graph: Any) -> Any:
    """The op behind a tensor, an op or an assignment's result, if it is this graph's."""
    if isinstance(value, tf.Variable):
        value = getattr(value, "_parent_op", None)
    op = value.op if tf.is_symbolic_tensor(value) else value
    return op if isinstance(op, tf.Operation) and op.graph is graph else None


def _sets_up(op: Any, author: str, variables: Mapping[str, Any]) -> bool:
    """Keras's `build` and `set_weights`, and a weight's assignment from a constant."""
    if op.type != "AssignVariableOp" or (variable := variables.get(writes(op)[0])) is None:
        return False
    sources = {source.type for source in ancestors([op.inputs[1].op])}
    if "Placeholder" in sources:
        return False
    by_hand = author == "user" and variable.trainable and "VarHandleOp" not in sources
    return author == "setup" or by_hand
