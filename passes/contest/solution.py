"""Solve a contest graph, and score a solution by the contest's rules."""

from itertools import combinations
from typing import NamedTuple

from passes.contest.candidates import list_candidates
from passes.contest.kernels import Tiling
from passes.contest.kgraph import KernelGraph
from passes.placement import Cost, Edge, Problem, Rect, solve
from passes.placement.objective import distance
from wafer_model.errors import Error

CONTEST_EFFORT = 10


class Choice(NamedTuple):
    """How one kernel is tiled and where its lowest corner lies."""

    tiling: Tiling
    x: int
    y: int
    rotated: bool

    @property
    def rect(self) -> Rect:
        width, height = self.tiling.size
        return Rect(self.x, self.y, *((height, width) if self.rotated else (width, height)))


Solution = list[Choice]


def solve_graph(graph: KernelGraph, effort: int = CONTEST_EFFORT, seed: int = 0) -> Solution:
    candidates = list_candidates(graph)
    problem = Problem(
        graph.width,
        graph.height,
        tuple(listed.shapes for listed in candidates),
        tuple(Edge(source, sink) for source, sink in graph.edges),
        time_weight=graph.wdeltat,
        wire_weight=graph.wlength,
        adapter_weight=graph.wadapter,
        thrift=0.0,
    )
    placement = solve(problem, effort, seed)
    if placement is None:
        areas = [int((shapes.widths * shapes.heights).min()) for shapes in problem.kernels]
        largest = graph.kernels[areas.index(max(areas))]
        raise Error(
            f"{graph.source}: found no way to pack the kernels on a {graph.width} x {graph.height} "
            f"grid (the largest is {largest.name} on line {largest.line}); "
            "raise width, height or memlimit"
        )
    solution = []
    for listed, (shape, rect) in zip(candidates, placement):
        tiling, rotated = listed.tiling(shape)
        solution.append(Choice(tiling, rect.x, rect.y, rotated))
    return solution


def score(graph: KernelGraph, solution: Solution) -> Cost:
    """The score, worked out from the tilings alone. An illegal solution is an error."""
    named = list(zip(graph.kernels, solution, strict=True))
    for kernel, choice in named:
        if (memory := kernel.memory(choice.tiling)) > graph.memlimit:
            raise Error(f"{kernel.name} needs memory {memory}, above memlimit={graph.memlimit}")
        x, y, width, height = choice.rect
        if min(x, y) < 0 or x + width > graph.width or y + height > graph.height:
            raise Error(f"{kernel.name} leaves the grid")
    rects = [(kernel.name, choice.rect) for kernel, choice in named]
    for (first, a), (second, b) in combinations(rects, 2):
        if -b.width < b.x - a.x < a.width and -b.height < b.y - a.y < a.height:
            raise Error(f"{first} and {second} overlap")
    time = float(max(kernel.time(choice.tiling) for kernel, choice in named))
    pairs = [(solution[source], solution[sink]) for source, sink in graph.edges]
    wirelength = sum(distance(source.rect, sink.rect) for source, sink in pairs)
    adapters = sum(count_adapters(source.tiling, sink.tiling) for source, sink in pairs)
    total = graph.wdeltat * time + graph.wlength * wirelength + graph.wadapter * adapters
    return Cost(total, time, wirelength, adapters)


def count_adapters(source: Tiling, sink: Tiling) -> int:
    given, taken = (source.h, source.w, source.cs[-1]), (sink.h, sink.w, sink.cs[0])
    return sum(a != b for a, b in zip(given, taken))
