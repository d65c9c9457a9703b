"""Operations on each element alone. Corner cases follow StableHLO as XLA runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from wafer_model.isa.operation import (
    Count,
    Extents,
    Index,
    Operation,
    Rule,
    Tile,
    all_but,
    ceil_div,
    volume,
    widened,
)
from wafer_model.isa.tensor import ALL_DTYPES, BITS, DTYPES, FLOATS, INTEGERS, NUMBERS, TensorSpec
from wafer_model.target import Target


class Function(NamedTuple):
    arity: int
    dtypes: frozenset[str]
    numpy: Callable[..., Any]
    unit: Literal["add", "multiply", "compare"] = "multiply"
    # Uses of the unit per element. Every count above one is assumed, not published.
    uses: int = 1
    predicate: bool = False


def _special(name: str) -> Callable[[np.ndarray], np.ndarray]:
    def call(x: np.ndarray) -> np.ndarray:
        from scipy import special  # Slow to import, and rarely needed.

        return getattr(special, name)(x)

    return call


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return np.power(x, y)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _shift(ufunc: np.ufunc, kind: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def call(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        view = f"{kind}{x.itemsize}"
        return np.asarray(ufunc(x.view(view), y.view(view))).view(x.dtype)

    return call


def threefry(*words: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011) of a key and a counter."""
    key0, key1, x, y = words
    keys = [key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)]
    x, y = x + key0, y + key1
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ ((y << np.uint32(turn)) | (y >> np.uint32(32 - turn)))
        x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + np.uint32(block)
    return x, y


def _series(numpy: Callable[..., Any], uses: int = 12) -> Function:
    return Function(1, FLOATS, numpy, uses=uses)


def _comparison(numpy: np.ufunc) -> Function:
    return Function(2, ALL_DTYPES, numpy, "compare", predicate=True)


_UINT32 = frozenset({"uint32"})
FUNCTIONS: dict[str, Function] = {
    "copy": Function(1, ALL_DTYPES, lambda x: x, "add"),
    "add": Function(2, NUMBERS, np.add, "add"),
    "sub": Function(2, NUMBERS, np.subtract, "add"),
    "mul": Function(2, NUMBERS, np.multiply),
    "div": Function(2, NUMBERS, _divide, uses=8),
    "rem": Function(2, NUMBERS, _remainder, uses=10),
    "pow": Function(2, NUMBERS, _power, uses=25),
    "atan2": Function(2, FLOATS, np.arctan2, uses=20),
    "max": Function(2, ALL_DTYPES, np.maximum, "compare"),
    "min": Function(2, ALL_DTYPES, np.minimum, "compare"),
    "neg": Function(1, NUMBERS, np.negative, "add"),
    "abs": Function(1, NUMBERS, np.abs, "add"),
    "sign": Function(1, NUMBERS, np.sign, "compare", 2),
    "floor": _series(np.floor, 2),
    "ceil": _series(np.ceil, 2),
    "round": _series(np.rint, 2),
    "sqrt": _series(np.sqrt, 8),
    "rsqrt": _series(lambda x: 1 / np.sqrt(x), 8),
    "cbrt": _series(np.cbrt),
    "exp": _series(np.exp),
    "expm1": _series(np.expm1),
    "log": _series(np.log),
    "log1p": _series(np.log1p),
    "logistic": _series(_special("expit"), 20),
    "erf": _series(_special("erf"), 16),
    "erfc": _series(_special("erfc"), 16),
    "erf_inv": _series(_special("erfinv"), 24),
    "sin": _series(np.sin),
    "cos": _series(np.cos),
    "tan": _series(np.tan, 20),
    "asin": _series(np.arcsin, 20),
    "acos": _series(np.arccos, 20),
    "atan": _series(np.arctan, 20),
    "sinh": _series(np.sinh, 20),
    "cosh": _series(np.cosh, 20),
    "tanh": _series(np.tanh, 20),
    "asinh": _series(np.arcsinh, 24),
    "acosh": _series(np.arccosh, 24),
    "atanh": _series(np.arctanh, 24),
    "is_finite": Function(1, FLOATS, np.isfinite, "compare", predicate=True),
    "eq": _comparison(np.equal),
    "ne": _comparison(np.not_equal),
    "lt": _comparison(np.less),
    "le": _comparison(np.less_equal),
    "gt": _comparison(np.greater),
    "ge": _comparison(np.greater_equal),
    "not": Function(1, BITS, np.invert),
    "and": Function(2, BITS, np.bitwise_and),
    "or": Function(2, BITS, np.bitwise_or),
    "xor": Function(2, BITS, np.bitwise_xor),
    "shift_left": Function(2, INTEGERS, _shift(np.left_shift, "u")),
    "shift_right_logical": Function(2, INTEGERS, _shift(np.right_shift, "u")),
    "shift_right_arithmetic": Function(2, INTEGERS, _shift(np.right_shift, "i")),
    "select": Function(3, ALL_DTYPES, np.where, "compare"),
    # The two output words of one block of (key0, key1, counter0, counter1), and their xor.
    "threefry0": Function(4, _UINT32, lambda *words: threefry(*words)[0], uses=72),
    "threefry1": Function(4, _UINT32, lambda *words: threefry(*words)[1], uses=72),
    "random_bits": Function(4, _UINT32, lambda *words: np.bitwise_xor(*threefry(*words)), uses=73),
}


