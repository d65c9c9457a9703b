"""Whether two runs of a step differ by more than rounding can explain.

A change in the order of a sum can flip a ReLU or the sign that Adam follows, so no fixed tolerance
will do. A difference beyond the usual one is put to a test: the trusted side runs again with noise
somewhat larger than rounding, and whatever that noise can do to a tensor is forgiven.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wafer_model import isa
from waferc.debug.arithmetic import Arithmetic, Arrays, Outcome, Tensor, Work

TOLERANCE = 1e-4
_NOISE = {"float32": 2.0**-18, "float16": 2.0**-9, "bfloat16": 2.0**-6}
_NOISY_PAIRS, _MARGIN = 3, 3
# Larger values are masks, which say nothing of a tensor's scale. XLA flushes smaller ones to zero.
_LARGEST, _SMALLEST = 1e30, 1e-32
# A state is judged by how much it changes, but no more finely than this share of its size.
_STATE_SHARE = 0.01
_EXACT_FUNCTIONS = frozenset(
    {"copy", "max", "min", "neg", "abs", "sign", "floor", "ceil", "round", "select"}
)


def _rounds(operation: isa.Operation | None) -> bool:
    if isinstance(operation, isa.Map):
        return not (operation.name in _EXACT_FUNCTIONS or isa.FUNCTIONS[operation.name].predicate)
    if combine := getattr(operation, "combine", None):
        return combine in ("add", "mul")
    moves = isa.View | isa.Broadcast | isa.Concat | isa.Gather | isa.Patches | isa.Argsort
    return not isinstance(operation, moves | isa.Elementwise)


class Noisy(Arithmetic):
    """Shakes the operands of each op that rounds. Whole numbers are exact, and stay so."""

    def __init__(self, inner: Arithmetic, seed: int, sign: int) -> None:
        self._inner, self._rng, self._sign = inner, np.random.default_rng(seed), sign

    def _shaken(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.name not in _NOISE:
            return x
        wide = x.astype(np.float32)
        size = self._rng.random(x.shape, np.float32) * 2 - 1
        noise = np.float32(self._sign * _NOISE[x.dtype.name]) * (size + np.sign(size)) / 2
        with np.errstate(all="ignore"):
            return np.where(wide == np.rint(wide), wide, wide * (1 + noise)).astype(x.dtype)

    def compute(self, work: Work, operands: Sequence[np.ndarray]) -> np.ndarray:
        if isinstance(product := work.operation, isa.Product) and product.half:
            operands = product.decoded(operands)
            work = work._replace(operation=dataclasses.replace(product, half=None, run=0))
        if _rounds(work.operation):
            operands = [self._shaken(x) for x in operands]
        return self._inner.compute(work, operands)


class _Distance(NamedTuple):
    """The largest gap between finite floats as a share of scale, and how many others differ."""

    gap: float
    unequal: int


def _largest(x: np.ndarray) -> float:
    sizes = np.abs(x)
    return float(sizes.max(initial=0, where=sizes < _LARGEST))


def _gaps(expected: np.ndarray, found: np.ndarray, start: np.ndarray | None) -> np.ndarray:
    """For each element; infinite where integers, NaNs or infinities disagree."""
    if expected.dtype.name not in isa.FLOATS:
        return np.where(expected == found, 0, np.inf)
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    with np.errstate(all="ignore"):
        scale = _largest(expected)
        if start is not None:
            scale = min(scale, _largest(expected - start.astype(np.float64)) + _STATE_SHARE * scale)
        scales = np.where(np.abs(expected) < _LARGEST, max(scale, _SMALLEST), np.abs(expected))
        gaps = np.nan_to_num(np.abs(found - expected) / scales, nan=np.inf, posinf=np.inf)
    return np.where((expected == found) | (np.isnan(expected) & np.isnan(found)), 0, gaps)


def _distance(expected: np.ndarray, found: np.ndarray, start: np.ndarray | None) -> _Distance:
    gaps = _gaps(expected, found, start)
    return _Distance(float(gaps.max(initial=0, where=gaps < np.inf)), int(np.isinf(gaps).sum()))


class Difference(NamedTuple):
    """`pick` takes the tensor that differs from an outcome of the side that is judged."""

    text: str
    pick: Callable[[Outcome], Tensor] | None = None


class _Key(NamedTuple):
    kind: str
    name: str
    copy: int = 0

    def of(self, outcome: Outcome) -> Tensor:
        if self.kind == "output":
            return outcome.outputs[self.name]
        return outcome.state[self.name][self.copy]

    def first(self, outcome: Outcome) -> np.ndarray:
        return self._replace(copy=0).of(outcome).array

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


def _keys(outcome: Outcome) -> list[_Key]:
    copies = [(name, n) for name, found in outcome.state.items() for n in range(len(found))]
    return [_Key("output", x) for x in outcome.outputs] + [_Key("state", *x) for x in copies]


def _misshapen(expected: Outcome, found: Outcome) -> Iterator[Difference]:
    wanted, given = ([key for key in _keys(x) if not key.copy] for x in (expected, found))
    yield from (Difference(f"{key} is gone") for key in wanted if key not in given)
    yield from (Difference(f"{key} is new") for key in given if key not in wanted)
    for key in _keys(found):
        was, now = isa.spec_of_array(key.first(expected)), isa.spec_of_array(key.of(found).array)
        if was != now:
            yield Difference(f"{key} is {now}, not {was}", key.of)


class Comparison(NamedTuple):
    """`gap` is the largest difference that was put down to rounding."""

    difference: Difference | None
    gap: float = 0.0


def compare(
    expected: Outcome, found: Outcome, start: Arrays, rerun: Callable[[int, int], Outcome]
) -> Comparison:
    """`start` is the state before the step. `rerun(seed, sign)` gives `expected` with noise."""
    if misshapen := next(_misshapen(expected, found), None):
        return Comparison(misshapen)

    def began(key: _Key) -> np.ndarray | None:
        return start.get(key.name) if key.kind == "state" else None

    def beyond(key: _Key, noise: _Distance) -> bool:
        usual = max(TOLERANCE, _NOISE.get(key.first(expected).dtype.name, 0))
        gap, unequal = distances[key]
        return gap > usual + _MARGIN * noise.gap or unequal > _MARGIN * noise.unequal

    distances = {k: _distance(k.first(expected), k.of(found).array, began(k)) for k in _keys(found)}
    suspects = [key for key in distances if beyond(key, _Distance(0, 0))]
    # Opposite noises: of a value that lies on a threshold, one or the other takes it across.
    for seed, sign in ((seed, sign) for seed in range(_NOISY_PAIRS) for sign in (1, -1)):
        if suspects:
            noisy = rerun(seed, sign)
            suspects = [
                key
                for key in suspects
                if beyond(key, _distance(key.first(expected), key.first(noisy), began(key)))
            ]
    if not suspects:
        return Comparison(None, max((found.gap for found in distances.values()), default=0.0))
    key = suspects[0]
    was, now = key.first(expected), key.of(found).array
    gaps = _gaps(was, now, began(key))
    worst = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    text = (
        f"{key} differs in {int((gaps > TOLERANCE).sum()):,} of {gaps.size:,} elements; "
        f"{list(worst)} is {now[worst]!s}, not {was[worst]!s}"
    )
    if others := len({(other.kind, other.name) for other in suspects}) - 1:
        text += f"; {others} more tensor(s) differ"
    return Comparison(Difference(text, key.of))
