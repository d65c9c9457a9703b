"""What the search finds that the simple placer cannot."""

from dataclasses import replace

import numpy as np
import pytest

from passes.placement import Edge, Placed, Problem, Rect, cost, solve
from passes.placement.fronts import Front
from passes.placement.rows import RowPlanner
from passes.placement.search import starts
from passes.placement.search.anneal import Schedule, anneal
from passes.placement.search.arrays import ROW
from passes.placement.search.encoding import Encoding, placement_of
from passes.placement.slide import slide
from tests.passes.placement.problems import assert_legal, chain, divisible, random_problem, shapes

pytestmark = pytest.mark.usefixtures("brief_search")


def test_the_annealer_prices_a_layout_as_the_objective_does():
    checked = 0
    for seed in range(60):
        problem = random_problem(seed)
        count = len(problem.kernels)
        encoding = Encoding(problem, (problem.width, problem.height), np.inf, area_weight=0)
        if (pruned := encoding.pruned(np.full(count, 500.0))) is None:
            continue
        start = starts.even_rows(problem, np.arange(count), np.ones(count), 3)
        plan = Schedule(seed, 200_000, 10.0, 0.1, 1e4)
        state, total, overflow = anneal(encoding.board, pruned.table, start, None, plan)
        if not overflow:
            placement = placement_of(pruned, state)
            assert_legal(problem, placement)
            assert total == pytest.approx(cost(problem, placement).total)
            checked += 1
    assert checked >= 30


def test_it_is_never_worse_than_the_simple_placer():
    for seed in range(100, 120):
        problem = replace(random_problem(seed), thrift=0, wire_weight=0.5)
        if simple := solve(problem, 0):
            assert cost(problem, solve(problem, 2)).total <= cost(problem, simple).total


def test_it_gives_up_time_to_shorten_wires():
    kernel = shapes((10, 20, 100), (2, 20, 110))
    problem = Problem(100, 20, (kernel,) * 6, chain(6), wire_weight=1, thrift=0)
    assert cost(problem, solve(problem, 2)) == (120, 110, 10, 0)


@pytest.mark.parametrize(("weight", "adapters", "time"), [(1, 14, 10), (100, 0, 30)])
def test_it_matches_tilings_when_that_pays(weight, adapters, time):
    kernels = tuple(
        shapes((2, 2, 10), (2, 2, 30), keys=[[index, index], [9, 9]]) for index in range(8)
    )
    problem = Problem(16, 2, kernels, chain(8), adapter_weight=weight, thrift=0)
    result = cost(problem, solve(problem, 2))
    assert (result.adapters, result.time) == (adapters, time)


def test_it_folds_a_graph_with_long_skips():
    skips = tuple(Edge(index, 11 - index, 5.0) for index in range(5))
    problem = Problem(12, 1, (shapes((1, 1, 1)),) * 12, chain(12) + skips, wire_weight=1)
    assert cost(problem, solve(problem, 2)).wirelength == 5 * 5 + 10 * 2 + 1


def test_first_rows_end_between_blocks():
    skips = (Edge(0, 3), Edge(4, 9), Edge(4, 8))
    problem = Problem(9, 9, (shapes((1, 1, 1)),) * 10, chain(10) + skips)
    cuts = starts.even_rows(problem, np.arange(10), np.ones(10), 2)[1]
    assert np.flatnonzero(cuts == ROW).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("rows", "height", "row_starts"),
    [(1, 8, [0]), (1, 7, None), (2, 6, [0, 2]), (2, 5, None), (4, 4, [0, 1, 2, 3])],
)
def test_planning_few_rows(rows, height, row_starts):
    front = Front(np.arange(3), widths=np.array([8, 4, 2]), heights=np.array([1, 3, 8]))
    assert RowPlanner([front] * 4, 8).starts_of_few(rows, 8, height) == row_starts


def test_it_stacks_kernels_beside_a_tall_one():
    tall, small = shapes((5, 30, 10), (1, 1, 99)), shapes((5, 1, 10), (1, 1, 99))
    problem = Problem(10, 30, (tall, *(small,) * 30), chain(31), wire_weight=0.01, thrift=0)
    assert cost(problem, solve(problem, 0)).time == 99
    assert cost(problem, solve(problem, 20)).time == 10


def test_it_improves_on_a_damaged_fabric():
    kernels = tuple(divisible(2000 * (1 + index % 4)) for index in range(30))
    blocked = (Rect(10, 10, 6, 6), Rect(30, 25, 3, 9), Rect(5, 40, 1, 1))
    problem = Problem(60, 60, kernels, chain(30), wire_weight=0.2, blocked=blocked)
    searched = solve(problem, 10)
    assert_legal(problem, searched)
    assert cost(problem, searched).total < 0.9 * cost(problem, solve(problem, 0)).total


def test_sliding_stops_at_blocked_regions():
    kernels = (shapes((2, 2, 1)), shapes((3, 4, 1)))
    wall = (Rect(8, 0, 3, 20), Rect(9, 0, 1, 20))
    problem = Problem(20, 20, kernels, chain(2), wire_weight=1, blocked=wall)
    apart = [Placed(0, Rect(0, 0, 2, 2)), Placed(0, Rect(17, 16, 3, 4))]
    together = slide(problem, apart, (20, 20))
    assert_legal(problem, together)
    assert cost(problem, together).wirelength == 1 + 3 + 1.5