@dataclass(frozen=True)
class Elementwise(Operation):
    """Operands have the result's rank or rank 0; dimensions of size 1 stretch."""

    def rule(self, operands: Sequence[TensorSpec], result: TensorSpec) -> Rule:
        accesses = tuple(
            tuple(
                Index(axis) if n == result.shape[axis] else None for axis, n in enumerate(x.shape)
            )
            for x in operands
        )
        return Rule(result.shape, accesses, all_but(result.rank))


@dataclass(frozen=True)
class Map(Elementwise):
    function: str

    @property
    def name(self) -> str:
        return self.function

    @property
    def attributes(self) -> dict[str, Any]:
        return {}

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        function = FUNCTIONS[self.function]
        values = self.unpack(operands, function.arity)
        if self.function == "select":
            self.require(operands[0].dtype == "bool", "a bool condition", *operands)
            values = operands[1:]
        dtype = values[0].dtype
        self.require(all(x.dtype == dtype for x in values), "one element type", *operands)
        self.require(dtype in function.dtypes, "another element type", *operands)
        shapes = [x.shape for x in operands if x.rank]
        sizes = [set(column) - {1} or {1} for column in zip(*shapes)]
        fits = len(set(map(len, shapes))) < 2 and all(len(found) == 1 for found in sizes)
        self.require(fits, "shapes that match or stretch from 1", *operands)
        return TensorSpec(tuple(map(min, sizes)), "bool" if function.predicate else dtype)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return FUNCTIONS[self.function].numpy(*map(widened, operands))

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        function = FUNCTIONS[self.function]
        rate = getattr(target, f"{function.unit}_rate")
        return target.issue_cycles + ceil_div(volume(result) * function.uses, rate)


@dataclass(frozen=True)
class Convert(Elementwise):
    """Floats become integers by truncating and saturating; NaN becomes 0."""

    mnemonic = "convert"
    dtype: str

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        self.require(self.dtype in DTYPES, f"one of the types {', '.join(DTYPES)}")
        return TensorSpec(x.shape, self.dtype)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        x = widened(operands[0])
        if x.dtype.kind == "f" and self.dtype in INTEGERS:
            limits = np.iinfo(DTYPES[self.dtype])
            x = np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max)
        return x.astype(DTYPES[self.dtype])

    def cycles(self, target: Target, operands: Sequence[Extents], result: Extents) -> Count:
        return target.issue_cycles + ceil_div(volume(result), target.convert_rate)


@dataclass(frozen=True)
class Bitcast(Elementwise):
    mnemonic = "bitcast"
    dtype: str

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        (x,) = self.unpack(operands, 1)
        numbers = {x.dtype, self.dtype} <= NUMBERS
        same_width = numbers and DTYPES[x.dtype].itemsize == DTYPES[self.dtype].itemsize
        self.require(same_width, f"a number as wide as {self.dtype}", x)
        return TensorSpec(x.shape, self.dtype)

    def compute(self, tile: Tile, *operands: np.ndarray) -> np.ndarray:
        return operands[0].view(DTYPES[self.dtype])
