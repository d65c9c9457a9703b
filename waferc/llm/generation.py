"""Text from a causal language model, one step of the wafer for each token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from passes.options import OPTIONS
from wafer_model.errors import Error
from wafer_model.target import resolve_target
from waferc.compiler.driver import TargetLike
from waferc.compiler.job import Job
from waferc.llm.checkpoints import Checkpoint, warn_of_unsupported
from waferc.llm.configs import require_count
from waferc.signatures import with_compile_options

# Text, or token ids.
Prompt = str | Sequence[int]
# Is given a sequence's number and its latest text.
OnText = Callable[[int, str], object]
_CONTEXT_STEP, _DEFAULT_TOKENS = 64, 32
_UNFINISHED_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Generation:
    """The new tokens, with the end token if one came, their text, and the compile's report with
    this prompt's `seconds_to_first_token`."""

    text: str
    token_ids: list[int]
    report: dict[str, Any]


def _check_settings(max_new_tokens: Any, temperature: Any, seed: Any) -> None:
    require_count("max_new_tokens", max_new_tokens)
    if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
        raise Error(f"temperature is {temperature!r}. Give 0 for greedy tokens, or a number above.")
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise Error(f"seed is {seed!r}. Give a whole number from 0 to {2**32 - 1:,}.")


def _encoded(checkpoint: Checkpoint, prompts: Any) -> tuple[list[list[int]], bool]:
    """Each prompt's tokens, and whether a list of prompts was given."""

    def plain(x: Any) -> Any:
        return x.tolist() if hasattr(x, "tolist") else list(x) if isinstance(x, tuple) else x

    prompts = plain(prompts)
    several = isinstance(prompts, list) and any(isinstance(plain(x), str | list) for x in prompts)
    return [checkpoint.encode(plain(x)) for x in (prompts if several else [prompts])], several


def _end_tokens(checkpoint: Checkpoint, given: Any) -> list[int]:
    return checkpoint.checked(np.ravel(given).tolist(), "end_tokens: give")


def _check_room(prompts: list[list[int]], new: int, room: int, holder: str, remedy: str) -> int:
    """Gives the positions needed. The last new token is never fed, so it needs none."""
    longest = max(map(len, prompts))
    if longest + new - 1 > room:
        fewer = f"at most {room + 1 - longest:,} new tokens" if longest <= room else "less text"
        raise Error(
            f"max_new_tokens: a prompt of {longest:,} tokens and {new:,} new ones need "
            f"{longest + new - 1:,} positions, and {holder} has {room:,}. Ask for {fewer}{remedy}."
        )
    return longest + new - 1


class _Sequence:
    """A prompt and what has followed it so far."""

    def __init__(self, prompt: list[int], checkpoint: Checkpoint) -> None:
        self.prompt, self._checkpoint = prompt, checkpoint
        self.new: list[int] = []
        self.done, self._shown = False, ""

    def fed_at(self, position: int) -> int:
        """A sequence that has ended repeats its last token while the others go on."""
        return self.prompt[position] if position < len(self.prompt) else self.new[-1]

    def unshown_text(self) -> str:
        """A character may take several tokens, so text waits until it is whole."""
        text = self._checkpoint.decode(self.new)
        text = text if self.done else text.rstrip(_UNFINISHED_CHARACTER + " ")
        fresh = text[len(self._shown) :]
        self._shown += fresh
        return fresh


