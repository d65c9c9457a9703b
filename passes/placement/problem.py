"""The plain problem that the placer solves, and its answer. No IR appears here."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Shapes:
    """A kernel's legal candidates, one per position in these arrays. Rotations are listed."""

    widths: np.ndarray
    heights: np.ndarray
    times: np.ndarray


class Edge(NamedTuple):
    source: int
    sink: int
    weight: float = 1.0


@dataclass(frozen=True)
class Problem:
    """Minimise time_weight * time + wire_weight * the weighted distances between centres.

    Kernels are in dependency order. Time is the slowest kernel's where steps overlap ("max"), and
    the total where they cannot ("sum"). Speed beyond `time_floor` is worth nothing.
    """

    width: int
    height: int
    kernels: tuple[Shapes, ...]
    edges: tuple[Edge, ...]
    time: Literal["max", "sum"] = "max"
    time_floor: float = 0.0
    time_weight: float = 1.0
    wire_weight: float = 0.0


class Placed(NamedTuple):
    shape: int
    rect: Rect


Placement = list[Placed]
