"""What the compiler relies on at every effort."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from passes.placement import Problem, Rect, cost, solve
from tests.passes.placement.problems import (
    assert_legal,
    chain,
    divisible,
    extent,
    random_problem,
    shapes,
)

pytestmark = pytest.mark.usefixtures("brief_search")
every_effort = pytest.mark.parametrize("effort", [0, 2])
both_times = pytest.mark.parametrize("time", ["max", "sum"])


@every_effort
def test_random_graphs_on_damaged_fabrics_give_only_legal_placements(effort):
    placed = 0
    for seed in range(40):
        problem = random_problem(seed)
        if (placement := solve(problem, effort, seed)) is not None:
            assert_legal(problem, placement)
            placed += 1
    assert placed >= 30


def test_no_kernels():
    assert solve(Problem(3, 3, (), ())) == []


@every_effort
@both_times
def test_one_kernel_takes_the_only_shape_that_fits(effort, time):
    kernel = shapes((2, 2, 1), (1, 1, 2), (1, 3, 9), (5, 1, 50))
    assert solve(Problem(1, 1, (kernel,), (), time), effort) == [(1, (0, 0, 1, 1))]
    only_gap = Problem(
        6, 3, (shapes((2, 2, 1), (5, 1, 50)),), (), time, blocked=(Rect(0, 0, 5, 2),)
    )
    assert solve(only_gap, effort) == [(1, (0, 2, 5, 1))]


@every_effort
def test_nothing_fits(effort):
    assert solve(Problem(2, 2, (shapes((3, 1, 1)),), ()), effort) is None
    assert solve(Problem(2, 2, (shapes((1, 1, 1)),) * 5, chain(5)), effort) is None
    assert solve(Problem(3, 3, (shapes((2, 2, 1)),) * 2, chain(2)), effort) is None
    assert (
        solve(Problem(2, 2, (shapes((1, 1, 1)),), (), blocked=(Rect(0, 0, 2, 2),)), effort) is None
    )


def test_a_pinwheel_fills_the_fabric():
    arm = shapes((2, 3, 1), (3, 2, 1))
    problem = Problem(5, 5, (arm, shapes((1, 1, 1)), arm, arm, arm), chain(5))
    assert_legal(problem, solve(problem))


def test_pieces_cut_from_a_fabric_go_back_in():
    random = np.random.default_rng(0)
    for _ in range(60):
        width, height = random.integers(3, 13, 2).tolist()
        pieces = [[width, height]]
        for _ in range(random.integers(1, 7)):
            piece = max(pieces, key=np.prod)
            axis = int(np.argmax(piece))
            pieces.append(piece.copy())
            pieces[-1][axis] = int(random.integers(1, piece[axis]))
            piece[axis] -= pieces[-1][axis]
        kernels = tuple(shapes((w, h, 1), (h, w, 1)) for w, h in random.permutation(pieces))
        problem = Problem(width, height, kernels, chain(len(kernels)))
        assert_legal(problem, solve(problem))


@every_effort
@both_times
def test_growth_that_gains_next_to_nothing_is_declined(effort, time):
    kernel = shapes((1, 1, 400), (2, 2, 102), (9, 9, 100))
    placement = solve(Problem(99, 99, (kernel,) * 2, chain(2), time), effort)
    assert [shape for shape, _ in placement] == [1, 1]


@every_effort
@pytest.mark.parametrize(("time", "floor"), [("max", 100), ("sum", 200)])
def test_nothing_is_gained_below_the_floor(effort, time, floor):
    kernel = shapes((1, 1, 400), (2, 2, 100), (4, 4, 25))
    placement = solve(Problem(99, 99, (kernel,) * 2, chain(2), time, floor), effort)
    assert [shape for shape, _ in placement] == [1, 1]


@every_effort
def test_where_times_add_area_goes_to_the_kernel_that_gains_most(effort):
    heavy, light = (shapes(*((n, 1, work / n) for n in range(1, 13))) for work in (900, 100))
    placement = solve(Problem(12, 1, (heavy, light), chain(2), "sum", thrift=0), effort)
    assert [rect.width for _, rect in placement] == [9, 3]


@every_effort
@both_times
def test_a_small_model_is_a_square_block_in_the_corner(effort, time):
    kernels = tuple(divisible(work) for work in (900, 4000, 300, 2500, 4000, 700, 1500, 100))
    placement = solve(Problem(755, 1170, kernels, chain(8), time, wire_weight=0.01), effort)
    rects = [rect for _, rect in placement]
    width, height = extent(placement)
    assert min(rect.x for rect in rects) == min(rect.y for rect in rects) == 0
    assert max(width, height) <= min(2 * width, 2 * height, 60)
    assert sum(rect.width * rect.height for rect in rects) >= 0.5 * width * height


def test_a_thousand_kernels_come_close_to_a_perfect_spread():
    works = np.random.default_rng(0).choice([1e6, 3e6, 8e6], 1000)
    kinds = {work: divisible(work, latency=0) for work in set(works)}
    problem = Problem(
        755, 1170, tuple(kinds[work] for work in works), chain(1000), wire_weight=1e-3
    )
    placement = solve(problem)
    assert_legal(problem, placement)
    assert cost(problem, placement).time <= 1.1 * works.sum() / (755 * 1170)


def test_the_seed_alone_decides_the_result():
    kernels = tuple(divisible(1000 * (1 + index % 5)) for index in range(40))
    problem = Problem(70, 70, kernels, chain(40), wire_weight=0.1)
    first = solve(problem, 20, seed=5)
    assert solve(problem, 20, seed=6) != first
    assert solve(problem, 20, seed=5) == first


def test_a_small_model_does_not_load_the_search():
    script = (
        "import sys; from passes.placement import Problem, solve;"
        "from tests.passes.placement.problems import chain, divisible;"
        "assert solve(Problem(755, 1170, (divisible(1e5),) * 20, chain(20)));"
        "print({'numba', 'scipy'} & set(sys.modules))"
    )
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "set()\n"
