"""The flat arrays that the compiled search works on.

A layout is a sequence of kernels cut into rows, and the rows into columns; a column is a stack of
one or more kernels. Rows snake down the fabric. Overlaps cannot occur, but overflow can.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numba
import numpy as np

# Compiled code takes scalars out of arrays, which NumPy's type stubs cannot follow.
Array: TypeAlias = Any

# The rows of a state array. ORDER and CUT go by position in the sequence and SHAPE by kernel;
# these three define a layout, and `lay_out` works out the rest.
ORDER, CUT, SHAPE = 0, 1, 2
# By kernel: twice the centre, which keeps it whole.
CENTRE_X, CENTRE_Y = 3, 4
# By position: the height of the row, and the most that the kernel can have without raising it.
ROW_HEIGHT, HEADROOM = 5, 6
# At the position where a row or column starts.
ROW_WIDTH, COLUMN_WIDTH, COLUMN_HEIGHT = 7, 8, 9
STATE_ROWS = 10

# What a position starts: the next place in a stack, a new column or a new row.
STACK, COLUMN, ROW = 0, 1, 2

# The columns of `ShapeTable.shapes`. The two codes are adapter keys, packed first key highest.
WIDTH, HEIGHT, IN_CODE, OUT_CODE = 0, 1, 2, 3

NO_SHAPE = -1
TOO_LONG = 1 << 20


class Board(NamedTuple):
    """The problem apart from its shapes. Kernels with the same shapes are of one kind."""

    width: int
    height: int
    blocked: Array
    kinds: Array
    ends: Array  # per edge: source, sink, whether both have adapter keys
    weights: Array
    summed: bool
    time_floor: float
    time_weight: float
    wire_weight: float
    adapter_weight: float
    area_weight: float
    keys: int
    key_bits: int


class ShapeTable(NamedTuple):
    """The shapes worth trying under one set of time limits, sorted by kind, then by IN_CODE.

    `thinnest[kind, axis, size]` is the shape that is at most `size` along `axis` and least along
    the other, and `thickness` is its length along the other. The shapes of one height start at
    `height_starts[kind, height]` in `by_height`.
    """

    shapes: Array
    times: Array
    limits: Array
    starts: Array
    thinnest: Array
    thickness: Array
    by_height: Array
    height_starts: Array


_Function = TypeVar("_Function", bound=Callable[..., object])

# The search allocates nothing, and counting references to its arrays would take most of its time.
JIT_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def inner(function: _Function) -> _Function:
    """Compile a function that only compiled code calls."""
    options: dict[str, Any] = {**JIT_OPTIONS, "no_cpython_wrapper": True}
    return cast(_Function, numba.njit(**options)(function))


def inlined(function: _Function) -> _Function:
    """Like `inner`, for a large function with one caller: each level of calls is optimised anew."""
    return cast(_Function, numba.njit(inline="always")(function))


@inner
def below(count: int) -> int:
    """A random index."""
    return int(np.random.random() * count)


@inner
def chance(probability: float) -> bool:
    return np.random.random() < probability


@inner
def mostly_small(most: int) -> int:
    """A random number from 1 to `most`, each scale as likely as the next."""
    return int((most + 1.0) ** np.random.random())
