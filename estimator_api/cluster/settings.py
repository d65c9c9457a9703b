"""A launcher's settings: its flags, over the site's defaults."""

import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from estimator_api.settings.limited_yaml import Limited
from wafer_model.errors import Error
from wafer_model.limits import MOST_SETTINGS_BYTES, read_at_most
from wafer_model.spelling import suggestion
from waferc.cli.flags import Flag, UsageError, parse_flags, plain_spelling

SITE_VARIABLE = "CSRUN_CONFIG"
SITE_FORMAT = "1"
SITE_FILES = (Path(sys.prefix, "etc/waferc/csrun.yaml"), Path("/etc/waferc/csrun.yaml"))
_MOST = 100_000
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class _Loader(Limited, yaml.BaseLoader):
    """The base loader leaves every value as text, to be read as a flag's is."""


@dataclass(frozen=True)
class Settings:
    nodes: int = 1
    tasks_per_node: int = 1
    cpus_per_task: int | None = None
    single_task_nodes: int = 0
    cyclic: bool = False
    alloc_node: bool = True
    mount_dirs: tuple[str, ...] = ()
    dry_run: bool = False
    compat: bool = False
    scheduler: str = "auto"
    gres: str | None = None
    srun_args: tuple[str, ...] = ()
    image: str | None = None
    container_runtime: str | None = None
    memory_per_task_mib: int = 1024
    job_dir: str | None = None
    token_file: str | None = None
    tls_ca: str | None = None

    @property
    def tasks(self) -> int:
        return self.single_task_nodes + (self.nodes - self.single_task_nodes) * self.tasks_per_node


def _count(least: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        text = _text(value)
        if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= _MOST):
            raise ValueError(f"a whole number from {least} to {_MOST:,}")
        return int(text)

    return read


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("one value")
    return value.strip()


def _truth(value: Any) -> bool:
    if (word := _text(value).lower()) not in _TRUTHS:
        raise ValueError("True or False")
    return _TRUTHS[word]


def _folders(value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list) else _text(value).split(",")
    return tuple(filter(None, map(_text, listed)))


def _words(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError("a list, such as [--partition=wafer]")
    return tuple(map(_text, value))


def _scheduler(value: Any) -> str:
    if (word := _text(value).lower()) not in ("auto", "slurm", "local"):
        raise ValueError("auto, slurm or local")
    return word


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("nodes", "tasks_per_node", "cpus_per_task", "memory_per_task_mib"), _count(1)),
    **dict.fromkeys(("cyclic", "alloc_node", "dry_run", "compat"), _truth),
    **dict.fromkeys(("gres", "image", "container_runtime", "job_dir"), _text),
    **dict.fromkeys(("token_file", "tls_ca"), _text),
    "single_task_nodes": _count(0),
    "mount_dirs": _folders,
    "srun_args": _words,
    "scheduler": _scheduler,
}
_OTHER_SPELLINGS = {"total_nodes": "nodes", "tasks_per_worker": "tasks_per_node"}
_SWITCHES = ("--cyclic", "--dry-run", "--compat")
_CAPITALS = ("True", "False")


def _key(spelling: str) -> str:
    key = spelling.strip().lower().replace("-", "_")
    return _OTHER_SPELLINGS.get(key, key)


def _read(key: str, value: Any, place: str) -> Any:
    try:
        return _READERS[key](value)
    except ValueError as wanted:
        raise UsageError(f"{place}: {value!r} is not understood. Give {wanted}.") from None


def read_flags(
    arguments: Sequence[str], known: Mapping[str, Flag], program: str, purpose: str
) -> tuple[dict[str, Any], list[str]]:
    """The flags, and the command: all from the first word that is no flag, or from after `--`."""
    # A switch may have a value. `true` and `false` are commands too, so only a capital makes one.
    words = [
        f"{word}=True" if plain_spelling(word) in _SWITCHES and then not in _CAPITALS else word
        for word, then in itertools.zip_longest(arguments, arguments[1:])
    ]
    given, command = parse_flags(words, known, program, purpose, takes_command=True)
    flags = {}
    for key, texts in given.items():
        values = [_read(key, text, known[key].spellings[0]) for text in texts]
        flags[key] = sum(values, ()) if key == "mount_dirs" else values[-1]
    if not command:
        raise UsageError("no command is given. Put one after the flags, such as python run.py.")
    return flags, list(arguments[-len(command) :])


def site_defaults() -> dict[str, Any]:
    named = os.environ.get(SITE_VARIABLE)
    path = Path(named) if named else next((path for path in SITE_FILES if path.exists()), None)
    if path is None:
        return {}
    try:
        written = yaml.load(read_at_most(path, MOST_SETTINGS_BYTES, "a site file"), _Loader) or {}
    except OSError as error:
        raise Error(f"{path}: {error.strerror}. Check the file, and {SITE_VARIABLE}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise Error(f"{path}: not valid YAML ({cause}). Correct the file.") from None
    if not isinstance(written, Mapping):
        raise Error(f"{path}: it holds no settings. Write lines such as `nodes: 2`.")
    defaults = {}
    for spelling, value in written.items():
        if (key := _key(spelling)) == "version":
            if value != SITE_FORMAT:
                raise Error(f"{path}: format version {value!r} is unknown. Upgrade waferc.")
        elif key not in _READERS:
            hint = suggestion(key, _READERS, "See docs/using/administration.md.")
            raise Error(f"{path}: the key {spelling!r} is unknown. {hint}")
        elif value not in ("", "~", "null", "None"):
            defaults[key] = _read(key, value, f"{path}: {spelling}")
    return defaults


def merged(defaults: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """A flag replaces a default, except that mounts add up."""
    mounts = (*defaults.get("mount_dirs", ()), *flags.get("mount_dirs", ()))
    settings = Settings(**{**defaults, **flags, "mount_dirs": mounts})
    if settings.single_task_nodes > settings.nodes:
        raise UsageError(
            f"--single-task-nodes is {settings.single_task_nodes}, and there are only "
            f"{settings.nodes} node(s). Raise --nodes, which counts those too."
        )
    return settings
