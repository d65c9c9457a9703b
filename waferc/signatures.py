"""Gives a function named parameters in place of its `**keywords`, from a table of them."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from passes.options import OPTIONS

F = TypeVar("F", bound=Callable[..., Any])


def keyword(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def with_keywords(parameters: Iterable[inspect.Parameter]) -> Callable[[F], F]:
    """For what reads signatures: `help`, editors and Typer.

    They stand where the function's keyword-only parameters begin.
    """
    added = list(parameters)

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        listed = sorted([*added, *own], key=lambda parameter: parameter.kind)
        vars(function)["__signature__"] = signature.replace(parameters=listed)
        function.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
        return function

    return decorate


def with_compile_options(*but: str) -> Callable[[F], F]:
    return with_keywords(
        keyword(name, field.type, field.default)
        for name, field in OPTIONS.items()
        if name not in but
    )
