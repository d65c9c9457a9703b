"""Matrix products and einsum."""

import string
from collections.abc import Sequence

from dialects.nn import Value
from frontends.onnx.definition import Family, Node
from frontends.onnx.errors import require
from frontends.onnx.ops.common import positions, reshape
from frontends.tensor_ops import replaced, where

ops = Family("Products")
# A tensor, and a letter for each of its axes.
Term = tuple[Value, str]


def _squeezed(term: Term, sizes: dict[str, int]) -> Term:
    """Without the axes of size 1 that stretch to a larger size."""
    x, letters = term
    kept = [axis for axis, letter in enumerate(letters) if x.shape[axis] == sizes[letter]]
    return reshape(x, *(x.shape[axis] for axis in kept)), "".join(letters[axis] for axis in kept)


def _summed(term: Term, needed: str) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return x.builder.reduce("add", x, axes), "".join(c for c in letters if c in needed)


def _diagonal(term: Term) -> Term:
    x, letters = term
    for axis in reversed(range(len(letters))):
        if (first := letters.index(letters[axis])) < axis:
            require(x.shape[first] == x.shape[axis], f"{list(x.shape)} has no diagonal {letters}")
            on_it = x.builder.map("eq", positions(x, first), positions(x, axis))
            x = x.builder.reduce("add", where(on_it, x, 0), [axis])
            letters = "".join(replaced(letters, axis))
    return x, letters


def einsum(terms: Sequence[Term], out: str) -> Value:
    """Multiplies the terms from left to right; axes of size 1 stretch."""
    sizes: dict[str, int] = {}
    shapes = " and ".join(str(list(x.shape)) for x, _ in terms)
    for x, letters in terms:
        for letter, size in zip(letters, x.shape):
            known = sizes.get(letter, 1)
            require(size == known or 1 in (size, known), f"it cannot multiply shapes {shapes}")
            sizes[letter] = size if known == 1 else known
    product, *rest = (_squeezed(_diagonal(term), sizes) for term in terms)
    b = product[0].builder
    while rest:
        factor = rest.pop(0)
        later = out + "".join(letters for _, letters in rest)
        x, left = _summed(product, later + factor[1])
        y, right = _summed(factor, later + left)
        kept = "".join(c for c in dict.fromkeys(later) if c in left + right)
        product = b.contract(f"{left},{right}->{kept}", x, y), kept
    x, letters = _summed(product, out)
    return b.transpose(x, [letters.index(letter) for letter in out])


@ops.define("MatMul")
def matmul(node: Node, x: Value, y: Value) -> Value:
    cause = f"it cannot multiply shapes {list(x.shape)} and {list(y.shape)}"
    require(x.rank and y.rank and x.shape[-1] == y.shape[-min(y.rank, 2)], cause)
    batch = string.ascii_uppercase[: max(x.rank, y.rank, 2) - 2]
    rows, columns = "m" * (x.rank > 1), "n" * (y.rank > 1)
    left, right = (batch + rows + "k")[-x.rank :], (batch + "k" + columns)[-y.rank :]
    return einsum([(x, left), (y, right)], batch + rows + columns)


@ops.define("Gemm", in_float32=True)
def gemm(
    node: Node,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    b = node.b
    require(y.rank == 2, f"its input B has the shape {list(y.shape)}, which is no matrix")
    if transA and x.rank > 1:
        x = b.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
    product = matmul(node, x, b.transpose(y, (1, 0)) if transB else y)
    if bias is None or beta == 0:
        return _scaled(product, alpha)
    terms = [_scaled(product, alpha), _scaled(bias, beta)]
    dtype = terms[0].dtype if terms[0].dtype == terms[1].dtype else "float32"
    result = b.convert(terms[0], dtype) + b.convert(terms[1], dtype)
    require(result.shape == product.shape, f"its input C does not stretch to {list(product.shape)}")
    return result


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return (x if float(factor).is_integer() else x.builder.convert(x, "float32")) * factor


@ops.define("Einsum", in_float32=True)
def einsum_(node: Node, *operands: Value, equation: str) -> Value:
    left, arrow, out = equation.replace(" ", "").partition("->")
    written = left.split(",")
    cause = f"the equation {equation!r} does not fit its inputs"
    require(len(written) == len(operands), cause)
    spans = [x.rank - len(term) + 3 if "..." in term else 0 for x, term in zip(operands, written)]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(spans)]
    terms = [term.replace("...", spare[len(spare) - span :]) for term, span in zip(written, spans)]
    if not arrow:
        out = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    out = out.replace("...", spare)
    fits = all(len(term) == x.rank for term, x in zip(terms, operands))
    letters = set("".join(terms))
    require(fits and set(out) <= letters <= set(string.ascii_letters), cause)
    return einsum(list(zip(operands, terms)), out)
