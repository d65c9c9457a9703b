"""Settings written for the vendor's compiler, and the few of them that mean something here."""

from collections.abc import Iterator, Mapping
from typing import Any

_KEYS = ("ir_mode", "config")


class Message(list[Any]):
    """Stands for any of the vendor's protocol buffers, or a repeated field of one.

    A field exists as soon as it is read, so `config.placement.margin = 1` needs no schema.
    """

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> "Message":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Message())

    def __repr__(self) -> str:
        return f"Message({dict(_fields(self, ''))})"


def _fields(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Message) or len(value):
        yield path, value[:] if isinstance(value, Message) else value
        return
    for name, field in vars(value).items():
        yield from _fields(field, f"{path}.{name}".lstrip("."))


def translated(*sections: Any) -> tuple[dict[str, Any], list[str]]:
    """From `stack_params` and `cs_config`: our compiler's options, and the names left over."""
    options: dict[str, Any] = {}
    foreign: dict[str, Any] = {}
    for section in sections:
        named = section if isinstance(section, Mapping) else {"config": section}
        for key, value in named.items():
            if key not in _KEYS:
                options[key] = value
            elif value is not None:
                foreign.update(_fields(value, "" if isinstance(value, Message) else key))
    if replicas := foreign.pop("target_num_replicas", None):
        options.setdefault("replicas", "auto" if replicas < 0 else replicas)
    if foreign.pop("use_cbfloat16", None):
        options.setdefault("half", "cbfloat16")
    return options, list(foreign)
