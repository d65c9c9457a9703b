import json

import numpy as np
import pytest
from onnx import numpy_helper

import waferc
from dialects import nn


def test_an_artifact_is_the_same_as_its_copy(command, residual):
    residual.save("a")
    assert waferc.diff(residual, "a").same
    assert "same settings, programs, routes and weights" in command("diff a a")[1]
    code, _, errors = command("diff a absent")
    assert (code, "no such folder" in errors) == (1, True)


def test_changed_weights_are_named_with_the_size_of_the_change(residual, build, make_model):
    model = make_model()
    values = numpy_helper.to_array(model.graph.initializer[2]).copy()
    values[5, 7] += 0.25
    model.graph.initializer[2].CopyFrom(numpy_helper.from_array(values, "w2"))
    difference = waferc.diff(residual, build(model))
    found, (changed,) = difference.found, difference.found["weights"]["changed"]
    assert (changed["name"], changed["largest_change"]) == ("third [48x48]", pytest.approx(0.25))
    assert not difference.same
    assert (found["settings"], found["same_programs"], found["same_routes"]) == ({}, True, True)


def test_other_settings_change_speed_memory_and_kernels(command, residual, build, make_model):
    residual.save("a")
    (other := build(make_model(), "4x4", precision="mixed")).save("b")
    found = json.loads(command("diff a b --json")[1])
    assert found["settings"]["precision"] == ["fp32", "mixed"]
    assert found["settings"]["target.width"] == [12, 4]
    assert "mode" not in found["settings"]
    cycles = [program.report["cycles_per_step"] for program in (residual, other)]
    assert found["speed"]["cycles_per_step"] == cycles
    assert found["memory"]["total"][1] == sum(
        k["width"] * k["height"] * k["bytes_per_pe"] for k in other.report["kernels"]
    )
    ours, theirs = ({k["name"] for k in x.report["kernels"]} for x in (residual, other))
    assert {kernel["name"] for kernel in found["kernels"]["changed"]} == ours & theirs != set()
    assert not found["same_routes"]
    assert 0 < found["weights"]["changed"][0]["largest_change"] < 1e-3
    assert "48x48 float32 -> 48x48 fp16" in command("diff a b")[1]


def test_weights_that_only_move_to_the_store_are_the_same(residual, build, make_model):
    found = waferc.diff(residual, build(make_model(), mode="streaming")).found
    assert found["weights"]["changed"] == found["weights"]["only_a"] == []
    assert found["kernels"]["only_a"] == ["first", "second", "third", "last"]


def test_kernels_without_an_estimate_can_be_compared(residual, deadlocked):
    difference = waferc.diff(residual, deadlocked)
    assert difference.found["speed"]["cycles_per_step"][1] is None
    assert "Only in B: a, b" in str(difference)


def test_a_programs_present_state_is_compared(tmp_path):
    b = nn.Builder()
    total = b.state("total", np.zeros(16, np.float32))
    b.update(total, total + b.input("x", nn.TensorSpec((16,), "float32")))
    b.output("y", total)
    program = waferc.compile(b.module, "1x1")
    program.save(tmp_path / "before")
    program.set_state({"total": np.full(16, 3, np.float32)})
    (changed,) = waferc.diff(tmp_path / "before", program).found["weights"]["changed"]
    assert (changed["name"], changed["largest_change"]) == ("total", 3)


def test_an_assumed_sparsity_is_a_setting(build, make_model):
    streamed = {"mode": "streaming", "no_weights": True}
    a, b = (build(make_model(), **streamed, assumed_sparsity=x) for x in (0.5, 0.9))
    assert waferc.diff(a, b).found["settings"] == {"assumed_sparsity": [0.5, 0.9]}
