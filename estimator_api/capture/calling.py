"""Calls a user's function with those of the estimator's arguments that it takes."""

import contextlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

_CLEANUP: ContextVar[contextlib.ExitStack] = ContextVar("cleanup")


def call_model_fn(model_fn: Callable[..., Any], **offered: Any) -> Any:
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_CLEANUP.reset, _CLEANUP.set(cleanup))
        return call_with(model_fn, **offered)


def after_model_fn(action: Callable[[], object]) -> None:
    """Has the estimator undo something once the running model_fn has returned or failed."""
    if cleanup := _CLEANUP.get(None):
        cleanup.callback(action)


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
