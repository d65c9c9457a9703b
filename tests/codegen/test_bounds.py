"""The report's lower bound and route lengths, against counts made by hand."""

import numpy as np
import pytest

import waferc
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
