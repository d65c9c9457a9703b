"""The nesting of a batch as JSON, so that it can cross between tasks without pickle."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator_api.loop.inputs import Batch, InputError
from frontends.trees import with_leaves


def structure_of(batch: Batch) -> Any:
    """Each array stands as its name in `batch.feeds`."""
    return _encoded(with_leaves(batch.tree, {name: name for name in batch.feeds}))


def rebuilt(structure: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if structure is None or isinstance(structure, str):
        return None if structure is None else arrays[structure]
    kind, keys, parts = structure
    items = [rebuilt(part, arrays) for part in parts]
    if kind == "named":
        return _named_tuple(*keys)(*items)
    return dict(zip(keys, items)) if kind == "dict" else items if kind == "list" else tuple(items)


def _encoded(tree: Any) -> Any:
    if tree is None or isinstance(tree, str):
        return tree
    if isinstance(tree, dict) and all(isinstance(key, str | int) for key in tree):
        return ["dict", list(tree), [_encoded(part) for part in tree.values()]]
    if not isinstance(tree, list | tuple):
        raise InputError(
            f"input_fn: a batch holds a {type(tree).__name__} that workers cannot send. Use "
            "tuples, lists, and dicts whose keys are text or whole numbers."
        )
    parts = [_encoded(part) for part in tree]
    if fields := getattr(tree, "_fields", None):
        return ["named", [type(tree).__name__, *fields], parts]
    return ["list" if isinstance(tree, list) else "tuple", [], parts]


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields, rename=True)  # pyright: ignore[reportUntypedNamedTuple]
