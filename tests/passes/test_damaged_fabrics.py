"""Targets with unusable regions: kernels and routes keep off them, and the values stay right."""

import json

import numpy as np
import pytest

import waferc
from benchmarks.random_graphs import random_case, relative_error
from dialects.fabric import TargetOp, target_of
from dialects.text import read_module
from passes.analysis.usable import blocked_regions
from wafer_model.errors import Fault
from wafer_model.loader.phase import LoadedPhase
from wafer_model.target import Target, resolve_target


def damaged(width, height, *regions, **fields):
    unusable = [dict(zip(("x", "y", "width", "height"), map(int, r))) for r in regions]
    return Target(width=width, height=height, unusable=unusable, **fields)


def random_target(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(6, 25, 2)
    sides = rng.integers(1, 5, (size.prod() // 20, 2))
    regions = np.hstack([rng.integers(0, size - sides + 1), sides])
    fields = {"colors": int(rng.choice([16, 24])), "io_pitch": int(rng.choice([2, 5]))}
    return damaged(*map(int, size), *regions, **fields)


def assert_keeps_off(program, target):
    used = [(k["x"], k["y"], k["width"], k["height"]) for k in program.report["kernels"]]
    used += [row[:4] for loaded in program.phases for row in loaded.phase.routes.tolist()]
    for x, y, width, height in used:
        for r in target.unusable:
            assert not (r.x - width < x < r.x + r.width and r.y - height < y < r.y + r.height)


def check(seed):
    case, target = random_case(seed), random_target(seed)
    program = waferc.compile(case.module, target)
    assert_keeps_off(program, target)
    outputs, weights = case.expected(1)
    assert relative_error(program.run(case.feeds, "tiles")["y"], outputs["y"]) < 1e-4
    assert all(relative_error(x, weights[name]) < 1e-4 for name, x in program.get_state().items())
    routes = program.report["routes"]
    assert routes["length"] >= routes["manhattan_bound"]
    assert program.report["lower_bound"]["distance"] > 1


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_on_random_damage(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 120))
def test_many_more(seed):
    check(seed)


def test_wavelets_go_around_a_wall_to_the_only_channel(tmp_path):
    case, target = random_case(0), damaged(10, 8, (0, 0, 1, 1), (8, 0, 1, 7))
    waferc.compile(case.module, target).save(tmp_path / "out")
    program = waferc.load(tmp_path / "out")
    assert program.target == target
    assert_keeps_off(program, target)
    assert program.report["routes"]["length"] > program.report["routes"]["manhattan_bound"]
    assert relative_error(program.run(case.feeds, "cycle")["y"], case.expected(1)[0]["y"]) < 1e-4


def test_a_pocket_that_the_host_cannot_reach_stays_empty():
    target = damaged(9, 9, (0, 0, 6, 1), (5, 1, 1, 8))
    assert blocked_regions(target)[2:] == ((0, 1, 5, 8),)
    program = waferc.compile(random_case(0).module, target)
    assert min(kernel["x"] for kernel in program.report["kernels"]) >= 6


def test_a_fabric_without_a_channel_is_refused():
    with pytest.raises(waferc.Error, match="cover every I/O channel"):
        waferc.validate(random_case(0).module, damaged(4, 4, (0, 0, 4, 1)))


def test_validation_does_not_promise_room_that_damage_has_split_up():
    def layer(x):
        return x @ np.random.default_rng(0).random((200, 260), np.float32)

    inputs = (np.ones((2, 200), np.float32),)
    # Four fifths of the PEs are left, but no rectangle that could hold the weights.
    pits = [(x, y, 1, 1) for x in range(12) for y in range(12) if (x + 2 * y) % 5 == 1]
    settings = {"example_inputs": inputs, "mode": "pipelined"}
    assert waferc.validate(layer, damaged(12, 12, (5, 5, 1, 1)), **settings).certain
    with pytest.raises(waferc.ValidationError, match=r"even with all (4x1|2x2|1x4) to itself"):
        waferc.validate(layer, damaged(12, 12, *pits), **settings)


def test_loading_faults_where_a_kernel_or_route_touches_damage():
    target = damaged(6, 6, (0, 0, 3, 1), (0, 1, 1, 5))
    program = waferc.compile(random_case(0).module, target)
    phase, kernel = program.phases[0].phase, program.phases[0].kernels[0]
    with pytest.raises(Fault, match=rf"covers PE \({kernel.x}, {kernel.y}\), .* unusable"):
        LoadedPhase(phase, damaged(6, 6, (kernel.x, kernel.y, 1, 1)))
    phase = waferc.compile(random_case(0).module, damaged(30, 6, (0, 0, 1, 1))).phases[0].phase
    with pytest.raises(Fault, match=r"router \(29, 0\), color \d+: .* unusable"):
        LoadedPhase(phase, damaged(30, 6, (29, 0, 1, 1)))


def test_regions_survive_the_text_of_the_ir(tmp_path):
    target = damaged(5, 4, (1, 2, 3, 1), (0, 3, 1, 1))
    (tmp_path / "target.mlir").write_text(str(TargetOp(target)))
    assert target_of(read_module(tmp_path / "target.mlir")) == target


@pytest.mark.parametrize(
    ("unusable", "message"),
    [
        ([{"x": 7, "y": 0, "width": 2, "height": 1}], r"2x1 at \(7, 0\) leaves the 8x8 fabric"),
        ([{"x": 1, "y": 0, "width": 0, "height": 1}], r"unusable\[0\].width: .* or equal to 1"),
        ([{"x": True, "y": 0, "width": 1, "height": 1}], r"unusable\[0\].x: .* integer"),
        ([{"x": 1, "y": 0, "width": 1}], r"unusable\[0\].height is missing"),
        ([[1, 2, 3, 4]], r"unusable\[0\] is malformed \(write"),
        ({"x": 1}, "unusable is malformed"),
    ],
)
def test_a_bad_region_is_refused_by_place(tmp_path, unusable, message):
    path = tmp_path / "bad.json"
    path.write_text(json.dumps({"width": 8, "height": 8, "unusable": unusable}))
    with pytest.raises(waferc.Error, match=message):
        resolve_target(path)
