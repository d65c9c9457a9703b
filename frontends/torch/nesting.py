"""The tensors inside arguments and results: tuples, dicts, dataclasses, and objects like caches."""

import copy
import dataclasses
import enum
import logging
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from dialects.diagnostics import Error, limits

IsLeaf = Callable[[Any], bool]
_OPAQUE = (
    type,
    types.ModuleType,
    enum.Enum,
    torch.nn.Module,
    torch.Tensor,
    *torch.types.py_sym_types,
    logging.Logger,
)


def _parts(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, Mapping):
        return {key: tree[key] for key in sorted(tree, key=lambda key: (str(type(key)), key))}
    if isinstance(tree, tuple | list):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree))
    if isinstance(tree, _OPAQUE) or callable(tree):
        return {}
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return dict(getattr(tree, "__dict__", {}))


def _rebuilt(tree: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(list(parts.values()))
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return parts
    rebuilt = copy.copy(tree)
    for key, part in parts.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)
    return rebuilt


def map_leaves(
    function: Callable[[str, Any], Any],
    tree: Any,
    root: str = "",
    is_leaf: IsLeaf = torch.is_tensor,
) -> Any:
    """Replaces each leaf by `function(path, leaf)`. What holds no replaced leaf is not copied."""

    def walk(tree: Any, path: str, outer: tuple[int, ...]) -> Any:
        if is_leaf(tree):
            return function(path, tree)
        if id(tree) in outer or len(outer) > limits.MOST_NESTING:
            return tree
        old, inner = _parts(tree), (*outer, id(tree))
        new = {key: walk(x, f"{path}/{key}" if path else str(key), inner) for key, x in old.items()}
        return tree if all(new[key] is old[key] for key in old) else _rebuilt(tree, new)

    return walk(tree, root, ())


def leaves(tree: Any, root: str = "", is_leaf: IsLeaf = torch.is_tensor) -> dict[str, Any]:
    """Each leaf under its path, as in `root/key/0`."""
    found: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> Any:
        if path in found:
            raise Error(f"{root or 'a result'}: two entries have the path {path}. Rename one key.")
        found[path] = leaf
        return leaf

    map_leaves(note, tree, root, is_leaf)
    return found


def named_results(results: Any) -> dict[str, torch.Tensor]:
    """A lone result is `output`, a sequence `output_0` and on, and the rest have their keys."""
    if isinstance(results, tuple | list) and not hasattr(results, "_fields"):
        results = {f"output_{at}": part for at, part in enumerate(results)}.items()
        return {name: x for root, part in results for name, x in leaves(part, root).items()}
    return leaves(results, "output" if torch.is_tensor(results) else "")
