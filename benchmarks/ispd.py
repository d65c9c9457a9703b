"""Score the placer on the ISPD 2020 contest, and show how its time grows with the graph.

    python benchmarks/ispd.py FOLDER [--cases A B] [--effort N] [--seed N] [--out FOLDER]
    python benchmarks/ispd.py --scaling

FOLDER holds kgraph/*.kgraph and best.csv. If it also holds score.py, that checks every solution.
"""

import argparse
import csv
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from passes.contest.kgraph import read_kgraph
from passes.contest.paint import format_paint
from passes.contest.solution import CONTEST_EFFORT, score, solve_graph
from passes.placement import DEFAULT_EFFORT, Edge, Problem, Shapes, cost, solve, violation
from waferc.tools.contest_picture import draw


def contest(folder: Path, cases: list[str] | None, effort: int, seed: int, out: Path) -> None:
    with (folder / "best.csv").open(newline="", encoding="utf-8-sig") as file:
        published = {row["case"]: float(row["score"]) for row in csv.DictReader(file)}
    print("| Case | Kernels | Time | Wirelength | Adapters | Score | Published | Ratio | CPU s |")
    print("|---|" + "--:|" * 8)
    ratios = []
    for case in cases or published:
        source, paint = folder / "kgraph" / f"{case}.kgraph", out / f"{case}.paint"
        start = time.process_time()
        graph = read_kgraph(source)
        solution = solve_graph(graph, effort, seed)
        seconds = time.process_time() - start
        result = score(graph, solution)
        paint.write_text(format_paint(graph, solution), encoding="utf-8")
        paint.with_suffix(".svg").write_text(draw(graph, solution), encoding="utf-8")
        if (folder / "score.py").exists():
            confirm(folder / "score.py", source, paint, result.total)
        ratios.append(result.total / published[case])
        print(
            f"| {case} | {len(solution)} | {result.time:,.0f} | {result.wirelength:,.1f} "
            f"| {result.adapters} | {result.total:,.1f} | {published[case]:,.1f} "
            f"| {ratios[-1]:.3f} | {seconds:.0f} |",
            flush=True,
        )
    print(
        f"\nScore / best published: geometric mean {statistics.geometric_mean(ratios):.3f}, "
        f"worst {max(ratios):.3f}. The official evaluator was not available."
    )


def confirm(scorer: Path, source: Path, paint: Path, total: float) -> None:
    run = subprocess.run([sys.executable, scorer, source, paint], capture_output=True, text=True)
    found = re.search(r"'score': ([0-9.e+]+)", run.stdout)
    if not found or float(found[1]) != total:
        sys.exit(f"{scorer} does not give {paint} the score {total}: {run.stdout}{run.stderr}")


def network(count: int, seed: int) -> Problem:
    """A residual chain on a full wafer, with work that varies a hundredfold between kernels."""
    sides = np.unique(np.geomspace(1, 700, 50).astype(int))
    widths, heights = (grid.ravel() for grid in np.meshgrid(sides, sides))
    kernels = tuple(
        Shapes(widths, heights, np.ceil(work / (widths * heights)) + widths + heights)
        for work in 10 ** np.random.default_rng(seed).uniform(6, 8, count)
    )
    edges = [Edge(index, index + 1) for index in range(count - 1)]
    edges += [Edge(index, index + 3) for index in range(0, count - 3, 4)]
    return Problem(755, 1170, kernels, tuple(edges), wire_weight=0.05)


def scaling(effort: int, seed: int) -> None:
    solve(network(30, seed), effort, seed)  # loads the compiled search, which is not timed
    for level in dict.fromkeys((0, effort)):
        seconds = []
        for count in (100, 1000):
            problem, start = network(count, seed), time.process_time()
            placement = solve(problem, level, seed)
            seconds.append(time.process_time() - start)
            if placement is None or violation(problem, placement):
                sys.exit(f"no legal placement of {count} kernels")
            total = cost(problem, placement).total
            print(f"effort {level}, {count:,} kernels: {seconds[-1]:.2f} CPU s, cost {total:,.0f}")
        print(f"effort {level}: 1,000 kernels take {seconds[1] / seconds[0]:.1f}x the time of 100")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--effort", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the solutions and pictures here")
    parser.add_argument("--scaling", action="store_true")
    args = parser.parse_args()
    if not (args.folder or args.scaling):
        parser.error("give the contest's folder, or --scaling")
    if args.folder:
        if not (args.folder / "best.csv").is_file():
            parser.error(f"{args.folder} holds no best.csv")
        effort = CONTEST_EFFORT if args.effort is None else args.effort
        with tempfile.TemporaryDirectory() as scratch:
            out = args.out or Path(scratch)
            out.mkdir(parents=True, exist_ok=True)
            contest(args.folder, args.cases, effort, args.seed, out)
    if args.scaling:
        scaling(DEFAULT_EFFORT if args.effort is None else args.effort, args.seed)


if __name__ == "__main__":
    main()
