"""A random chain of a framework's ops, which can be replayed on any values."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.fuzz.cases import MOST_ELEMENTS, Arrays, Dice, Shape, is_workable

# A function of `x` and more operands, and the names of those.
Entry = tuple[Callable[..., Any], Sequence[str]]
# Draws an entry for an `x` of this shape, perhaps to work along this axis.
Draw = Callable[["Tape", Shape, int], Entry]


class Tape(abc.ABC):
    """It starts from the feed `x0`. `entries` lists each value's name, function and operands."""

    def __init__(
        self, dice: Dice, steps: Sequence[Draw], count: int, most: int = MOST_ELEMENTS
    ) -> None:
        self.dice = dice
        self.feeds: Arrays = {}
        self.weights: Arrays = {}
        self.shapes = {self.given(x := dice.floats(dice.shape(most // 2)), fed=1): x.shape}
        self.entries: list[tuple[str, Callable[..., Any], Sequence[str]]] = []
        for _ in range(count):
            self._grow(dice.recent(list(self.shapes)), dice.pick(steps), most)

    @abc.abstractmethod
    def result_shape(
        self, function: Callable[..., Any], operands: Sequence[np.ndarray]
    ) -> Shape: ...

    @abc.abstractmethod
    def apply(self, name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any: ...

    @property
    def ops(self) -> list[str]:
        return list(self.shapes)[1:]

    @property
    def last(self) -> str:
        return list(self.shapes)[-1]

    def given(self, array: np.ndarray, fed: float) -> str:
        table, letter = (self.feeds, "x") if self.dice.chance(fed) else (self.weights, "w")
        table[name := f"{letter}{len(table)}"] = array
        return name

    def floats(self, shape: Sequence[int]) -> str:
        return self.given(self.dice.floats(shape), fed=0.2)

    def indices(self, shape: Sequence[int], low: int, high: int) -> str:
        return self.given(self.dice.indices(shape, low, high, np.int32), fed=1)

    def partner(self, shape: Shape) -> str:
        alike = [name for name, other in self.shapes.items() if other == shape]
        if len(alike) > 1 and self.dice.chance(0.7):
            return self.dice.pick(alike)
        return self.floats(self.dice.stretchable(shape))

    def _grow(self, x: str, draw: Draw, most: int) -> None:
        before = dict(self.feeds), dict(self.weights)
        function, others = draw(self, self.shapes[x], self.dice.between(0, len(self.shapes[x]) - 1))
        known = {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}
        operands = [(known | self.feeds | self.weights)[name] for name in (x, *others)]
        if is_workable(shape := self.result_shape(function, operands)) and np.prod(shape) <= most:
            self.shapes[name := f"{draw.__name__[1:]}{len(self.entries)}"] = shape
            self.entries.append((name, function, (x, *others)))
        else:
            self.feeds, self.weights = before

    def evaluate(self, given: dict[str, Any]) -> dict[str, Any]:
        values = dict(given)
        for name, function, operands in self.entries:
            values[name] = self.apply(name, function, [values[x] for x in operands])
        return values
