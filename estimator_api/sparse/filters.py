"""Which weights an algorithm makes sparse."""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from estimator_api.capture.steps import Variable
from wafer_model.errors import Error
from wafer_model.spelling import suggestion

ParamFilter = Callable[[str, Variable], bool] | str | Sequence[str] | None

# A whole part of a name, so that multi_head_attention is no head.
_DENSE_PART = re.compile(
    r".*(embed|norm).*|(wte|wpe|positions|ln|ln_f|(lm_|output_)?head|logits|classifier)(_?\d+)?"
)
# Deeper in a name, `output` is usually a projection inside a block.
_DENSE_ROOT = re.compile(r"out(put)?s?(_layer)?")


def default_filter(name: str, variable: Variable) -> bool:
    """Leaves 1-D parameters dense, and by their names embeddings, norms and the output head."""
    parts = re.split(r"[/.]", name.lower())
    dense = _DENSE_ROOT.fullmatch(parts[0]) or any(map(_DENSE_PART.fullmatch, parts))
    return len(variable.shape) > 1 and not dense


class Filter:
    """The default, a function of (name, variable), or shell patterns of whole names."""

    def __init__(self, setting: Any) -> None:
        self._function: Any = setting if callable(setting) else default_filter
        self._patterns: list[str] = []
        if setting is not None and not callable(setting):
            self._patterns = list(setting) if isinstance(setting, list | tuple) else [setting]
            if not self._patterns or not all(isinstance(text, str) for text in self._patterns):
                raise Error(
                    f"param_filter is {setting!r}. Give a pattern such as '*/kernel', a list of "
                    "them, or a function of (name, variable)."
                )

    def __call__(self, name: str, variable: Variable) -> bool:
        if self._patterns:
            return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._patterns)
        return bool(self._function(name, variable))

    def require_matches(self, weights: Mapping[str, Variable]) -> None:
        for pattern in self._patterns:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in weights):
                raise Error(
                    f"sparsity: param_filter {pattern!r} matches no trainable variable. "
                    f"{suggestion(pattern, weights)}"
                )
        if not any(self(name, variable) for name, variable in weights.items()):
            raise Error(
                "sparsity: param_filter leaves every weight dense. Give it a pattern for some of: "
                f"{', '.join(list(weights)[:10])}."
            )
