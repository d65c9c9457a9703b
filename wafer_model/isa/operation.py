"""What every tensor operation defines: its type, how it splits, its value and its cost."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from wafer_model.errors import ShapeError
from wafer_model.isa.tensor import DTYPES, FLOATS, Shape, TensorSpec
from wafer_model.records import to_plain
from wafer_model.target import Target

Combine = Literal["add", "mul", "max", "min"]
# An int, or an array of them: sizing prices thousands of candidate tiles in one call.
Count = Any
Extents = Sequence[Count]


class Index(NamedTuple):
    """Loop positions [a, b) read elements [a*scale + offset, (b-1)*scale + offset + halo]."""

    loop: int
    scale: int = 1
    halo: int = 0
    offset: int = 0

    @property
    def plain(self) -> bool:
        return self[1:] == (1, 0, 0)


Access = tuple[Index | None, ...]


class Rule(NamedTuple):
    """How an operation splits over PEs and over time.

    Each loop may be cut into tiles or chunks. A loop that the result lacks is reduced with
    `combine`, one read through a scale or halo is windowed, and a dimension with no loop stays
    whole on each PE.
    An `ordered` loop goes only into time: each turn's result is the next one's first operand.
    """

    loops: Shape
    operands: tuple[Access, ...]
    result: Access
    combine: Combine = "add"
    ordered: tuple[int, ...] = ()

    @property
    def reduced(self) -> list[int]:
        kept = {index.loop for index in self.result if index}.union(self.ordered)
        return [loop for loop in range(len(self.loops)) if loop not in kept]


class Tile(NamedTuple):
    """The part of the result to compute, and where it and the first operand's part begin."""

    shape: Shape
    origin: Shape
    operand_origin: Shape


def along(loops: Sequence[int | None]) -> Access:
    return tuple(None if loop is None else Index(loop) for loop in loops)


def all_but(rank: int, whole: Sequence[int] = ()) -> Access:
    return along([None if axis in whole else axis for axis in range(rank)])


def volume(extents: Extents) -> Count:
    total: Count = 1
    for extent in extents:
        total = total * extent
    return total


def ceil_div(amount: Count, divisor: Count) -> Count:
    return -(-amount // divisor)


@dataclass(frozen=True)
class Operation(ABC):
    """A tensor operation. It is an nn op on whole tensors and a PE instruction on tiles."""

    mnemonic: ClassVar[str]

    @property
    def name(self) -> str:
        return self.mnemonic

    @property
    def attributes(self) -> dict[str, Any]:
        return to_plain(self)

    def tagged(self) -> dict[str, Any]:
        return {"op": self.name} | self.attributes

    @abstractmethod
    def infer(self, *operands: TensorSpec) -> TensorSpec:
        """The result's type; raises ShapeError if the operands do not fit."""

    @abstractmethod
    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule: ...

    @abstractmethod
    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        """The NumPy meaning. Call it through `evaluate`, which rounds to the result's type."""

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        """The time one PE takes on tiles of these extents; by default that of a copy."""
        return target.issue_cycles + ceil_div(volume(result), target.add_rate)

    def require(self, holds: object, rule: str, *operands: TensorSpec) -> None:
        if not holds:
            got = f", got {', '.join(map(str, operands))}" if operands else ""
            raise ShapeError(f"{self.name} needs {rule}{got}")

    def unpack(self, operands: Sequence[TensorSpec], count: int) -> Sequence[TensorSpec]:
        self.require(len(operands) == count, f"{count} operand(s)", *operands)
        return operands

    def require_axes(self, axes: Sequence[int], operand: TensorSpec) -> None:
        fits = len(set(axes)) == len(axes) and all(0 <= axis < operand.rank for axis in axes)
        self.require(fits, f"distinct axes within its operand's rank, not {list(axes)}", operand)


def evaluate(
    operation: Operation,
    operands: Sequence[np.ndarray],
    result: TensorSpec,
    tile: Tile | None = None,
) -> np.ndarray:
    """One tile of an operation's result, or all of it, computed with NumPy."""
    if tile is None:
        first_rank = operands[0].ndim if operands else 0
        tile = Tile(result.shape, (0,) * result.rank, (0,) * first_rank)
    with np.errstate(all="ignore"):
        value = np.asarray(operation.compute(tile, *operands), DTYPES[result.dtype])
    return value if value.shape == tile.shape else np.broadcast_to(value, tile.shape)


def widened(array: np.ndarray) -> np.ndarray:
    """16-bit floats compute in float32."""
    return array.astype(np.float32) if array.itemsize == 2 and array.dtype.kind in "fV" else array


COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def identity(combine: Combine, dtype: str) -> float:
    """The value that `combine` leaves others unchanged by. On bool, max is or and min is and."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype == "bool":
        return int(combine == "min")
    if dtype in FLOATS:
        return -np.inf if combine == "max" else np.inf
    limits = np.iinfo(DTYPES[dtype])
    return limits.min if combine == "max" else limits.max


def combine_rate(target: Target, combine: str) -> int:
    rates = {"add": target.add_rate, "mul": target.multiply_rate}
    return rates.get(combine, target.compare_rate)
