"""Passes of other packages, found by entry point. See docs/internals/tutorial-pass.md."""

import functools
import hashlib
import re
import sys
from collections.abc import Collection, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import NamedTuple

from xdsl.passes import ModulePass

from passes.manager.stages import EMIT, IMPORT, PLAN, REPORT
from wafer_model.errors import Error

GROUP = "waferc.passes"


class Plugin(NamedTuple):
    """`step` runs just `side` ("before" or "after") the pass named `anchor`."""

    step: ModulePass
    side: str
    anchor: str
    entry: EntryPoint

    @property
    def package(self) -> str:
        return _package(self.entry)

    def digest(self) -> str:
        """Changes with the pass's options, its package's version and its source."""
        digest = hashlib.sha256(repr((self.step, self.side, self.anchor, self.package)).encode())
        top = sys.modules[self.entry.module.partition(".")[0]]
        folders = getattr(top, "__path__", ())
        paths = [path for folder in folders for path in sorted(Path(folder).rglob("*.py"))]
        for path in paths or [Path(top.__file__ or "")]:
            digest.update(path.read_bytes() if path.is_file() else b"")
        return digest.hexdigest()


def _package(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


def _broken(entry: EntryPoint, cause: str) -> Error:
    return Error(
        f"plugin {entry.name!r} ({entry.value}): {cause}. Mend or uninstall {_package(entry)}."
    )


def _load(entry: EntryPoint) -> Plugin:
    try:
        kind = entry.load()
        step = kind() if isinstance(kind, type) and issubclass(kind, ModulePass) else kind
    except (Exception, SystemExit) as error:
        reason = str(error).partition("\n")[0]
        raise _broken(entry, f"it cannot be loaded ({type(error).__name__}: {reason})") from None
    if not isinstance(step, ModulePass):
        raise _broken(entry, "it is not an xDSL ModulePass")
    if not re.fullmatch(r"[A-Za-z][\w-]*", str(getattr(step, "name", "")), re.ASCII):
        raise _broken(entry, "its pass needs a `name` of letters, digits and dashes")
    sides = [side for side in ("before", "after") if getattr(step, side, None)]
    if len(sides) != 1:
        raise _broken(entry, 'its pass needs one place, such as `after = "nn-fold-scales"`')
    return Plugin(step, sides[0], str(getattr(step, sides[0])), entry)


@functools.lru_cache(maxsize=1)
def _discover(search_path: tuple[str, ...], built_in: tuple[str, ...]) -> tuple[Plugin, ...]:
    entries = sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value))
    waiting, known, found = list(map(_load, entries)), list(built_in), []
    while waiting:
        plugin = next((plugin for plugin in waiting if plugin.anchor in known), waiting[0])
        if plugin.anchor not in known:
            cause = f"it runs {plugin.side} {plugin.anchor!r}, which is none of {', '.join(known)}"
            raise _broken(plugin.entry, cause)
        if plugin.step.name in (*known, IMPORT, PLAN, EMIT, REPORT, "all"):
            raise _broken(plugin.entry, f"the name {plugin.step.name!r} is taken")
        waiting.remove(plugin)
        known.append(plugin.step.name)
        found.append(plugin)
    return tuple(found)


def discover(built_in: Collection[str]) -> tuple[Plugin, ...]:
    """The installed plugins, each after the one that it is anchored to."""
    return _discover(tuple(sys.path), tuple(built_in))


def inserted(plugins: Sequence[Plugin], passes: Sequence[ModulePass]) -> list[ModulePass]:
    """Each plugin goes before its anchor's first run or after its last, if that is in `passes`."""
    result = list(passes)
    for plugin in plugins:
        if runs := [n for n, step in enumerate(result) if step.name == plugin.anchor]:
            result.insert(runs[0] if plugin.side == "before" else runs[-1] + 1, plugin.step)
    return result
