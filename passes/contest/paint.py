"""Write a solution as a .paint file."""

from passes.contest.kgraph import KernelGraph
from passes.contest.solution import Solution


def format_paint(graph: KernelGraph, solution: Solution) -> str:
    lines = ['include "common.paint"', ""]
    for kernel, ((h, w, cs, ks), x, y, rotated) in zip(graph.kernels, solution):
        numbers = " ".join(map(str, (*kernel.arguments, h, w, *cs, *ks)))
        lines += [
            f"{kernel.name} = {kernel.kind}( {numbers} )",
            f"{kernel.name} : name('{kernel.name})",
            f"{kernel.name} : place({x} {y} R{90 if rotated else 0})",
            "",
        ]
    names = " ".join(kernel.name for kernel in graph.kernels)
    return "\n".join([*lines, f"kmap = union( {names} )", ""])
