"""Names for the leaves of nested arguments and results."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from dialects.diagnostics import Error


def named_leaves(tree: Any, root: str = "") -> dict[str, Any]:
    """Each leaf under its path, as in `root/key/0`, in the order that JAX flattens."""
    leaves = jax.tree.leaves_with_path(tree)
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
    named = {"/".join(filter(None, (root, path))): leaf for path, (_, leaf) in zip(paths, leaves)}
    if len(named) < len(leaves):
        raise Error(f"{root or 'a result'}: two entries have the same path. Rename one key.")
    return named


def with_leaves(tree: Any, named: Mapping[str, Any], root: str = "") -> Any:
    """A tree like `tree`, with each leaf taken from `named` by its path."""
    return jax.tree.unflatten(
        jax.tree.structure(tree), [named[name] for name in named_leaves(tree, root)]
    )


def named_outputs(results: Any) -> dict[str, Any]:
    """A lone result is `output`, a sequence `output_0` and on, and a dict has its keys."""
    if isinstance(results, Mapping):
        return named_leaves(dict(results))
    if hasattr(results, "_fields"):
        return named_leaves(results)
    if isinstance(results, tuple | list):
        parts = [named_leaves(part, f"output_{at}") for at, part in enumerate(results)]
        return {name: leaf for part in parts for name, leaf in part.items()}
    return named_leaves(results, "output")


class Examples:
    """A function's example arguments, as named leaves in the order of its parameters."""

    def __init__(self, bound: inspect.BoundArguments) -> None:
        self.bound = bound
        parameters = bound.signature.parameters
        # What a ** parameter collects is named by its keys alone.
        self.roots = {
            name: "" if parameters[name].kind is inspect.Parameter.VAR_KEYWORD else name
            for name in bound.arguments
        }
        self.leaves: dict[str, Any] = {}
        for name, root in self.roots.items():
            self.leaves |= named_leaves(bound.arguments[name], root)

    def call(self, function: Callable[..., Any], leaves: Mapping[str, Any], **more: Any) -> Any:
        """Calls `function` with `leaves` in place of the examples."""
        bound = self.bound.signature.bind_partial()
        for name, root in self.roots.items():
            bound.arguments[name] = with_leaves(self.bound.arguments[name], leaves, root)
        return function(*bound.args, **bound.kwargs, **more)


def bind_examples(function: Callable[..., Any], examples: Any) -> Examples:
    """A tuple or list gives positional arguments, a dict keywords, anything else the only one."""
    name = getattr(function, "__name__", type(function).__name__)
    if examples is None:
        raise Error(f"{name}: its input shapes are unknown. Pass example_inputs=(x, ...).")
    try:
        signature = inspect.signature(function)
    except ValueError:
        signature = inspect.signature(lambda *input: None)
    try:
        if isinstance(examples, Mapping):
            return Examples(signature.bind(**examples))
        listed = examples if isinstance(examples, tuple | list) else [examples]
        return Examples(signature.bind(*listed))
    except TypeError as error:
        raise Error(
            f"{name}: example_inputs do not fit its parameters {signature}: {error}. Give a tuple "
            "with one example for each."
        ) from None
