"""Sorting and top-k."""

import numpy as np

from dialects.nn import Value, isa
from frontends.refusals import Unsupported
from frontends.stablehlo.reader import Op, Region
from frontends.stablehlo.tensors import Context, Handler, Tensor
from frontends.tensor_ops import inverse, slice_axis


def _order(x: Value, axis: int, descending: bool) -> Value:
    builder = x.builder
    if not descending:
        return builder.apply(isa.Argsort(axis), x)
    # Reversing before and after keeps equal elements in their first order.
    flip = isa.Reverse((axis,))
    ascending = builder.apply(isa.Argsort(axis), builder.apply(flip, x))
    return x.shape[axis] - 1 - builder.apply(flip, ascending)


def _take(x: Value, order: Value, axis: int) -> Value:
    builder = x.builder
    last = [*(a for a in range(x.rank) if a != axis), axis]
    operands = [builder.transpose(operand, last) for operand in (x, order)]
    return builder.transpose(builder.apply(isa.Gather(x.rank - 1), *operands), inverse(last))


def _keys(context: Context, comparator: Region, dtypes: list[str]) -> list[tuple[int, bool]]:
    """The operands that decide the order, first to last, and whether each is descending.

    Each framework writes its own comparator, so this asks it about random pairs.
    """
    random = np.random.default_rng(0)
    pairs = [random.integers(-2, 3, (2, 512)).astype(isa.DTYPES[dtype]) for dtype in dtypes]
    (before,) = context.probe(comparator, [side for pair in pairs for side in pair])
    keys, tied = [], np.ones(512, bool)
    for operand, (a, b) in enumerate(pairs if before is not None else []):
        deciding = tied & (a != b)
        for descending, expected in ((False, a < b), (True, a > b)):
            if deciding.any() and np.all((before == expected)[deciding]):
                keys.append((operand, descending))
                tied &= a == b
                break
    if before is None or not keys or len(set(before[tied])) > 1:
        raise Unsupported("sort has a comparator of its own", "Compute a key, then sort by it")
    return keys


def _sort(context: Context, op: Op, *operands: Tensor) -> list[Value]:
    values = [x.dense for x in operands]
    axis = op.attributes.get("dimension", -1) % values[0].rank
    for key, descending in reversed(_keys(context, op.regions[0], [x.dtype for x in values])):
        order = _order(values[key], axis, descending)
        values = [_take(x, order, axis) for x in values]
    return values


def _top_k(context: Context, op: Op, x: Tensor) -> list[Value]:
    values, axis = x.dense, x.rank - 1
    order = _order(values, axis, op.attributes.get("largest", True))
    order = slice_axis(order, axis, 0, op.shape[axis])
    return [_take(values, order, axis), order]


HANDLERS: dict[str, Handler] = {"sort": _sort, "top_k": _top_k, "topk": _top_k}
