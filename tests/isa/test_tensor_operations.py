"""Every other operation in NumPy and in XLA, against its definition one element at a time."""

import functools
import itertools
import operator

import jax
import numpy as np
import pytest

from wafer_model import isa
from wafer_model.isa import DTYPES
from wafer_model.isa.xla import LOWERINGS, lower

COMBINE = {"add": operator.add, "mul": operator.mul, "max": max, "min": min}


def combined(combine, numbers):
    return functools.reduce(COMBINE[combine], numbers)


def window(x, at, taps, strides, gaps):
    return [
        x[tuple(i * stride + t * gap for i, stride, t, gap in zip(at, strides, tap, gaps))]
        for tap in np.ndindex(taps)
    ]


def scattered(combine, table, indices, updates, n, row, column):
    value = table[n, row, column]
    for index, update in zip(indices[n], updates[n, :, column]):
        if index == row:
            value = update if combine == "set" else COMBINE[combine](value, update)
    return value


def convolved(x, w, n, i, j, group, feature):
    taps = itertools.product(range(3), range(2), range(x.shape[-1]))
    return sum(
        x[n, 2 * i + r, j + 3 * s, group, c] * w[r, s, group, c, feature] for r, s, c in taps
    )


STEPS = (2, 3), (2, 1), (1, 2)
INDICES = np.int32([[2, -1, 0, 2, 4], [3, 3, -4, 1, 3]])


def cases(dtype):
    """The operation, its operands or their shapes, the result's shape, and one element of it."""
    yield isa.Reshape((3, 4)), [(2, 6)], (3, 4), lambda x, i, j: x[divmod(4 * i + j, 6)]
    yield isa.Transpose((2, 0, 1)), [(2, 3, 4)], (4, 2, 3), lambda x, i, j, k: x[j, k, i]
    yield isa.Slice((1, 0), (6, 2), (2, 1)), [(7, 3)], (3, 2), lambda x, i, j: x[1 + 2 * i, j]
    yield isa.Reverse((1,)), [(2, 5)], (2, 5), lambda x, i, j: x[i, 4 - j]
    yield isa.Broadcast((3, 2)), [(1, 2)], (3, 2), lambda x, i, j: x[0, j]
    yield isa.Broadcast((3,)), [()], (3,), lambda x, i: x[()]
    yield (
        isa.Pad((1,), (2,), (1,), 1.0),
        [(3,)],
        (8,),
        lambda x, i: x[i // 2] if i in (1, 3, 5) else 1,
    )
    yield isa.Concat(1), [(2, 1), (2, 3)], (2, 4), lambda x, y, i, j: y[i, j - 1] if j else x[i, 0]
    yield isa.Patches(*STEPS), [(5, 7)], (2, 3, 6), lambda x, i, j, k: window(x, (i, j), *STEPS)[k]
    yield (
        isa.Argsort(0),
        [(9, 2)],
        (9, 2),
        lambda x, i, j: sorted(range(9), key=lambda k: x[k, j])[i],
    )
    yield (
        isa.Gather(1),
        [(2, 4, 3), INDICES],
        (2, 5, 3),
        lambda x, at, n, i, j: x[n, at[n, i], j] if 0 <= at[n, i] < 4 else 0,
    )
    yield isa.Gather(0), [(4, 3), np.array(2, np.int32)], (3,), lambda x, at, j: x[2, j]
    combines = ["max", "min"] if dtype == "bool" else list(COMBINE)
    for c in combines:
        yield (
            isa.Reduce(c, (0, 2)),
            [(2, 3, 2)],
            (1, 3, 1),
            lambda x, i, j, k, c=c: combined(c, x[:, j].flat),
        )
        yield (
            isa.Pool(*STEPS, c),
            [(5, 7)],
            (2, 3),
            lambda x, *at, c=c: combined(c, window(x, at, *STEPS)),
        )
        yield (
            isa.Cumulative(1, c),
            [(2, 5)],
            (2, 5),
            lambda x, i, j, c=c: combined(c, x[i, : j + 1]),
        )
    for c in ["set", *combines]:
        yield (
            isa.Scatter(1, c),
            [(2, 4, 3), INDICES, (2, 5, 3)],
            (2, 4, 3),
            functools.partial(scattered, c),
        )
    if dtype != "bool":
        yield isa.Iota((2, 3, 2), 1, dtype), [], (2, 3, 2), lambda i, j, k: j
        yield (
            isa.Conv((2, 1), (1, 3)),
            [(2, 6, 5, 2, 3), (3, 2, 2, 3, 4)],
            (2, 2, 2, 2, 4),
            convolved,
        )
        yield (
            isa.Contract("bkm,nbk->nmb"),
            [(2, 5, 3), (4, 2, 5)],
            (4, 3, 2),
            lambda x, y, n, m, b: sum(x[b, k, m] * y[n, b, k] for k in range(5)),
        )
        yield isa.Contract("m,->m"), [(3,), ()], (3,), lambda x, y, m: x[m] * y[()]


def test_every_operation_has_a_case_and_a_lowering():
    kinds = set(isa.OPERATIONS.values())
    assert set(LOWERINGS) == kinds
    untested = kinds - {type(case[0]) for case in cases("float32")}
    assert untested == {isa.Map, isa.Convert, isa.Bitcast, isa.Narrow, isa.Widen, isa.MergeRank}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "uint16", "bool"])
