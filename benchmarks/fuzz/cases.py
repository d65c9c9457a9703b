"""What a random model must give, and the dice that draw one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]
MOST_ELEMENTS, MOST_RANK = 6000, 5
# Values are reduced modulo this after each op that can make them grow.
MODULUS = 5
_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 11, 12, 13, 17, 31)


class Step(NamedTuple):
    """The oracle's outputs for these feeds, and its state afterwards."""

    feeds: Arrays
    outputs: Arrays
    state: Arrays


@dataclass(frozen=True)
class Case:
    """A model, the `keywords` that import it, and two steps of it.

    Every finite value is a whole number no larger than `peak`, so no order of summation and no
    format that holds `peak` can change it. Only the outputs and states named in `rounded` are not.
    With `samples`, the model treats each of so many rows of its inputs alone.
    """

    model: Any
    steps: Sequence[Step]
    peak: float
    ops: Sequence[str]
    rounded: frozenset[str] = frozenset()
    keywords: dict[str, Any] = field(default_factory=dict)
    samples: int = 0


class Dice:
    def __init__(self, *seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, max(low, high) + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def chance(self, share: float = 0.5) -> bool:
        return bool(self.rng.random() < share)

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.between(0, len(choices) - 1)]

    def recent(self, choices: Sequence[T]) -> T:
        return choices[-min(int(self.rng.geometric(0.65)), len(choices))]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return [items[i] for i in self.rng.permutation(len(items))]

    def axes(self, rank: int) -> list[int]:
        return sorted(set(self.several(2, 0, rank - 1)))

    def size(self) -> int:
        return self.pick(_SIZES)

    def shape(self, most: int = MOST_ELEMENTS // 2) -> Shape:
        rank = self.pick((1, 2, 2, 3, 3, 3, 4, 4, 4, 4))
        while True:
            shape = tuple(self.size() for _ in range(rank))
            if rank <= 2 and self.chance(0.3):
                shape = (*shape[:-1], self.between(32, 150))
            if np.prod(shape) <= most:
                return shape

    def regrouped(self, shape: Shape) -> Shape:
        """Another shape with as many elements."""
        rest, sizes = int(np.prod(shape)), []
        for _ in range(self.between(0, 3)):
            sizes.append(self.pick([n for n in range(1, min(rest, 64) + 1) if rest % n == 0]))
            rest //= sizes[-1]
        return tuple(self.shuffled([*sizes, rest]))

    def stretchable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        return tuple(n if self.chance(0.6) else 1 for n in shape[self.between(0, len(shape)) :])

    def floats(self, shape: Sequence[int]) -> np.ndarray:
        """Small whole numbers; at times mostly zeros, which a streamed weight leaves out."""
        kept = self.rng.random(shape) < self.pick((1, 1, 1, 0.2))
        return np.asarray(self.rng.integers(-2, 3, shape) * kept, np.float32)

    def spoiled(self, array: np.ndarray) -> np.ndarray:
        """A copy with a few NaNs and infinities."""
        copy = array.copy()
        for _ in range(self.between(1, 3)):
            copy.flat[self.between(0, copy.size - 1)] = self.pick((np.nan, np.inf, -np.inf))
        return copy

    def mixed(self, feeds: Arrays) -> Arrays:
        """The same values in other places, so that a result left from the last step is wrong."""
        return {name: self.rng.permutation(x.ravel()).reshape(x.shape) for name, x in feeds.items()}

    def indices(self, shape: Sequence[int], low: int, high: int, dtype: type) -> np.ndarray:
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_workable(shape: Shape) -> bool:
    return 0 < len(shape) <= MOST_RANK and 0 < np.prod(shape) <= MOST_ELEMENTS


def peak_of(arrays: Iterable[Any]) -> float:
    sizes = (np.abs(np.asarray(x, float)) for x in arrays)
    return max((float(x[np.isfinite(x)].max(initial=0)) for x in sizes), default=0)
