"""A Hugging Face config as a PyTorch module that has no weights."""

import os
from pathlib import Path
from typing import Any

from frontends.extras import require
from frontends.jax.functions import first_lines
from wafer_model.errors import Error


def read_config(model: str | os.PathLike[str]) -> Any:
    """From a config.json, its folder, or a name on the hub. No code that comes with it is run."""
    transformers, path = require("transformers"), Path(model).expanduser()
    looks_local = path.suffix.lower() == ".json" or os.fspath(model).startswith(("/", ".", "~"))
    if looks_local and not path.exists():
        raise Error(f"{model}: there is no such file or folder. Check the path of the config.")
    try:
        return transformers.AutoConfig.from_pretrained(str(path), trust_remote_code=False)
    except Exception as error:  # Each config class has checks of its own.
        raise Error(
            f"{model}: transformers cannot read its config ({first_lines(error, 1)}). Give the "
            "config.json of a model that transformers knows, its folder, or its name on the hub."
        ) from None


def build_module(config: Any, place: object) -> Any:
    """The class that `architectures` names, in float32 on the meta device."""
    torch, transformers = require("torch"), require("transformers")
    name = next(iter(config.architectures or ()), "")
    kind: Any = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise Error(
            f"{place}: its `architectures` names no model class of transformers. Write one, as in "
            '"architectures": ["LlamaForCausalLM"].'
        )
    try:
        with torch.device("meta"):
            return kind(config).float()
    except Exception as error:
        cause = f"{type(error).__name__}: {first_lines(error, 1)}"
        raise Error(
            f"{place}: {name} cannot be built from it ({cause}). Mend the config."
        ) from None
