"""Size and place: one solver for the compiler and for the ISPD 2020 contest."""

from passes.placement.objective import Cost, cost, violation
from passes.placement.problem import Edge, Placed, Placement, Problem, Rect, Shapes
from passes.placement.solver import DEFAULT_EFFORT, solve

__all__ = [
    "DEFAULT_EFFORT",
    "Cost",
    "Edge",
    "Placed",
    "Placement",
    "Problem",
    "Rect",
    "Shapes",
    "cost",
    "solve",
    "violation",
]
