"""Reads params.yaml as people write it."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from estimator_api.loop.messages import log
from estimator_api.settings.limited_yaml import Limited, PastALimit
from wafer_model.errors import Error
from wafer_model.limits import MOST_SETTINGS_BYTES, read_at_most
from wafer_model.spelling import chosen_word as chosen_word  # run scripts import it from here
from wafer_model.spelling import closest, suggestion

Model = TypeVar("Model", bound=pydantic.BaseModel)


class Section(dict[Any, Any]):
    """A mapping of params that points out a misspelt key when the right one is asked for."""

    place = "params"

    def __missing__(self, key: Any) -> Any:
        near = closest(key, self)
        remedy = f"Is {near!r} meant to be {key!r}?" if near else "Add it."
        raise MissingParam(f"{self.place}: {key!r} is missing. {remedy}")

    def get(self, key: Any, default: Any = None) -> Any:
        near = None if key in self else closest(key, self, cutoff=0.85)
        # Keys such as beta1 and beta2 are close, and both right.
        if near and re.sub(r"\d", "", near) != re.sub(r"\d", "", str(key)):
            log.warning("%s: %r is not set. Is %r meant to be it?", self.place, key, near)
        return super().get(key, default)


class MissingParam(Error, KeyError):
    __str__ = Error.__str__


class _Loader(Limited, yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-5 and None as text.
_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^None$"), ["N"])


def read_params(path: Path) -> Section:
    try:
        contents = read_at_most(path, MOST_SETTINGS_BYTES, "a params file")
    except OSError as error:
        raise Error(f"{path}: {error.strerror}. Name a YAML file with --params.") from None
    try:
        loaded = yaml.load(_decoded(contents), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        tab = "'\\t'" in str(error.problem)
        remedy = "Indent with spaces, not tabs" if tab else "Mend the YAML there"
        if isinstance(error, PastALimit):
            remedy = "Simplify it, or have your own code read that data from another file"
        raise Error(f"{path}{line}: {error.problem}. {remedy}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise Error(f"{path}: {str(error).splitlines()[0]}. Give a YAML text file.") from None
    except (LookupError, AttributeError, OverflowError):
        # PyYAML raises these for the likes of `!!bool maybe`.
        raise Error(
            f"{path}: a value does not fit its type. Check those with a `!!` tag."
        ) from None
    if not isinstance(loaded, Mapping):
        raise Error(f"{path}: it holds no sections. Write them as `runconfig:` and so on.")
    return sections(loaded, path.name)


def _decoded(contents: bytes) -> str:
    try:
        wide = contents[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = contents.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = contents.decode("cp1252")
    # Pasted text brings no-break spaces, and YAML refuses a tab even at the end of a line.
    text = text.replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a")
    return "\n".join(line.rstrip() for line in text.splitlines())


def sections(value: Any, place: str) -> Any:
    if isinstance(value, list):
        return [sections(item, place) for item in value]
    if not isinstance(value, Mapping):
        return value
    section = Section({key: sections(item, f"{place}: {key}") for key, item in value.items()})
    section.place = place
    return section


def plain(value: Any) -> Any:
    """Without `Section`s, so that YAML can write it."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def checked(model: type[Model], values: Any, place: str) -> Model:
    """`values` as a pydantic model, or an error that names the key."""
    place = getattr(values, "place", place)
    if not isinstance(values, Mapping):
        raise Error(f"{place}: {values!r} is no section. Write `key: value` lines under it.")
    for key in values:
        if key not in model.model_fields:
            raise Error(f"{place}: {key!r} is unknown. {suggestion(key, model.model_fields)}")
    try:
        return model.model_validate({key: x for key, x in values.items() if x is not None})
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        key = detail["loc"][0] if detail["loc"] else ""
        if detail["type"] == "missing":
            raise Error(f"{place}: {key!r} is missing. Add it.") from None
        raise Error(f"{place}: {key} is {detail['input']!r}. {detail['msg']}.") from None
