"""The choices that say how a model is to run, checked and in their plain form."""

from dataclasses import dataclass
from typing import Any, Literal

from wafer_model.errors import Error
from wafer_model.isa import HALVES, Half

_ALIASES = {"float16": "fp16", "bf16": "bfloat16", "float32": "fp32"}


def _word(key: str, value: object, choices: tuple[str, ...]) -> Any:
    word = str(value).strip().lower()
    if (word := _ALIASES.get(word, word)) not in choices:
        raise Error(f"{key} {value!r} is unknown. Use {', '.join(choices[:-1])} or {choices[-1]}.")
    return word


def _count(key: str, value: object, other: str = "") -> int:
    if not str(value).strip().isdecimal() or int(str(value)) < 1:
        raise Error(f"{key} is {value!r}. Use a whole number of 1 or more{other}.")
    return int(str(value))


@dataclass(frozen=True)
class Settings:
    """`half` is None in fp32."""

    mode: Literal["auto", "pipelined", "streaming"]
    half: Half | None
    replicas: int | Literal["auto"]
    allow_host: bool
    batch: int | None

    @property
    def count(self) -> int:
        """The fewest replicas that will do."""
        return 1 if self.replicas == "auto" else self.replicas


def checked_settings(
    mode: str, precision: str, half: str, replicas: int | str, allow_host: bool, batch: int | None
) -> Settings:
    mixed, format_ = (
        _word("precision", precision, ("fp32", "mixed")) == "mixed",
        _word("half", half, HALVES),
    )
    settings = Settings(
        _word("mode", mode, ("auto", "pipelined", "streaming")),
        format_ if mixed else None,
        "auto"
        if str(replicas).strip().lower() == "auto"
        else _count("replicas", replicas, ", or auto"),
        allow_host,
        None if batch is None else _count("batch", batch),
    )
    if settings.mode == "streaming" and settings.count > 1:
        raise Error(
            "replicas: a streamed model has the whole fabric. Use one replica, or mode pipelined."
        )
    return settings
