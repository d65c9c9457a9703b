"""Products that sum in 16 bits over short runs, which doubles their rate, and in fp32 between."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wafer_model.isa.halves import Half, decode, encode

# Folds a function of (carry, slices) over the first axis of some arrays.
Fold = Callable[[Callable[[Any, Any], Any], Any, Sequence[Any]], Any]


def run_letter(terms: Sequence[str]) -> str:
    """Runs lie along the second operand's last summed dimension, and begin at its start."""
    return next((letter for letter in reversed(terms[1]) if letter not in terms[2]), "")


def patch_equation(rank: int) -> str:
    """A convolution as a product of an image's patches and its flattened taps."""
    pixels = string.ascii_uppercase[: rank - 2]
    return f"{pixels}gct,tgck->{pixels}gk"


def _fold(function: Callable[[Any, Any], Any], start: Any, arrays: Sequence[Any]) -> Any:
    return functools.reduce(function, zip(*arrays), start)


def short_sums(
    equation: str, x: Any, y: Any, half: Half, run: int, xp: Any = np, fold: Fold = _fold
) -> Any:
    """Each multiply-add of a run rounds once, to `half`. The operands are float32 already."""
    left, right, out = equation.replace("->", ",").split(",")
    summed, sizes = [c for c in right if c not in out], dict(zip(left + right, x.shape + y.shape))

    def runs(array: Any, term: str) -> Any:
        array = xp.transpose(array, [term.index(c) for c in (*summed, *out) if c in term])
        filling = [(0, 0)] * array.ndim
        filling[len(summed) - 1] = (0, -sizes[summed[-1]] % run)
        array = xp.pad(array, filling)
        count = int(np.prod(array.shape[: len(summed)])) // run
        return array.reshape(count, run, *(sizes[c] if c in term else 1 for c in out))

    def add_term(short: Any, pair: Any) -> Any:
        return decode(encode(xp.asarray(short + pair[0] * pair[1]), half, xp), half, xp)

    zeros = xp.zeros([sizes[c] for c in out], np.float32)
    return fold(
        lambda s, pair: s + fold(add_term, zeros, pair), zeros, (runs(x, left), runs(y, right))
    )
