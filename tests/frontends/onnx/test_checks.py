"""What only the values fed can decide: a run gives onnxruntime's answer, or an error."""

import numpy as np
import pytest

import waferc
from waferc import Error

BIG = 2**31 - 1


@pytest.mark.parametrize(
    ("op", "fits", "overflows", "others", "attributes"),
    [
        ("Add", [BIG - 5, -7], [BIG - 4, 0], [5], {}),
        ("Sub", [4 - BIG, 7], [3 - BIG, 0], [5], {}),
        ("Mul", [2147, -2147], [1, 2148], [1000003], {}),
        ("Pow", [1290, -3], [1291, 0], [3], {}),
        ("Abs", [-BIG, 3], [-BIG - 1, 0], [], {}),
        ("CumSum", [2**30, 2**30 - 1], [2**30, 2**30], [0], {}),
        ("ReduceSum", [BIG, -BIG], [BIG, 1], [], {}),
        ("ReduceProd", [2**15, -(2**16)], [2**16, 2**16], [], {}),
        ("ReduceSumSquare", [30000, 30000], [40000, 40000], [], {}),
        ("MatMul", [10**4, 10**4], [10**4, 2 * 10**4], [[[10**5], [10**5]]], {}),
        ("ScatterElements", [1, 2], [1, BIG], [[1], [9]], {"reduction": "add"}),
    ],
)
def test_64_bit_arithmetic(models, op, fits, overflows, others, attributes):
    model, feeds = models.one_node(op, list(map(np.int64, [fits, *others])), **attributes)
    models.match(model, feeds)
    with pytest.raises(Error, match=r"^node: a 64-bit integer needs more than"):
        models.run(model, {"x0": np.int64(overflows)})


def test_a_cast_to_64_bits_does_not_saturate(models):
    model, feeds = models.one_node("Cast", [np.float32([-(2**31), 2e9])], to=7)
    models.match(model, feeds)
    with pytest.raises(Error, match="64-bit"):
        models.run(model, {"x0": np.float32([0, 2**31])})


def test_arithmetic_that_cannot_overflow_costs_nothing(models):
    text = """g (bool[2, 9] mask) => (int64[2, 9] y) {
        m = Cast<to=7>(mask)
        c = CumSum(m, one)
        p = Mul(c, m)
        y = Add(p, one)
    }"""
    module = models.simplified(models.parse(text, one=1))
    assert "f32" not in str(module)


def test_every_engine_raises_and_hides_the_check(models, tmp_path):
    text = "g (int64[3] ids) => (int64[3] y) { [hash] p = Mul(ids, prime)\n y = Mod(p, buckets) }"
    model, ids = models.parse(text, prime=1000003, buckets=50021), np.int64([5, 70, 1234])
    waferc.compile(model, "8x8", effort=0).save(tmp_path / "out")
    program = waferc.load(tmp_path / "out")
    assert [port.name for port in program.outputs] == ["y"]
    for engine in ("fast", "tiles", "cycle"):
        np.testing.assert_equal(program.run({"ids": ids}, engine), {"y": ids * 1000003 % 50021})
        with pytest.raises(Error, match=r"^hash: a 64-bit"):
            program.run({"ids": ids * 100}, engine)


WINDOW = """g (float[3, 10, 4] x, int64 at) => (float[?, ?, ?] y) {
    first = Unsqueeze(at, zero)
    sum = Add(three, at)
    last = Unsqueeze(sum, zero)
    starts = Concat<axis=0>(one, first)
    ends = Concat<axis=0>(nine, last)
    y = Slice(x, starts, ends, axes, steps)
}"""


@pytest.mark.parametrize("step", [1, 2])
def test_a_slice_of_fixed_width_at_a_fed_position(models, floats, step):
    numbers = {"zero": [0], "three": 3, "one": [1], "nine": [9], "axes": [0, 1], "steps": [1, step]}
    model, x = models.parse(WINDOW, **numbers), floats(3, 10, 4)
    for at in (0, 7, -4, -10):
        models.match(model, {"x": x, "at": np.int64(at)})
    for at in (8, -3, -11):
        with pytest.raises(Error, match="window of 3 leaves the axis of 10"):
            models.run(model, {"x": x, "at": np.int64(at)})


def test_a_slice_whose_width_is_fed_is_refused(models):
    model = models.parse(
        "g (float[9] x, int64[1] at) => (float[?] y) { end = Add(at, at)\n y = Slice(x, at, end) }"
    )
    assert "must be known at compile time" in models.problems(model)[0]
