"""Parses the flags of a run script or a launcher, which are tables and not Typer functions."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import typer

from wafer_model.errors import Error
from wafer_model.spelling import suggestion
from waferc.signatures import keyword, with_keywords


class UsageError(Error):
    """The command line is wrong."""

    status = 2


class Flag(NamedTuple):
    """Help shows all `spellings`. A flag with no `metavar` is a switch, and takes no value."""

    spellings: Sequence[str]
    metavar: str
    meaning: str


def plain_spelling(flag: str) -> str:
    """Long flags may have `_` for `-`, and any letter case."""
    return flag.replace("_", "-").lower() if len(flag.lstrip("-")) > 1 else flag


def new_app(**context: Any) -> typer.Typer:
    """The conventions that all of our commands share."""
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={
            "help_option_names": ["-h", "--help"],
            "token_normalize_func": plain_spelling,
            **context,
        },
    )


def parse_flags(
    arguments: Sequence[str],
    flags: Mapping[str, Flag],
    program: str,
    purpose: str,
    takes_command: bool = False,
) -> tuple[dict[str, Any], list[str]]:
    """The flags that were given, by their keys: True for a switch, or else a list of the values.

    With `takes_command`, also all from the first word that is no flag, or from after `--`.
    """
    given: dict[str, Any] = {}
    left: list[list[str]] = []

    def annotation(flag: Flag) -> Any:
        option = typer.Option(*flag.spellings, metavar=flag.metavar or None, help=flag.meaning)
        return Annotated[list[str] | None if flag.metavar else bool, option]

    @with_keywords(
        keyword(key, annotation(flag), None if flag.metavar else False)
        for key, flag in flags.items()
    )
    def command(context: typer.Context, **values: Any) -> None:
        given.update({key: value for key, value in values.items() if value})
        left.append(context.args)

    app = new_app(
        allow_extra_args=True,
        ignore_unknown_options=True,
        allow_interspersed_args=not takes_command,
    )
    app.command(help=purpose, options_metavar="[FLAGS]" + " COMMAND..." * takes_command)(command)
    # Typer would read `-m=train` as the value "=train".
    words = (
        arguments if takes_command else [re.sub(r"^(-[a-z])=(?=.)", r"\1", x) for x in arguments]
    )
    try:
        app(list(words), prog_name=program)
    except SystemExit:
        # Typer exits whenever it is done. Unless the command ran, it has printed help or an error.
        if not left:
            raise
    (rest,) = left
    after_dashes = list(arguments[-len(rest) - 1 :]) == ["--", *rest]
    if rest and (not takes_command or (rest[0].startswith("-") and not after_dashes)):
        word = rest[0].partition("=")[0]
        known = [spelling for flag in flags.values() for spelling in flag.spellings]
        raise UsageError(f"{word} is unknown. {suggestion(word, known, 'See --help.')}")
    return given, rest
