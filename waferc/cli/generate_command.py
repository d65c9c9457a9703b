"""`waferc generate`: text from a language model, on the model of the wafer."""

import dataclasses
import json
import sys
from typing import Annotated, Any

import typer

import waferc
from waferc.cli.options import TargetName, given_options, with_compile_flags


@with_compile_flags("seed")
def generate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a hub name.")],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue, as it is.")],
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="The most to generate.")] = 32,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="Above 0, sample; at 0, take the likeliest token.")
    ] = 0.0,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the sampling.")] = 0,
    end_token: Annotated[
        list[int] | None, typer.Option(metavar="ID", help="Stop after it (default: the model's).")
    ] = None,
    length: Annotated[
        int | None,
        typer.Option("--context", metavar="N", help="Tokens in the cache (default: enough)."),
    ] = None,
    target: TargetName = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the text, its tokens and the report as JSON.")
    ] = False,
    **_: Any,
) -> None:
    """Continue a text with a Hugging Face causal model, whose cache stays on the wafer."""
    from frontends.extras import require

    require("transformers").logging.disable_progress_bar()
    found = waferc.generate(
        model,
        prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        end_tokens=end_token or None,
        on_text=None if as_json else lambda _, text: print(text, end="", flush=True),
        context=length,
        **given_options(context, "batch", "seed"),
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=1))
        return
    report = found.report
    print(flush=True)
    print(
        f"Estimated for {report['target']['name']}: {report['tokens_per_second']:,.0f} tokens/s, "
        f"at {report['cycles_per_step']:,} cycles a token.",
        file=sys.stderr,
    )
