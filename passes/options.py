"""The options of a compile. A field here is a keyword of `waferc.compile`, `validate` and `sweep`,
a flag of the commands that compile, a key of an estimator's `cs_config`, and part of the cache key.

This module stays light, because `waferc --help` reads it.
"""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from wafer_model.errors import Error
from wafer_model.limits import MOST_RUN, MOST_WAFERS
from wafer_model.spelling import chosen_word

if TYPE_CHECKING:
    from wafer_model.isa import Half

T = TypeVar("T")
# Gives the plain form of a value as a user wrote it. The second argument names it in errors.
Parser = Callable[[Any, str], Any]


def _option(default: T, parse: Parser, metavar: str, meaning: str) -> T:
    facts = {"parse": parse, "metavar": metavar, "help": meaning}
    return dataclasses.field(default=default, metadata=facts)


def _choice(meaning: str, *words: str, **other_spellings: str) -> Any:
    """One of `words`, by default the first."""
    choices = {word: word for word in words} | other_spellings

    def parse(value: Any, place: str) -> str:
        return chosen_word(value, choices, place)

    return _option(words[0], parse, "|".join(words), meaning)


def _on_or_off(meaning: str) -> Any:
    # YAML reads on and off as booleans.
    return _choice(meaning, "auto", "on", "off", true="on", false="off")


def _switch(meaning: str) -> bool:
    def parse(value: Any, place: str) -> bool:
        words = {"true": True, "false": False, "on": True, "off": False, "yes": True, "no": False}
        return chosen_word(value, words, place) if isinstance(value, str) and value else bool(value)

    return _option(False, parse, "", meaning)


def _count(least: int, *words: str, **other_spellings: str) -> Parser:
    """A whole number, or one of `words`."""
    others = {word: word for word in words} | other_spellings

    def parse(value: Any, place: str) -> int | str:
        word = str(value).strip().lower()
        if word in others:
            return others[word]
        if isinstance(value, numbers.Real):
            word = word.removesuffix(".0")
        if not (word.isdecimal() and len(word) < 100 and int(word) >= least):
            remedy = f"Use a whole number of {least} or more{''.join(f', or {x}' for x in words)}."
            raise Error(f"{place}: {value!r} is no count. {remedy}")
        return int(word)

    return parse


def _share(value: Any, place: str) -> float:
    text = str(value).strip()
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if "%" in text else 1)) < 1:
            return share
    raise Error(f"{place}: {value!r} is no share. Use 0 or more and under 1, such as 0.75 or 75%.")


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """Any accepted spelling may be given. The fields then hold the plain one."""

    mode: Literal["auto", "pipelined", "streaming"] = _choice(
        "auto streams weights that do not fit.",
        *("auto", "pipelined", "streaming"),
        pipeline="pipelined",
        weight_streaming="streaming",
    )
    precision: Literal["fp32", "mixed"] = _choice(
        "mixed: 16-bit operands and flows.", "fp32", "mixed", float32="fp32"
    )
    half: str = _choice(
        "The 16-bit format of mixed precision.",
        *("fp16", "bfloat16", "cbfloat16"),
        float16="fp16",
        bf16="bfloat16",
        cb16="cbfloat16",
    )
    short_sums: int = _option(
        0, _count(0), "N", "In mixed precision, sum N terms at a time in 16 bits."
    )
    roll: Literal["auto", "on", "off"] = _on_or_off(
        "Run repeated blocks as loops; auto does if they take turns anyway."
    )
    recompute: Literal["auto", "on", "off"] = _on_or_off(
        "Keep only each layer's input for the backward pass; auto does if memory is short."
    )
    micro_batch: int | Literal["auto", "off"] = _option(
        "auto",
        # The vendor's compiler takes explore and None; YAML reads off as a boolean.
        _count(1, "auto", "off", explore="auto", none="off", disable="off", false="off"),
        "N|auto|off",
        "The samples to run at a time; auto takes the most that fit.",
    )
    chunk: Literal["auto", "on", "off"] = _on_or_off(
        "Compute attention's scores, logits and their like in chunks; auto does if memory is short."
    )
    replicas: int | Literal["auto"] = _option(
        1, _count(1, "auto"), "N|auto", "Copies that share the batch."
    )
    wafers: int = _option(
        1, _count(1), "N", "Wafers that share the layers, or the batch if the weights stream."
    )
    assumed_sparsity: float = _option(
        0.0, _share, "SHARE", "The share of zeros in streamed weights that have no values."
    )
    objective: Literal["throughput", "latency"] = _choice(
        "latency: the soonest result of one step.", "throughput", "latency"
    )
    dataflow: Literal["auto", "result", "activations", "weights"] = _choice(
        "What stays put in every product.", "auto", "result", "activations", "weights"
    )
    allow_host: bool = _switch("Run on the host what cannot be placed.")
    batch: int | None = _option(
        None, _count(1), "N", "The samples in a step (default: the first input's first dimension)."
    )
    effort: int = _option(1, _count(0), "N", "Placements of a lone phase; the fastest is kept.")
    seed: int = _option(0, _count(0), "N", "Seeds the placer.")

    def __post_init__(self) -> None:
        for name in OPTIONS:
            object.__setattr__(self, name, parse_option(name, getattr(self, name)))
        if self.short_sums > MOST_RUN or (self.short_sums and self.precision != "mixed"):
            raise Error(
                f"short_sums: 16-bit sums need precision mixed, and runs of at most {MOST_RUN}. "
                "Set that, or leave short_sums out."
            )
        if self.assumed_sparsity and (self.mode != "streaming" or self.short_sums):
            raise Error(
                "assumed_sparsity: only streamed products without 16-bit sums skip zeros. Use "
                "mode streaming, and leave short_sums out."
            )
        if self.wafers > MOST_WAFERS:
            raise Error(f"wafers: {self.wafers} is past the limit of {MOST_WAFERS}. Use fewer.")
        if self.wafers > 1 and (self.least_replicas > 1 or self.allow_host):
            raise Error(
                "wafers: several wafers take neither replicas nor host ops. Use one wafer, or "
                "leave those out."
            )
        loops = "on" in (self.roll, self.recompute, self.chunk) or isinstance(self.micro_batch, int)
        if loops and self.replicas != 1:
            raise Error(
                "replicas: a model with loops is one kernel. Use one replica, or leave roll, "
                "recompute, micro_batch and chunk out."
            )
        if self.mode == "streaming" and self.least_replicas > 1:
            raise Error(
                "replicas: a streamed model has the whole fabric. Use one replica, or mode "
                "pipelined."
            )

    @property
    def mixed_format(self) -> "Half | None":
        """`half`, or None in fp32."""
        return cast("Half", self.half) if self.precision == "mixed" else None

    @property
    def sharers(self) -> int:
        """The wafers that share the batch."""
        return self.wafers if self.mode == "streaming" else 1

    @property
    def least_replicas(self) -> int:
        return 1 if self.replicas == "auto" else self.replicas


OPTIONS: Mapping[str, dataclasses.Field[Any]] = {
    field.name: field for field in dataclasses.fields(CompileOptions)
}


def parse_option(name: str, value: Any, place: str | None = None) -> Any:
    """The plain form of one option's value. `place` is what the user calls the option."""
    field = OPTIONS[name]
    if value is None and field.default is None:
        return None
    return field.metadata["parse"](value, place or name)
