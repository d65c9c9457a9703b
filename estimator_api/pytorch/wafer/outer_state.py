"""Tensors that a step keeps outside its modules: in a dict, a list, or an object such as `self`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from frontends.torch.recorder import Recorder, is_traced
from frontends.torch.slots import Container

Assignment = tuple[Callable[[torch.Tensor], None], torch.Tensor]


def _containers(value: Any) -> list[Container]:
    if isinstance(value, dict | list):
        return [value]
    if callable(value) or torch.is_tensor(value) or isinstance(value, type(torch)):
        return []
    attributes = getattr(value, "__dict__", {})
    return [attributes, *(x for x in attributes.values() if isinstance(x, dict | list))]


class OuterState:
    """Looks one level into the objects that the step names, and only at their tensors."""

    def __init__(self, values: Iterable[Any], known: Callable[[Container], bool]) -> None:
        found = {id(x): x for value in values for x in _containers(value) if not known(x)}
        self._before = [(x, x.copy()) for x in found.values()]
        self._read: list[tuple[Container, Any, torch.Tensor]] = []
        # Whether the step puts a tensor where there was none, which the next one may then read.
        self.is_growing = False

    def collect(self, recorder: Recorder) -> list[Assignment]:
        """A tensor that the step reads and replaces becomes state. The host assigns the others."""
        replaced, assignments = [], []
        for container, before in self._before:
            old = before if isinstance(before, dict) else dict(enumerate(before))
            read = {k: x for k, x in old.items() if torch.is_tensor(x) and recorder.find(x)}
            self._read += [(container, key, x) for key, x in read.items()]
            for key, new in _traced_entries(container):
                if key in read and (read[key].shape, read[key].dtype) == (new.shape, new.dtype):
                    replaced.append((read[key], new.detach().clone()))
                elif isinstance(container, list) and key not in old:
                    assignments.append((container.append, new))
                else:
                    self.is_growing |= not torch.is_tensor(old.get(key))
                    assignments.append((functools.partial(container.__setitem__, key), new))
        with torch.no_grad():
            for tensor, new in replaced:
                tensor.copy_(new)
        return assignments

    def remove_traced(self) -> None:
        for container, before in self._before:
            for key, _ in reversed(_traced_entries(container)):
                if key in (before if isinstance(before, dict) else range(len(before))):
                    container[key] = before[key]
                else:
                    del container[key]

    def is_current(self) -> bool:
        try:
            return all(container[key] is tensor for container, key, tensor in self._read)
        except LookupError:
            return False


def _traced_entries(container: Container) -> list[tuple[Any, torch.Tensor]]:
    entries = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, x) for key, x in entries if is_traced(x)]
