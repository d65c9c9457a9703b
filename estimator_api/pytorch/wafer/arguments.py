"""What a call of a traced function depends on, besides the values of its tensors."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from frontends.torch.nesting import leaves, map_leaves
from wafer_model.errors import Error

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic)


def is_leaf(value: Any) -> bool:
    """Other objects than containers, such as an optimizer or a writer, are passed as they are."""
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return not (is_record or isinstance(value, Mapping | tuple | list))


def _is_input(value: Any) -> bool:
    return torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter)


def _described(value: Any) -> Hashable:
    if _is_input(value):
        return tuple(value.shape), value.dtype
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return (type(value), value) if isinstance(value, _PLAIN) else id(value)


def outer_variables(function: Any) -> dict[str, Any]:
    """The globals and the variables of enclosing functions that a function names."""
    function = inspect.unwrap(function)
    if (code := getattr(function, "__code__", None)) is None:
        return {}
    known = function.__globals__
    found = {name: known[name] for name in code.co_names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            continue
    return found


class Call:
    """Two calls with the same `key` differ only in the values of their `inputs`."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function = function
        self.title = getattr(function, "__name__", type(function).__name__)
        named = function.forward if isinstance(function, torch.nn.Module) else function
        try:
            self._bound = inspect.signature(named).bind(*args, **kwargs)
        except TypeError as error:
            raise Error(f"{self.title}: {error}. Give the arguments that it takes.") from None
        found = leaves(self._bound.arguments, "", is_leaf)
        self.inputs: dict[str, torch.Tensor] = {k: x for k, x in found.items() if _is_input(x)}
        self.objects = [x for x in found.values() if not torch.is_tensor(x)]
        self.key = id(function), *((path, _described(x)) for path, x in found.items())

    def with_inputs(self, inputs: Mapping[str, torch.Tensor]) -> Any:
        """Calls the function on these in place of its own."""
        call = self._bound.signature.bind_partial()
        call.arguments = map_leaves(inputs.get, self._bound.arguments, "", is_leaf)
        return self.function(*call.args, **call.kwargs)
