from dataclasses import replace

import pytest

from passes.placement import Edge, Placed, Problem, Rect, cost, violation
from tests.passes.placement.problems import shapes

PROBLEM = Problem(
    10,
    10,
    (shapes((2, 3, 7), keys=[[1, 2, 3]]), shapes((1, 1, 5), keys=[[1, 0, 0]])),
    (Edge(0, 1, 2.0),),
    wire_weight=10,
    adapter_weight=100,
    blocked=(Rect(8, 8, 2, 2),),
)
FIRST = Placed(0, Rect(0, 0, 2, 3))


@pytest.mark.parametrize(
    ("changes", "total"),
    [({}, 297), ({"time": "sum"}, 302), ({"time_floor": 20}, 310), ({"time_weight": 2}, 304)],
)
def test_cost(changes, total):
    result = cost(replace(PROBLEM, **changes), [FIRST, Placed(0, Rect(4, 0, 1, 1))])
    assert (result.total, result.wirelength, result.adapters) == (total, 9, 2)


@pytest.mark.parametrize(
    ("rect", "message"),
    [
        (Rect(2, 0, 1, 1), None),
        (Rect(1, 2, 1, 1), "kernels 0 and 1 overlap"),
        (Rect(10, 0, 1, 1), "kernel 1 leaves the fabric"),
        (Rect(5, -1, 1, 1), "kernel 1 leaves the fabric"),
        (Rect(9, 9, 1, 1), "kernel 1 covers a blocked region"),
        (Rect(5, 5, 2, 1), "kernel 1 does not have the size of its shape"),
    ],
)
def test_violation(rect, message):
    assert violation(PROBLEM, [FIRST, Placed(0, rect)]) == message
