"""Each elementwise function in NumPy and in XLA, against Python's own arithmetic."""

import itertools
import math
import operator
import statistics
import struct

import jax
import ml_dtypes
import numpy as np
import pytest

from wafer_model import isa
from wafer_model.isa import DTYPES, FUNCTIONS
from wafer_model.isa.xla import lower

INF, NAN = math.inf, math.nan


def both_ways(operation, *operands):
    result = operation.infer(*map(isa.spec_of_array, operands))
    found = [isa.evaluate(operation, operands, result)]
    found.append(np.asarray(jax.jit(lambda *xs: lower(operation, *xs))(*operands)))
    assert [isa.spec_of_array(x) for x in found] == [result, result]
    return found


def grid(values, arity, dtype):
    return list(np.array(list(itertools.product(values, repeat=arity)), DTYPES[dtype]).T)


def at_poles(function, poles):
    return lambda x: poles[x] if x in poles else function(x)


def whole(function):
    return lambda x: function(x) if math.isfinite(x) else x


def divide(x, y):
    return x / y if y else x * math.copysign(INF, y)


COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMMON = COMPARISONS | {
    "copy": lambda x: x,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "max": lambda x, y: NAN if x != x or y != y else max(x, y),
    "min": lambda x, y: NAN if x != x or y != y else min(x, y),
    "sign": lambda x: x if x != x else (x > 0) - (x < 0),
}
IN_MATH = "atan2 sqrt cbrt exp expm1 erf erfc sin cos tan asin acos atan sinh cosh tanh asinh acosh"
ON_FLOATS = COMMON | {
    **{name: getattr(math, name) for name in IN_MATH.split()},
    "div": divide,
    "rem": math.fmod,
    "pow": lambda x, y: INF if x == 0 and y < 0 else math.pow(x, y),
    "floor": whole(math.floor),
    "ceil": whole(math.ceil),
    "round": whole(round),
    "rsqrt": lambda x: divide(1, math.sqrt(x)),
    "log": at_poles(math.log, {0: -INF}),
    "log1p": at_poles(math.log1p, {-1: -INF}),
    "atanh": at_poles(math.atanh, {-1: -INF, 1: INF}),
    "logistic": lambda x: 1 / (1 + math.exp(-x)),
    "erf_inv": at_poles(
        lambda x: statistics.NormalDist().inv_cdf((x + 1) / 2) / math.sqrt(2), {-1: -INF, 1: INF}
    ),
    "is_finite": math.isfinite,
}


def truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def on_integers(bits):
    """Results before wrapping. A shift reads its amount as unsigned."""
    modulus = 1 << bits

    def amount(y):
        return min(y % modulus, bits)

    def signed(x):
        return (x + modulus // 2) % modulus - modulus // 2

    return COMMON | {
        "div": lambda x, y: truncated(x, y) if y else -1,
        "rem": lambda x, y: x - truncated(x, y) * y if y else x,
        "pow": lambda x, y: pow(x, abs(y), modulus) if y >= 0 or abs(x) == 1 else 0,
        "not": operator.invert,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "shift_left": lambda x, y: x << amount(y),
        "shift_right_logical": lambda x, y: x % modulus >> amount(y),
        "shift_right_arithmetic": lambda x, y: signed(x) >> amount(y),
    }


ON_BOOLS = COMPARISONS | {
    "copy": bool,
    "not": operator.not_,
    "xor": operator.ne,
    **dict.fromkeys(["and", "min"], operator.and_),
    **dict.fromkeys(["or", "max"], operator.or_),
}
TESTED_ALONE = {"select", "threefry0", "threefry1", "random_bits"}


def functions_of(dtype):
    return [n for n, f in FUNCTIONS.items() if dtype in f.dtypes and n not in TESTED_ALONE]


def results(dtype, values):
    """Each function's name, operands and both results; one XLA program holds them all."""
    operands = {name: grid(values, FUNCTIONS[name].arity, dtype) for name in functions_of(dtype)}
    lowered = jax.jit(lambda given: {n: lower(isa.Map(n), *xs) for n, xs in given.items()})(
        operands
    )
    for name, arrays in operands.items():
        spec = isa.Map(name).infer(*map(isa.spec_of_array, arrays))
        for found in (isa.evaluate(isa.Map(name), arrays, spec), np.asarray(lowered[name])):
            assert isa.spec_of_array(found) == spec, name
            yield name, list(zip(*(x.tolist() for x in arrays))), found


def or_nan(function, *numbers):
    try:
        return function(*numbers)
    except ValueError:
        return NAN


@pytest.mark.parametrize("dtype", sorted(isa.FLOATS))
def test_functions_of_floats(dtype):
    values = [-INF, -2.5, -1, -0.5, 0, 0.125, 0.75, 1, 1.5, 3, INF, NAN]
    units = 4 if dtype == "float32" else 2
    for name, rows, found in results(dtype, values):
        wanted = [or_nan(ON_FLOATS[name], *row) for row in rows]
        bound = units * float(ml_dtypes.finfo(DTYPES[dtype]).eps)
        np.testing.assert_allclose(
            found.astype(float), np.array(wanted, float), bound, err_msg=name
        )


@pytest.mark.parametrize("dtype", sorted(isa.INTEGERS))
def test_functions_of_integers(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, -7, -1, 0, 1, 2, 5, limits.bits - 1, limits.bits, 70, limits.max]
    for name, rows, found in results(dtype, [x for x in values if x >= limits.min]):
        exact = [on_integers(limits.bits)[name](*row) for row in rows]
        wanted = [(x - limits.min) % (1 << limits.bits) + limits.min for x in exact]
        assert [(row, x) for row, x, y in zip(rows, found.tolist(), wanted) if x != y] == [], name


def test_functions_of_bools():
    for name, rows, found in results("bool", [False, True]):
        assert found.tolist() == [ON_BOOLS[name](*row) for row in rows], name


@pytest.mark.parametrize("dtype", DTYPES)
def test_select_stretches_its_operands(dtype):
    if_true, if_false = np.array([[1, 0, 1]], DTYPES[dtype]), np.array(0, DTYPES[dtype])
    for found in both_ways(isa.Map("select"), np.array([[True], [False]]), if_true, if_false):
        assert found.tolist() == [[1, 0, 1], [0, 0, 0]]


def test_threefry_gives_the_published_answers():
    # The known-answer vectors of Random123, as (key, counter) and output words.
    words = np.uint32([[0] * 4, [2**32 - 1] * 4, [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]])
    first, second = [0x6B200159, 0x1CB996FC, 0xC4923A9C], [0x99BA4EFE, 0xBB002BE7, 0x483DF7A0]
    both = list(map(operator.xor, first, second))
    for name, wanted in {"threefry0": first, "threefry1": second, "random_bits": both}.items():
        for found in both_ways(isa.Map(name), *words.T):
            assert found.tolist() == wanted


@pytest.mark.parametrize("source", sorted(isa.FLOATS))
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32"])
def test_floats_truncate_and_saturate(source, dtype):
    x, limits = (
        np.array([-INF, -300, -1.5, 0.75, 2.5, 40960, INF, NAN], DTYPES[source]),
        np.iinfo(dtype),
    )
    wanted = [int(min(max(value, limits.min), limits.max)) for value in x.tolist()[:-1]]
    for found in both_ways(isa.Convert(dtype), x):
        assert found.tolist() == [*wanted, 0]


@pytest.mark.parametrize(
    ("x", "dtype", "wanted"),
    [
        (np.int32([-1, 128, 300]), "int8", [-1, -128, 44]),
        (np.int8([-1, 5]), "uint32", [2**32 - 1, 5]),
        (np.int32([2**24 + 1, -3]), "float32", [2**24, -3]),
        (np.float32([0, -0.0, 0.1, NAN]), "bool", [False, False, True, True]),
        (np.array([True, False]), "bfloat16", [1, 0]),
        (np.float32([257, 259]), "bfloat16", [256, 260]),
        (np.float32([2049, 70000]), "float16", [2048, INF]),
    ],
)
def test_other_conversions(x, dtype, wanted):
    for found in both_ways(isa.Convert(dtype), x):
        assert found.tolist() == wanted


@pytest.mark.parametrize(
    ("source", "dtype", "codes"),
    [("float32", "int32", "fi"), ("float16", "uint16", "eH"), ("int8", "uint8", "bB")],
)
def test_bitcast(source, dtype, codes):
    values = [-3, 0, 100]
    wanted = struct.unpack(f"3{codes[1]}", struct.pack(f"3{codes[0]}", *values))
    for found in both_ways(isa.Bitcast(dtype), np.array(values, source)):
        assert tuple(found.tolist()) == wanted


@pytest.mark.parametrize(
    ("half", "mantissa", "bias"),
    [("fp16", 10, 15), ("bfloat16", 7, 127), ("cbfloat16", 9, 42), ("cbfloat16-31", 9, 31)],
)
def test_narrowing_rounds_ties_to_even_and_widening_is_exact(half, mantissa, bias):
    step, one = 2.0**-mantissa, bias << mantissa
    x = np.float32([0, 1, 1 + step / 2, 1 + 3 * step / 2, -2, INF])
    infinity = 0x7FFF >> mantissa << mantissa
    bits = [0, one, one, one + 2, 0x8000 + one + (1 << mantissa), infinity]
    for found in both_ways(isa.Narrow(half), x):
        assert found.tolist() == bits
    for found in both_ways(isa.Widen(half), np.uint16(bits)):
        assert found.tolist() == [0, 1, 1, 1 + 2 * step, -2, INF]
