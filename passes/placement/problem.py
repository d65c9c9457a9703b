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
    """A kernel's legal candidates, one per position in these arrays. Rotations are listed.

    `inputs` and `outputs` hold a row of integer keys per candidate that say how it tiles the data.
    An edge needs an adapter for each column in which its source's outputs and its sink's inputs
    differ. Without keys, a kernel needs none.
    """

    widths: np.ndarray
    heights: np.ndarray
    times: np.ndarray
    inputs: np.ndarray | None = None
    outputs: np.ndarray | None = None


class Edge(NamedTuple):
    source: int
    sink: int
    weight: float = 1.0


@dataclass(frozen=True)
class Problem:
    """Minimise the weighted sum of time, distances between centres, and adapters.

    Kernels are in dependency order. Time is the slowest kernel's where steps overlap ("max"), and
    the total where they cannot ("sum"). Speed beyond `time_floor` is worth nothing. Kernels avoid
    the `blocked` regions. A smaller placement is preferred while it costs at most `thrift` more.
    """

    width: int
    height: int
    kernels: tuple[Shapes, ...]
    edges: tuple[Edge, ...]
    time: Literal["max", "sum"] = "max"
    time_floor: float = 0.0
    time_weight: float = 1.0
    wire_weight: float = 0.0
    adapter_weight: float = 0.0
    blocked: tuple[Rect, ...] = ()
    thrift: float = 0.03


class Placed(NamedTuple):
    shape: int
    rect: Rect


Placement = list[Placed]
