"""What the handlers of StableHLO ops work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dialects.nn import Builder, Value, isa
from frontends.stablehlo.reader import Op, Region
from frontends.tensor_ops import NARROWER
from frontends.turns import TurnBuilder


@dataclass(frozen=True, eq=False)
class Tensor:
    """`held` stretched to `shape`; elementwise ops read it without storing the repeats.

    A float scalar is held as an array, so that each use makes a constant of its own: JAX merges
    equal constants, and the structure must not depend on which hyperparameters are equal.
    """

    builder: Builder
    held: Value | np.ndarray
    shape: isa.Shape
    # The upper word of a 64-bit integer, where the program works on its bits.
    high: "Tensor | None" = None

    @staticmethod
    def of(value: Value, shape: Sequence[int] | None = None) -> "Tensor":
        return Tensor(value.builder, value, value.shape if shape is None else tuple(shape))

    @property
    def dtype(self) -> str:
        return str(self.held.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def compact(self) -> Value:
        """Has this tensor's rank or rank 0, and size 1 where it is stretched."""
        return self.held if isinstance(self.held, Value) else self.builder.constant(self.held)

    @property
    def dense(self) -> Value:
        return self.builder.broadcast(self.compact, self.shape)

    @property
    def constant(self) -> np.ndarray | None:
        known = self.held.constant if isinstance(self.held, Value) else self.held
        return None if known is None else np.broadcast_to(known, self.shape)

    @property
    def uniform(self) -> bool:
        return all(size == 1 for size in self.held.shape)

    @property
    def number(self) -> Any:
        """The value that every element is known to have, or None."""
        known = self.constant if self.uniform else None
        return known.flat[0].item() if known is not None and known.size else None

    def resized(self, shape: Sequence[int]) -> "Tensor":
        """A uniform tensor in another shape."""
        held = self.builder.reshape(self.held, ()) if isinstance(self.held, Value) else self.held
        return Tensor(self.builder, held, tuple(shape))


class Context(Protocol):
    @property
    def builder(self) -> TurnBuilder: ...

    def run(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Imports a region of the op in hand."""
        ...

    def probe(self, region: Region, arguments: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """A scalar region's results on arrays, element by element; None where not constant."""
        ...


Result = Tensor | Value
Handler = Callable[..., Result | Sequence[Result]]


def as_tensor(result: Result) -> Tensor:
    return Tensor.of(result) if isinstance(result, Value) else result


def held_type(op: Op, result: int = 0) -> str:
    dtype = op.types[result].dtype
    return NARROWER.get(dtype, dtype)