class Generator:
    """A model compiled for `batch` sequences of up to `context` tokens. Only one that is compiled
    with `sampling` takes a temperature. Other keywords are those of `waferc.compile`."""

    def __init__(
        self,
        model: Any,
        target: TargetLike = "wse2",
        *,
        context: int,
        batch: int = 1,
        sampling: bool = False,
        tokenizer: Any = None,
        **options: Any,
    ) -> None:
        require_count("context", context)
        require_count("batch", batch)
        # A mistake in the options should not wait for the weights.
        given = {name: x for name, x in options.items() if name in OPTIONS}
        job = Job(resolve_target(target), **given)
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model, tokenizer)
        if context > (most := checkpoint.positions or context):
            raise Error(
                f"context {context:,}: {checkpoint.name} has positions for {most:,} tokens. "
                "Give a shorter context."
            )
        from waferc.llm.decoding import compile_decoder, decoding_step

        module = checkpoint.module()
        settings = getattr(module, "generation_config", None)
        warn_of_unsupported(checkpoint.name, settings, sampling)
        penalty = getattr(settings, "repetition_penalty", None) or 1.0
        step = decoding_step(module, batch, context, sampling, penalty, job.mixed_format)
        self.program = compile_decoder(module, step, target, batch, options)
        self.context, self.batch, self.sampling = context, batch, sampling
        self._report = self.program.report
        self._checkpoint = checkpoint
        ends = getattr(settings, "eos_token_id", None)
        self._ends = [] if ends is None else np.ravel(ends).tolist()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        max_new_tokens: int = _DEFAULT_TOKENS,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        end_tokens: int | Sequence[int] | None = None,
        on_text: OnText | None = None,
        engine: str = "fast",
    ) -> Any:
        """A Generation for one prompt, and a list of them for a list. Each call starts afresh.

        `end_tokens` are by default the model's own. With `[]`, nothing ends a sequence early.
        """
        from waferc.llm import decoding

        _check_settings(max_new_tokens, temperature, seed)
        encoded, several = _encoded(self._checkpoint, prompts)
        _check_room(encoded, max_new_tokens, self.context, "the cache", ", or a longer context")
        if len(encoded) > self.batch:
            raise Error(f"prompts: there are {len(encoded)}. Compile with batch={len(encoded)}.")
        if temperature and not self.sampling:
            raise Error("temperature: this generator is greedy. Compile with sampling=True.")
        ends = self._ends if end_tokens is None else _end_tokens(self._checkpoint, end_tokens)
        sequences = [_Sequence(prompt, self._checkpoint) for prompt in encoded]
        decoding.restart(self.program, (temperature, seed) if self.sampling else None)
        position, tokens = 0, np.zeros((self.batch, 1), np.int64)
        while not all(sequence.done for sequence in sequences):
            tokens[: len(sequences), 0] = [sequence.fed_at(position) for sequence in sequences]
            chosen = self.program.run({decoding.TOKEN: tokens}, engine)[decoding.NEXT_TOKEN]
            position += 1
            for number, sequence in enumerate(sequences):
                if position >= len(sequence.prompt) and not sequence.done:
                    sequence.new.append(token := int(chosen[number, 0]))
                    sequence.done = token in ends or len(sequence.new) == max_new_tokens
                    if on_text and (text := sequence.unshown_text()):
                        on_text(number, text)
        found = list(map(self._result, sequences))
        return found if several else found[0]

    def _result(self, sequence: _Sequence) -> Generation:
        """The prompt went through the same step as the new tokens, one token at a time."""
        seconds = len(sequence.prompt) / self._report["tokens_per_second_per_user"]
        report = self._report | {"seconds_to_first_token": seconds}
        return Generation(self._checkpoint.decode(sequence.new), sequence.new, report)


@with_compile_options("batch", "seed", "mode", "objective")
def generate(
    model: Any,
    prompt: Prompt | Sequence[Prompt],
    target: TargetLike = "wse2",
    *,
    max_new_tokens: int = _DEFAULT_TOKENS,
    temperature: float = 0.0,
    seed: int = 0,
    end_tokens: int | Sequence[int] | None = None,
    on_text: OnText | None = None,
    context: int | None = None,
    tokenizer: Any = None,
    **options: Any,
) -> Any:
    """Compiles a Hugging Face causal model, and continues a prompt or a list of them.

    By default the cache is just long enough. docs/using/generating.md has more.
    """
    _check_settings(max_new_tokens, temperature, seed)
    checkpoint = Checkpoint(model, tokenizer)
    encoded, _ = _encoded(checkpoint, prompt)
    _end_tokens(checkpoint, [] if end_tokens is None else end_tokens)
    most = checkpoint.positions or 2**31
    needed = _check_room(encoded, max_new_tokens, most, checkpoint.name, "")
    if context is None:
        context = min(math.ceil(needed / _CONTEXT_STEP) * _CONTEXT_STEP, most)
    require_count("context", context)
    _check_room(encoded, max_new_tokens, context, "the cache", ", or a longer context")
    sizes = {"context": context, "batch": len(encoded), "sampling": temperature > 0}
    return Generator(checkpoint, target, **(options | sizes)).generate(
        prompt,
        max_new_tokens,
        temperature=temperature,
        seed=seed,
        end_tokens=end_tokens,
        on_text=on_text,
    )
