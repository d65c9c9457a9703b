import itertools
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from passes.contest.candidates import list_candidates
from passes.contest.kernels import Kernel, Tiling
from passes.contest.kgraph import read_kgraph
from passes.contest.paint import format_paint
from passes.contest.solution import Choice, score, solve_graph
from wafer_model.errors import Error

GRAPH = read_kgraph(Path(__file__).with_name("small.kgraph"))
STEM, DOWN, SKIP, TAIL = GRAPH.kernels
PAIR = replace(GRAPH, kernels=(STEM, TAIL), edges=((0, 1),))
STEM_CHOICE = Choice(Tiling(3, 2, (2,), (3,)), 0, 0, rotated=False)
TAIL_CHOICE = Choice(Tiling(3, 1, (2, 4, 1), (1, 2, 4)), 9, 1, rotated=True)


@pytest.mark.parametrize(
    ("kernel", "tiling", "size", "time", "memory"),
    [
        (STEM, STEM_CHOICE.tiling, (9, 18), 4 * 6 * 2 * 3 * 15, 360 // 6 + 16 * 12 * 8 // 18),
        (SKIP, Tiling(5, 12, (8,), (16,)), (48, 540), Fraction(3, 9), 1 + 144 * 16 // 960),
        (TAIL, TAIL_CHOICE.tiling, (21, 15), 2 * 6 * 8 * 4, 32 + 48),
        (DOWN, Tiling(2, 2, (1, 1, 1, 1), (4, 4, 4, 1)), (39, 8), 36 * 8 * 16 / 4, 128 + 576),
    ],
)
def test_the_cost_of_a_tiling(kernel, tiling, size, time, memory):
    assert (tiling.size, kernel.time(tiling), kernel.memory(tiling)) == (size, time, memory)


def test_score():
    assert score(PAIR, [STEM_CHOICE, TAIL_CHOICE]) == (2160 + 4 * 14.5 + 50, 2160, 12 + 2.5, 1)


@pytest.mark.parametrize(
    ("graph", "choice", "message"),
    [
        (PAIR, TAIL_CHOICE._replace(x=8), "stem and tail overlap"),
        (PAIR, TAIL_CHOICE._replace(y=28), "tail leaves the grid"),
        (replace(PAIR, memlimit=144), TAIL_CHOICE, "stem needs memory 145"),
    ],
)
def test_illegal_solutions_get_no_score(graph, choice, message):
    with pytest.raises(Error, match=message):
        score(graph, [STEM_CHOICE, choice])


def test_paint():
    assert format_paint(PAIR, [STEM_CHOICE, TAIL_CHOICE]).splitlines() == [
        'include "common.paint"',
        "",
        "stem = conv( 10 12 3 8 3 5 1 1 3 2 2 3 )",
        "stem : name('stem)",
        "stem : place(0 0 R0)",
        "",
        "tail = dblock( 6 6 16 3 1 2 4 1 1 2 4 )",
        "tail : name('tail)",
        "tail : place(9 1 R90)",
        "",
        "kmap = union( stem tail )",
    ]


def test_candidates_are_what_they_claim():
    graph = replace(GRAPH, memlimit=150)
    for kernel, listed in zip(graph.kernels, list_candidates(graph)):
        shapes = listed.shapes
        for shape in range(0, len(shapes.times), 3):
            tiling, rotated = listed.tiling(shape)
            rect = Choice(tiling, 0, 0, rotated).rect
            assert (shapes.widths[shape], shapes.heights[shape]) == rect[2:]
            assert rect.width <= graph.width and rect.height <= graph.height
            assert shapes.times[shape] == pytest.approx(float(kernel.time(tiling)))
            assert kernel.memory(tiling) <= graph.memlimit


@pytest.mark.parametrize("kernel", [STEM, SKIP, TAIL])
def test_no_tiling_beats_every_candidate(kernel):
    graph = replace(GRAPH, kernels=(kernel,), edges=(), width=15, height=15, memlimit=10**6)
    shapes, parts = list_candidates(graph)[0].shapes, len(kernel.parts)
    for h, w, c, *ks in itertools.product(*[range(1, 8)] * 3, *[range(1, 7 - parts)] * parts):
        tiling = Tiling(h, w, (c,) * parts, tuple(ks))
        if max(tiling.size) <= 15:
            inside = (shapes.widths <= tiling.size[0]) & (shapes.heights <= tiling.size[1])
            assert np.min(shapes.times[inside]) <= float(kernel.time(tiling)) + 1e-9


def test_a_split_that_only_saves_memory_is_found():
    kernel = Kernel("dot", "conv", (1, 1, 1, 1, 9, 9, 1, 1))
    graph = replace(GRAPH, kernels=(kernel,), edges=(), width=3, height=20, memlimit=40)
    assert score(graph, solve_graph(graph, effort=0)).time == 81


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 11, "height": 11}, r":15: no tiling of down fits a 11 x 11 grid"),
        ({"width": 2, "height": 2}, r":14: no tiling of stem fits"),
        ({"width": 12, "height": 2, "memlimit": 9999}, r"need at least 54 PEs.*down on line 15"),
        (
            {"kernels": (DOWN,) * 2, "edges": (), "width": 17, "height": 3, "memlimit": 9999},
            "no way to pack",
        ),
    ],
)
def test_infeasible_graphs_name_a_kernel(changes, message):
    with pytest.raises(Error, match=message):
        solve_graph(replace(GRAPH, **changes), effort=0)
