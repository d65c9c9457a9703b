"""`waferc plan`: a language model's speed, from its config."""

import json
from typing import Annotated, Any

import typer

import waferc
from waferc.cli.options import Output, TargetName, given_options, with_compile_flags


@with_compile_flags()
def plan(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A config.json, its folder, or a hub name.")
    ],
    task: Annotated[str, typer.Option(metavar="train|prefill|decode", help="What one step does.")],
    batch: Annotated[int, typer.Option(metavar="N", help="Sequences in a step.")],
    sequence: Annotated[int, typer.Option(metavar="N", help="Tokens in a sequence.")],
    output: Output = None,
    target: TargetName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    **_: Any,
) -> None:
    """Compile a Hugging Face config without weights, and report its tokens a second."""
    from wafer_model.artifact.folder import check_replaceable

    if output:
        check_replaceable(output)
    options = given_options(context, "batch")
    program = waferc.plan(model, task=task, batch=batch, sequence=sequence, **options)
    program.verify()
    print(json.dumps(program.report, indent=1) if as_json else program.report_text.rstrip("\n"))
    if output:
        program.save(output)
