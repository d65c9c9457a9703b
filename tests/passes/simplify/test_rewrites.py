"""What each kind of redundancy simplifies to. Values are checked on random graphs."""

import numpy as np
import pytest
from xdsl.context import Context

from dialects import nn
from dialects.diagnostics import Problem
from dialects.nn import Builder, TensorSpec, isa
from passes.simplify import SIMPLIFY


@pytest.fixture
def b():
    return Builder()


def given(b, *shape, dtype="float32"):
    return b.input(f"x{len(b.module.ops)}", TensorSpec(shape, dtype))


def left(b, *results):
    """The computations that remain."""
    for index, result in enumerate(results):
        b.output(f"y{index}", result)
    for step in SIMPLIFY:
        step.apply(Context(), b.module)
    b.module.verify()
    return [op.record.name for op in b.module.ops if isinstance(op, nn.ComputeOp)]


def test_boundaries_outlive_dead_code(b):
    x, _ = given(b, 3), b.state("unused", np.float32(0))
    b.host(nn.HostCall("Det", "", ""), [-x], [x.spec])
    b.problem(Problem("here", "cause", "remedy"))
    b.map("exp", x + 1)
    left(b)
    assert [op.name[3:] for op in b.module.ops] == ["input", "state", "neg", "host", "problem"]


def test_equal_floats_stay_apart_and_equal_integers_merge(b):
    x, i = given(b, 3), given(b, 3, dtype="int32")
    assert left(b, x * 0.9, x * 0.9, i + 1, 1 + i) == ["mul", "mul", "add"]


def test_a_folded_broadcast_shrinks_back_to_a_scalar(b):
    assert left(b, given(b, 5, 7) * b.broadcast(b.scalar(0.5, "float32"), (5, 7))) == ["mul"]
    assert [op.weight.spec.shape for op in b.module.ops if isinstance(op, nn.ConstantOp)] == [()]


def test_broadcasts_sink_through_views_into_their_consumer(b):
    wide = b.map("exp", b.broadcast(given(b, 4, 1), (4, 6)))
    viewed = b.slice(b.reshape(wide, (4, 2, 3)), (0, 0, 1), (4, 2, 3))
    assert left(b, given(b, 4, 2, 2) + viewed) == ["exp", "reshape", "add"]


def test_the_gradient_of_a_sum_needs_no_matrix_of_ones(b):
    ones = b.broadcast(given(b), (50, 60))
    assert left(b, b.contract("mn,kn->mk", ones, given(b, 7, 60))) == [
        *("reduce", "reshape", "contract", "reshape", "broadcast")
    ]


def test_views_cancel(b):
    x = given(b, 2, 3, 4)
    there = b.pad(b.reshape(b.transpose(x, (2, 0, 1)), (4, 1, 2, 3)), (1, 0, 0, 0), (0, 0, 2, 0))
    cropped = b.slice(b.concat([there, there], 3), (1, 0, 0, 3), (5, 1, 2, 6))
    assert left(b, b.transpose(b.reshape(cropped, (4, 2, 3)), (1, 2, 0))) == []


def test_a_mean_keeps_its_axis(b):
    x = given(b, 5, 7)
    mean = b.reshape(b.reduce("add", x, [1]) / 7, (5, 1))
    assert left(b, x - b.broadcast(mean, x.shape)) == ["reduce", "div", "sub"]


def test_a_transposed_gradient_is_not_copied_for_each_of_its_users(b):
    gradient = b.transpose(given(b, 5, 7), (1, 0))
    first, second = b.state("m", np.zeros((7, 5), "f4")), b.state("v", np.zeros((7, 5), "f4"))
    b.update(first, first + gradient * 0.1)
    b.update(second, second + gradient * gradient)
    assert left(b).count("transpose") == 1


def test_a_channel_shuffle_stays_channel_last(b):
    image = b.reshape(b.transpose(given(b, 2, 5, 7, 12), (0, 3, 1, 2)), (2, 3, 4, 5, 7))
    shuffled = b.reshape(b.transpose(image, (0, 2, 1, 3, 4)), (2, 12, 5, 7))
    assert left(b, b.transpose(shuffled, (0, 2, 3, 1))) == ["reshape", "transpose", "reshape"]


def test_scales_are_not_folded_into_a_shared_or_trained_weight(b):
    x, shared = given(b, 2, 3), b.constant(np.ones((3, 3), "f4"))
    weights = shared, shared, b.state("w", np.ones((3, 3), "f4")), b.constant(np.ones((3, 3), "f4"))
    for w in weights:
        x = b.map("tanh", b.contract("mk,kn->mn", x, w) * 2)
    assert left(b, x) == ["contract", "mul", "tanh"] * 3 + ["contract", "tanh"]


@pytest.mark.parametrize(
    ("same_counter", "wanted"),
    [(True, ["random_bits"]), (False, ["threefry0", "threefry1", "xor"])],
)
def test_random_bits_need_one_block(b, same_counter, wanted):
    words = [given(b, 3, dtype="uint32") for _ in range(5)]
    others = words[:4] if same_counter else words[1:]
    halves = b.apply(isa.Map("threefry0"), *words[:4]), b.apply(isa.Map("threefry1"), *others)
    assert left(b, b.map("xor", *halves)) == wanted
