"""Calls a user's function with those of the estimator's arguments that it takes."""

import inspect
from collections.abc import Callable
from typing import Any


def call_with(function: Callable[..., Any], **offered: Any) -> Any:
    """A parameter with an offered name gets that value; other required ones go by position."""
    parameters = inspect.signature(function).parameters
    unnamed = [value for name, value in offered.items() if name not in parameters]
    positional, keywords = [], {}
    in_order = True
    for name, parameter in parameters.items():
        by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if name in offered and by_position and in_order:
            positional.append(offered[name])
        elif name in offered:
            keywords[name] = offered[name]
        elif by_position and parameter.default is parameter.empty and unnamed:
            positional.append(unnamed.pop(0))
        elif parameter.kind is parameter.VAR_POSITIONAL and in_order:
            positional += unnamed[: len(offered) - 1 - len(positional)]
        else:
            in_order = False
    return function(*positional, **keywords)
