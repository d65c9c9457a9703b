"""The placer's entry point."""

from passes.placement.problem import Placement, Problem
from passes.placement.simple import SimplePlacer

DEFAULT_EFFORT = 1


def solve(problem: Problem, effort: int = DEFAULT_EFFORT, seed: int = 0) -> Placement | None:
    """A shape and a rectangle for every kernel, or None if they do not fit."""
    if not problem.kernels:
        return []
    return SimplePlacer(problem).place()
