"""`waferc place`: size and place an ISPD 2020 kernel graph."""

from pathlib import Path
from typing import Annotated

import typer

from wafer_model.errors import Error


def place(
    kgraph: Annotated[Path, typer.Argument(metavar="FILE.kgraph", help="The kernel graph.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE.paint",
            help="Where to write the solution. Without it, only the score is shown.",
        ),
    ] = None,
    effort: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=100_000,
            metavar="N",
            help="Work to spend, about a second each (default 10); 0 is the simple placer.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The same seed gives the same solution.")
    ] = 0,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Also draw the solution.")
    ] = None,
) -> None:
    """Size and place an ISPD 2020 contest graph."""
    from passes.contest.kgraph import read_kgraph
    from passes.contest.paint import format_paint
    from passes.contest.solution import CONTEST_EFFORT, score, solve_graph
    from wafer_model.files import write_atomically
    from waferc.tools.contest_picture import draw
    from waferc.tools.destinations import check_destinations

    graph = read_kgraph(kgraph)
    files = [(path, render) for path, render in ((output, format_paint), (picture, draw)) if path]
    check_destinations([path for path, _ in files], [kgraph])
    if picture and picture.suffix.lower() != ".svg":
        raise Error(f"{picture}: pictures are drawn as SVG; give a name that ends in .svg")
    solution = solve_graph(graph, CONTEST_EFFORT if effort is None else effort, seed)
    total, time, wirelength, adapters = score(graph, solution)
    for path, render in files:
        write_atomically(path, render(graph, solution).encode())
    typer.echo(
        f"Score {total:,.1f}: time {time:,.1f}, wirelength {wirelength:,.1f}, adapters {adapters} "
        "(by the published rules; the official evaluator was not available)"
    )
    for path, _ in files:
        typer.echo(f"Wrote {path}")