def test_values(dtype):
    rng = np.random.default_rng(0)
    # Small whole numbers and their products are exact in every type, so results must be equal.
    least, most = {"bool": (0, 1), "uint16": (0, 3)}.get(dtype, (-2, 2))

    def operand(given):
        if isinstance(given, np.ndarray):
            return given
        return rng.integers(least, most + 1, given).astype(DTYPES[dtype])

    listed = list(cases(dtype))
    operands = [list(map(operand, case[1])) for case in listed]
    lowered = jax.jit(lambda given: [lower(case[0], *xs) for case, xs in zip(listed, given)])(
        operands
    )
    for (operation, _, shape, element), arrays, from_xla in zip(listed, operands, lowered):
        spec = operation.infer(*map(isa.spec_of_array, arrays))
        assert spec == isa.TensorSpec(
            shape, "int32" if isinstance(operation, isa.Argsort) else dtype
        )
        exact = [x.astype(np.int64) for x in arrays]
        wanted = np.reshape([element(*exact, *at) for at in np.ndindex(shape)], shape)
        for found in (isa.evaluate(operation, arrays, spec), np.asarray(from_xla)):
            assert isa.spec_of_array(found) == spec, operation
            assert found.tolist() == wanted.astype(found.dtype).tolist(), operation
        assert isa.make_operation(operation.name, operation.attributes) == operation


def check(operation, operands, wanted):
    spec = operation.infer(*map(isa.spec_of_array, operands))
    for found in (isa.evaluate(operation, operands, spec), lower(operation, *operands)):
        np.testing.assert_array_equal(np.asarray(found).astype(float), wanted)


def test_merged_ranks_are_those_of_a_stable_sort():
    runs = np.float32([[1, 2, 2, np.nan], [-0.0, 0, 2, 5], [0, 1, np.nan, np.nan]])
    check(isa.MergeRank(), [runs, runs], [[3, 5, 6, 9], [0, 1, 7, 8], [2, 4, 10, 11]])


def test_nan_spreads_through_extremes_and_sorts_last():
    x = np.float32([1, np.nan, 0, -0.0, -np.inf])
    check(isa.Reduce("max", (0,)), [x], [np.nan])
    check(isa.Pool((2,), (1,), (1,), "min"), [x], [np.nan, np.nan, 0, -np.inf])
    check(isa.Cumulative(0, "max"), [x], [1, *[np.nan] * 4])
    check(isa.Argsort(0), [x], [4, 2, 3, 0, 1])


@pytest.mark.parametrize("combine", ["max", "min"])
def test_nan_survives_at_sizes_that_xla_hands_to_a_library(combine):
    x = np.ones((64, 66), np.float32)
    x[0, 7] = np.nan

    def first_rows(x):
        summed = lower(isa.Reduce("add", (1,)), lower(isa.Map(combine), x, x * 0 + x[1]))
        pooled = lower(isa.Pool((2, 2), (2, 2), (1, 1), combine), x)[:, 3]
        return [y.ravel()[:2] for y in (lower(isa.Reduce(combine, (1,)), x), pooled, summed)]

    np.testing.assert_array_equal(jax.jit(first_rows)(x), [[np.nan, 1], [np.nan, 1], [np.nan, 66]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_short_floats_are_summed_in_float32(dtype):
    ones = np.ones(4096, DTYPES[dtype])
    check(isa.Reduce("add", (0,)), [ones], [4096])
    check(isa.Contract("k,k->"), [ones, ones], 4096)
    check(isa.Pool((4096,), (1,), (1,), "add"), [ones], [4096])
    check(isa.Conv((), ()), [ones.reshape(1, 1, -1), ones.reshape(1, -1, 1)], [[[4096]]])


def test_integer_products_keep_every_bit():
    x = np.int32([2**15 + 1, 3])
    check(isa.Contract("k,k->"), [x, x], (2**15 + 1) ** 2 + 9)
    check(
        isa.Conv((1,), (1,)),
        [x.reshape(1, 2, 1, 1), x.reshape(2, 1, 1, 1)],
        [[[[(2**15 + 1) ** 2 + 9]]]],
    )
