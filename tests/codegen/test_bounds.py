"""The report's efficiency, bounds and route lengths, against counts made by hand."""

import jax
import numpy as np
import pytest

import waferc
from dialects import nn
from wafer_model.target import Target

WEIGHTS = np.random.default_rng(0).random((48, 40), np.float32)


def report(target):
    inputs = (np.ones((6, 48), np.float32),)
    return waferc.compile(lambda x: x @ WEIGHTS, target, example_inputs=inputs).report


@pytest.mark.parametrize("side", [1, 3, 16])
def test_the_arithmetic_counts_once_however_it_is_tiled(side):
    found = report(f"{side}x{side}")
    assert found["lower_bound"]["cycles"] == pytest.approx(6 * 48 * 40 / side**2)
    distance = found["cycles_per_step"] / found["lower_bound"]["cycles"]
    assert found["lower_bound"]["distance"] == pytest.approx(distance)


def test_unusable_pes_do_no_work():
    region = {"x": 1, "y": 0, "width": 1, "height": 1}
    found = report(Target(width=2, height=2, unusable=[region, region]))
    assert found["usable_pes"] == 3
    assert found["lower_bound"]["cycles"] == pytest.approx(6 * 48 * 40 / 3)


def test_one_pe_needs_a_link_in_and_a_link_out():
    assert report("1x1")["routes"] == {"length": 2, "manhattan_bound": 2, "among_ends": 0}


def check_sums(found):
    step, parts = found["cycles_per_step"], found["cycles_by_part"]
    assert sum(parts.values()) == pytest.approx(step)
    assert parts["multiply_adds"] == pytest.approx(found["efficiency"] * step)
    assert found["step_bound"]["cycles"] <= step
    assert found["first_step_bound"] <= found["first_step_cycles"]
    assert all(kernel["cycles"] <= step for kernel in found["kernels"])


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({}, 1),
        ({"replicas": 2}, 1),
        ({"mode": "streaming"}, 1),
        ({"precision": "mixed"}, 2),
        ({"precision": "mixed", "short_sums": 16}, 4),
    ],
)
def test_efficiency_counts_each_multiply_add_once(options, rate):
    """Each replica needs all of the product that has no batch, and works it out itself."""

    def model(x, y):
        return x @ WEIGHTS + (y @ WEIGHTS).sum(0)

    inputs = np.ones((6, 48), np.float32), np.ones((5, 48), np.float32)
    found = waferc.compile(model, "7x5", example_inputs=inputs, **options).report
    assert found["multiply_adds"] == 11 * 48 * 40
    peak = 35 * rate * found["cycles_per_step"]
    assert found["efficiency"] == pytest.approx(11 * 48 * 40 / peak)
    check_sums(found)


def test_zeros_that_a_product_skips_are_not_its_work():
    sparse = WEIGHTS * (WEIGHTS < 0.1)
    inputs = (np.ones((64, 48), np.float32),)
    streamed, resident = (
        waferc.compile(lambda x: x @ sparse, "2x2", example_inputs=inputs, mode=mode).report
        for mode in ("streaming", "pipelined")
    )
    assert streamed["multiply_adds"] == 64 * np.count_nonzero(sparse)
    assert resident["multiply_adds"] == 64 * sparse.size
    check_sums(streamed)


def test_zeros_between_a_transposed_convolutions_inputs_are_padding():
    def model(x):
        return jax.lax.conv_transpose(x, WEIGHTS[:45, :7].reshape(3, 3, 5, 7), (2, 2), "VALID")

    found = waferc.compile(model, "2x2", example_inputs=(np.ones((2, 9, 9, 5), np.float32),)).report
    assert found["multiply_adds"] == 2 * 81 * 9 * 5 * 7
    check_sums(found)
    assert found["utilization"] * found["active_pes"] == pytest.approx(4 * found["efficiency"])


def test_the_bound_takes_the_input_through_the_channels_of_both_edges():
    bound = report("16x32")["step_bound"]
    assert bound["by_part"] == {"arithmetic": 6 * 48 * 40 / 512, "io": 6 * 48 * 4 / 4, "path": 0}
    assert bound["cycles"] == 6 * 48


@pytest.mark.parametrize(("read", "ops"), [(False, 2), (True, 4)])
def test_a_chain_through_a_state_holds_up_the_next_step_and_a_cache_makes_it_serial(read, ops):
    b = nn.Builder()
    total, x = (
        b.state("total", np.ones(1, np.float32)),
        b.input("x", nn.TensorSpec((1,), "float32")),
    )
    b.update(total, after := total * (cube := x * x * x) + x)
    b.output("y", after if read else cube)
    found = waferc.compile(b.module, "1x1").report
    each = Target().issue_cycles + 1
    assert found["step_bound"]["by_part"]["path"] == ops * each
    assert found["first_step_bound"] == (4 if read else 2) * each
    check_sums(found)
