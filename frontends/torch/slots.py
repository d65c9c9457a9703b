"""Where Python keeps a step's tensors: their names, and what the step rebinds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

Container = dict[Any, Any] | list[Any]
_REGISTERED = ("_parameters", "_buffers")


class Rebinding(NamedTuple):
    name: str
    old: Any
    new: Any
    # An attribute, as opposed to a parameter, a buffer or an optimizer's slot.
    incidental: bool
    container: Container


class _Snapshot(NamedTuple):
    prefix: str
    container: Container
    before: Container
    incidental: bool


def _entries(container: Container) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def _copy(container: Container) -> Container:
    return dict(container) if isinstance(container, dict) else list(container)


def joined(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


class Slots:
    """Snapshots of dicts and lists, which `restore` puts back."""

    def __init__(self) -> None:
        self._snapshots: dict[int, _Snapshot] = {}
        self.paths: dict[int, str] = {}

    def add(self, prefix: str, container: Container, incidental: bool = False) -> None:
        if id(container) not in self._snapshots:
            snapshot = _Snapshot(prefix, container, _copy(container), incidental)
            self._snapshots[id(container)] = snapshot

    def renew(self, *containers: Container) -> None:
        """Takes these as they now are; by default, all."""
        for key in map(id, containers) if containers else list(self._snapshots):
            if old := self._snapshots.get(key):
                self._snapshots[key] = old._replace(before=_copy(old.container))

    def add_module(self, module: torch.nn.Module, prefix: str = "") -> None:
        """Tensors get the names of `state_dict`; a tied one, the first of its names."""
        parts = [(path, x) for path, x in module.named_modules(prefix=prefix) if x not in self]
        for path, part in parts:
            self.paths[id(part)] = path
            for key in _REGISTERED:
                self.add(path, vars(part)[key])
        for path, part in parts:
            self.add(path, vars(part), incidental=True)
            for key, value in vars(part).items():
                if isinstance(value, dict | list):
                    self.add(joined(path, key), value, incidental=True)

    def holds(self, container: Container) -> bool:
        return id(container) in self._snapshots

    def __contains__(self, module: torch.nn.Module) -> bool:
        return id(module) in self.paths

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, _, before, _ in self._snapshots.values():
            for key, value in _entries(before).items():
                if isinstance(value, torch.Tensor):
                    yield joined(prefix, key), value

    def rebindings(self) -> Iterator[Rebinding]:
        for prefix, container, before, incidental in self._snapshots.values():
            old = _entries(before)
            for key, new in _entries(container).items():
                if new is not old.get(key):
                    yield Rebinding(joined(prefix, key), old.get(key), new, incidental, container)

    def restore(self) -> None:
        for _, container, before, _ in self._snapshots.values():
            if isinstance(container, dict):
                container.clear()
                container.update(before)
            else:
                container[:] = before
