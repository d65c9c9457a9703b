import numpy as np
import pytest

import waferc
from benchmarks.estimate_accuracy import MIXED_TOLERANCE, compare
from benchmarks.random_graphs import random_case
from codegen.estimate import estimate
from codegen.estimate.links import fullest
from codegen.report.formatting import percent


@pytest.mark.parametrize("seed", [0, 1, 2, 9, 10, pytest.param(11, marks=pytest.mark.slow)])
def test_the_cycle_engine_confirms_the_estimate_and_the_values(seed):
    comparison = compare(seed)
    assert abs(comparison.miss) < 0.1
    assert comparison.value_error < 1e-4


@pytest.mark.parametrize(
    ("seed", "feature"),
    [
        (2, "mixed"),
        (7, "streaming"),
        (10, "replicas"),
        pytest.param(3, "streaming", marks=pytest.mark.slow),
        pytest.param(9, "replicas", marks=pytest.mark.slow),
    ],
)
def test_it_does_so_for_each_feature(seed, feature):
    comparison = compare(seed, feature)
    assert abs(comparison.miss) < 0.1
    assert comparison.value_error < (MIXED_TOLERANCE if feature == "mixed" else 1e-4)


def test_a_clock_for_blocks_of_pes_stays_close_to_one_for_each():
    loaded = waferc.compile(random_case(1, "residual", scale=40).module, "32x32").phases[0]
    assert estimate(loaded, most_cells=32).period == pytest.approx(
        estimate(loaded).period, rel=0.02
    )


def test_links_that_are_equally_full_are_watched_at_even_steps():
    cycles = np.full(1003, 5, np.float32)
    cycles[1000:] = 1, 9, 7
    assert sorted(fullest(cycles, 6)) == [0, 250, 500, 750, 1001, 1002]
    assert sorted(fullest(cycles, 2)) == [1001, 1002]
    assert sorted(fullest(cycles, 1003)) == list(range(1003))


def test_the_bottleneck_is_named():
    def bottleneck(kind, **constants):
        target = waferc.Target(width=12, height=12, **constants)
        return waferc.compile(random_case(3, kind).module, target).report["bottleneck"]

    assert bottleneck("mlp", io_cycles_per_word=1, loop_start_cycles=5000)["kind"] == "compute"
    assert bottleneck("mlp", io_cycles_per_word=400)["kind"] == "io"
    case = random_case(3, "train_mlp", copies=8)
    replicated = waferc.compile(case.module, "40x40", replicas=4).report
    assert replicated["bottleneck"]["kind"] == "training"


def test_a_small_share_is_never_rounded_to_nothing():
    shares = (0, 1e-7, 0.00123, 0.05, 0.0999, 0.5, 1)
    assert [percent(x) for x in shares] == ["0%", "0.00001%", "0.12%", "5%", "10%", "50%", "100%"]
