"""A Hugging Face config as a PyTorch module that has no weights."""

import codecs
import itertools
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from dialects.diagnostics import first_lines
from frontends.extras import require
from wafer_model import limits
from wafer_model.errors import Error

# transformers makes a list of each of these as it reads a config.
_COUNTS = {
    r"(n|num)_(\w+_)?(layers?|blocks)|(\w+_)?layers|depth": limits.MOST_LAYERS,
    "num_labels|num_classes": limits.MOST_LABELS,
}


def _check_entry(place: object, key: str, value: Any, depth: int = 0) -> None:
    if depth > limits.MOST_NESTING:
        raise Error(f"{place}: it nests past the limit of {limits.MOST_NESTING}. Mend the config.")
    if isinstance(value, dict | list):
        # An implementation may be a dict, with a name for each part of the model.
        own_keys = isinstance(value, dict) and "_implementation" not in key
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            _check_entry(place, str(name) if own_keys else key, part, depth + 1)
    elif "_implementation" in key and "/" in str(value):
        raise Error(
            f"{place}: {key} names code on the hub, which waferc does not run. Remove that key."
        )
    elif isinstance(value, int | float):
        for pattern, most in _COUNTS.items():
            if value > most and re.fullmatch(pattern, key):
                raise Error(f"{place}: {key} is past the limit of {most:,}. Mend the config.")


def _checked_config(transformers: Any, path: Path) -> Any:
    file = path if path.is_file() else Path(transformers.utils.cached_file(path, "config.json"))
    if file.stat().st_size > limits.MOST_CONFIG_BYTES:
        raise limits.too_large(file, limits.MOST_CONFIG_BYTES, "a model's config")
    with tempfile.TemporaryDirectory() as folder:
        source = path
        # transformers takes no byte order mark.
        if (text := file.read_bytes()).startswith(codecs.BOM_UTF8):
            (source := Path(folder, file.name)).write_bytes(text.removeprefix(codecs.BOM_UTF8))
        _check_entry(path, "", transformers.PreTrainedConfig.get_config_dict(str(source))[0])
        return transformers.AutoConfig.from_pretrained(str(source), trust_remote_code=False)


def read_config(model: str | os.PathLike[str]) -> Any:
    """From a config.json, its folder, or a name on the hub. No code that comes with it is run."""
    transformers, path = require("transformers"), Path(model).expanduser()
    looks_local = path.suffix.lower() == ".json" or os.fspath(model).startswith(("/", ".", "~"))
    if looks_local and not path.exists():
        raise Error(f"{model}: there is no such file or folder. Check the path of the config.")
    try:
        return _checked_config(transformers, path)
    except Error:
        raise
    except Exception as error:  # Each config class has checks of its own.
        raise Error(
            f"{model}: transformers cannot read its config ({first_lines(error, 1)}). Give the "
            "config.json of a model that transformers knows, its folder, or its name on the hub."
        ) from None


def build_module(config: Any, place: object) -> Any:
    """The class that `architectures` names, in float32 on the meta device."""
    torch, transformers = require("torch"), require("transformers")
    listed = config.architectures
    name = str(listed[0]) if listed and isinstance(listed, list) else ""
    kind: Any = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise Error(
            f"{place}: its `architectures` names no model class of transformers. Write one, as in "
            '"architectures": ["LlamaForCausalLM"].'
        )
    built = itertools.count(1)

    def count(*_: Any) -> None:
        if next(built) > limits.MOST_MODULES:
            raise ValueError(f"it is past the limit of {limits.MOST_MODULES:,} modules")

    try:
        with (
            torch.device("meta"),
            torch.nn.modules.module.register_module_module_registration_hook(count),
        ):
            module = kind(config).float()
    except Exception as error:
        cause = f"{type(error).__name__}: {first_lines(error, 1)}"
        raise Error(
            f"{place}: {name} cannot be built from it ({cause}). Mend the config."
        ) from None
    # Where a class's name gives no loss, transformers takes this one after a warning.
    module.loss_type = module.loss_type or "ForCausalLM"
    return module


def require_count(name: str, count: Any, least: int = 1) -> None:
    if type(count) is not int or count < least:
        raise Error(f"{name} is {count!r}. Give a whole number of {least} or more.")


def positions(config: Any) -> int | None:
    """The longest sequence that the model knows of."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)
