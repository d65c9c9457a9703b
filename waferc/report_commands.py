"""The commands that explain a compile."""

import json
from typing import Annotated

import typer

from waferc.cli_options import Folder


def report(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Print an artifact's compile report."""
    from wafer_model import artifact

    found = artifact.load(folder)
    print(json.dumps(found.report, indent=1) if as_json else found.report_text.rstrip("\n"))


def register(app: typer.Typer) -> None:
    app.command()(report)
