"""`waferc generate`: text from a language model, on the model of the wafer."""

import dataclasses
import json
import sys
from typing import Annotated, Any

import typer

import waferc
from waferc.cli.options import TargetName, given_options, with_compile_flags


@with_compile_flags("seed", mode="pipelined", objective="latency")
def generate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a hub name.")],
    prompt: Annotated[
        list[str],
        typer.Option(metavar="TEXT", help="The text to continue, as it is. Repeat it for a batch."),
    ],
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
    as_it_comes = len(prompt) == 1 and not as_json
    found = waferc.generate(
        model,
        prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        end_tokens=end_token or None,
        on_text=(lambda _, text: print(text, end="", flush=True)) if as_it_comes else None,
        context=length,
        **given_options(context, "batch", "seed"),
    )
    if as_json:
        results = list(map(dataclasses.asdict, found))
        print(json.dumps(results if len(prompt) > 1 else results[0], indent=1))
        return
    report = found[0].report
    print("" if as_it_comes else "\n\n".join(x.text for x in found), flush=True)
    print(
        f"Estimated for {report['target']['name']}: {report['tokens_per_second']:,.0f} tokens/s, "
        f"at {report['cycles_per_step']:,} cycles a step.",
        file=sys.stderr,
    )
