"""Answers imports of the modules that the vendor's container had."""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from estimator_api.compat.names import ALIASES, MODULES


def _alias(name: str) -> str | None:
    for old, new in ALIASES.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


class _Loader:
    """Gives one of our modules under another name, or makes one from the table of names."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if target := _alias(name):
            try:
                sys.modules[name] = pkgutil.resolve_name(target)
            except AttributeError:
                raise ModuleNotFoundError(f"waferc does not supply {name}", name=name) from None
            return
        source, names = MODULES.get(name, ("", ""))
        for public, _, own in (entry.partition("=") for entry in names.split()):
            setattr(module, public, pkgutil.resolve_name(f"{source}:{own or public}"))


class Finder:
    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[], None]] = {}

    def after_import(self, name: str, action: Callable[[], None]) -> None:
        if name in sys.modules:
            action()
        else:
            self._waiting[name] = action

    def find_spec(self, name: str, path: Any = None, target: Any = None, /) -> ModuleSpec | None:
        if name in self._waiting:
            return self._followed_by_action(name)
        if _alias(name) or any(f"{known}.".startswith(f"{name}.") for known in MODULES):
            loader: Any = _Loader()
            return ModuleSpec(name, loader, is_package=True)
        return None

    def _followed_by_action(self, name: str) -> ModuleSpec | None:
        # Libraries also ask for a spec only to learn whether a package is installed.
        action = self._waiting.pop(name)
        spec: Any = importlib.util.find_spec(name)
        self._waiting[name] = action
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self._waiting.pop(name, lambda: None)()

        spec.loader.exec_module = execute_and_act
        return spec
