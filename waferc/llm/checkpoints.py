"""A pretrained Hugging Face model, its tokenizer, and what it says about generating."""

import logging
import os
from pathlib import Path
from typing import Any

from dialects.diagnostics import first_lines
from frontends.extras import require
from wafer_model.errors import Error
from waferc.llm.configs import positions, read_config

# Settings of a generation config that change greedy tokens, with the value that does nothing.
_UNSUPPORTED = {
    "num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0,
    "bad_words_ids": None, "suppress_tokens": None, "begin_suppress_tokens": None,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "sequence_bias": None,
}  # fmt: skip
_UNSUPPORTED_IN_SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
_log = logging.getLogger("waferc")


class Checkpoint:
    """From a folder, a name on the hub or a loaded model. Weights are read only when asked for."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self._transformers, self._model, self.tokenizer = require("transformers"), model, tokenizer
        if isinstance(model, self._transformers.PreTrainedModel):
            self.name, self.config = type(model).__name__, model.config
        elif isinstance(model, str | os.PathLike):
            self.name, self.config = os.fspath(model), read_config(model)
            self.tokenizer = tokenizer or self._load("AutoTokenizer", "tokenizer")
        else:
            raise Error(
                f"model: a {type(model).__name__} is no Hugging Face model. Give a folder, a name "
                "on the hub, or a model that transformers has loaded."
            )

    def _load(self, kind: str, what: str, **options: Any) -> Any:
        path = Path(self.name).expanduser()
        try:
            return getattr(self._transformers, kind).from_pretrained(
                str(path.parent if path.is_file() else path), trust_remote_code=False, **options
            )
        except Exception as error:  # Each model class and the hub have errors of their own.
            raise Error(
                f"{self.name}: transformers cannot load its {what} ({first_lines(error, 1)}). "
                "Give a causal language model with safetensors weights and a tokenizer."
            ) from None

    @property
    def positions(self) -> int | None:
        return positions(self.config)

    def module(self) -> Any:
        if not isinstance(self._model, str | os.PathLike):
            return self._model
        options = {"dtype": "float32", "use_safetensors": True, "output_loading_info": True}
        module, found = self._load("AutoModelForCausalLM", "weights", **options)
        if missing := sorted(found["missing_keys"]):
            raise Error(
                f"{self.name}: it has no weight {missing[0]}, which {type(module).__name__} needs. "
                "Give a checkpoint of a whole causal language model."
            )
        return module

    def encode(self, prompt: Any) -> list[int]:
        """Text is taken as it is, without a chat template."""
        if isinstance(prompt, str) and self.tokenizer is None:
            raise Error("prompt: text needs a tokenizer. Pass tokenizer=, or give token ids.")
        ids = self.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt
        if not self.checked(ids, "prompt: give text, or"):
            raise Error("prompt: it has no tokens. Give some text to continue.")
        return ids

    def checked(self, ids: Any, lead: str) -> list[int]:
        size = self.config.get_text_config().vocab_size
        if not isinstance(ids, list) or not all(type(x) is int and 0 <= x < size for x in ids):
            raise Error(f"{lead} a list of token ids from 0 to {size - 1:,}.")
        return ids

    def decode(self, ids: list[int]) -> str:
        return (
            "" if self.tokenizer is None else self.tokenizer.decode(ids, skip_special_tokens=True)
        )


def warn_of_unsupported(name: str, settings: Any, sampling: bool) -> None:
    neutral = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if sampling else {})
    if asked := [
        key for key, x in neutral.items() if getattr(settings, key, None) not in (None, x)
    ]:
        _log.warning(
            "%s: its generation config sets %s, which the wafer does not apply.",
            name,
            ", ".join(asked),
        )
