import json
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import waferc
from wafer_model.target import resolve_target
from waferc.tools.sweeps.smallest import smallest_fabric, whole_wafer


def test_each_row_is_a_real_compile_or_its_reason(command, build, make_model):
    onnx.save(model := make_model(width=64), "model.onnx")
    flags = "--batch 2,8 --precision fp32 --mode pipelined --target 1x1 --target 4x4 --effort 0"
    code, out, errors = command(
        f"sweep model.onnx {flags} --no-smallest --no-try-replicas --json --plot p.svg"
    )
    assert (code, errors) == (0, "Wrote p.svg\n")
    rows = json.loads(out)["rows"]
    assert [(row["batch"], row["target"]) for row in rows] == [
        *((2, "1x1"), (2, "4x4"), (8, "1x1"), (8, "4x4"))
    ]
    assert rows[0]["outcome"] is None
    assert "49,152 bytes are available" in rows[0]["reason"]
    speed = build(model, "4x4", batch=8).report["samples_per_second"]
    assert rows[3]["outcome"]["samples_per_second"] == speed
    texts = [found.text for found in ElementTree.parse("p.svg").iterfind(".//{*}text")]
    assert f"{speed:,.0f}" in texts
    assert texts.count(" does not fit") == 2


def test_replicas_are_tried_and_may_be_listed(build, make_model, monkeypatch):
    # So that `auto` takes them, whatever the planner makes of this model.
    monkeypatch.setattr("waferc.compiler.compilation._LEAST_GAIN", -100)
    model, settings = make_model(width=8), {"precisions": "fp32", "smallest": False, "effort": 0}
    found = waferc.sweep(model, "4x4", batches=[2, 3], **settings)
    assert [(row.batch, row.replicas) for row in found.compared] == [(2, 1), (2, 2), (3, 1)]
    report = build(model, "4x4", 2, replicas=2).report
    assert found.replicated[0].outcome.efficiency == report["efficiency"]
    listed = waferc.sweep(model, "4x4", batches=2, replicas=[2, 3], **settings)
    assert [row.replicas for row in listed.compared] == [2, 3]
    assert "3 replicas cannot share a batch of 2" in str(listed)


def test_the_smallest_fabric_compiles_and_a_smaller_one_does_not(build, make_model):
    model = make_model(width=96)
    found = waferc.sweep(model, "1x1", batches=2, modes="pipelined", effort=0)
    assert "No setting fits" in str(found)
    full, half = (row.outcome for row in found.smallest)
    assert half.width * half.height < full.width * full.height
    size = f"{full.width}x{full.height}"
    assert size in str(found).split("smallest fabric")[1]
    assert build(model, size, 2, mode="pipelined").report["cycles_per_step"] == full.cycles_per_step
    with pytest.raises(waferc.ValidationError):
        build(model, f"{full.width}x{full.height - 1}", 2, mode="pipelined")


@pytest.mark.parametrize(
    ("pes", "size"), [(1, (1, 1)), (2, (2, 1)), (89, (10, 9)), (1000, (32, 32)), (745_501, None)]
)
def test_the_search_trusts_only_a_compile(pes, size):
    def may_fit(target):
        return target.usable_pes >= pes / 2

    def compiled(target):
        return (target.width, target.height) if target.usable_pes >= pes else None

    assert smallest_fabric(waferc.Target(), may_fit, compiled) == size


def test_the_search_keeps_a_targets_constants_but_not_its_damage():
    damage = [{"x": 0, "y": 0, "width": 1, "height": 1}]
    wafer = whole_wafer(waferc.Target(width=4, height=4, sram_bytes=9000, unusable=damage))
    assert (wafer.usable_pes, wafer.sram_bytes) == (750 * 994, 9000)


def test_a_functions_examples_follow_the_batch():
    x, w = np.ones((3, 8), np.float32), np.ones((8, 8), np.float32)
    settings = {"precisions": "fp32", "smallest": False, "effort": 0, "example_inputs": (x, w)}
    found = waferc.sweep(lambda x, w: jnp.tanh(x @ w), "2x2", batches=[1, 16], **settings)
    assert [row.batch for row in found.rows] == [1, 16]
    assert found.fastest.batch == 16


def test_a_batch_that_the_model_cannot_take_is_a_row(make_model):
    model = make_model(width=8)
    model.graph.node[-1].input[1] = "fixed"
    model.graph.initializer.append(numpy_helper.from_array(np.ones((2, 8), np.float32), "fixed"))
    found = waferc.sweep(model, "1x1", batches=[2, 3], precisions="fp32", smallest=False)
    assert [bool(row.outcome) for row in found.rows] == [True, False]
    assert "float32[3,8], float32[2,8]" in found.rows[1].reason


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent.onnx --batch 2", "no such file"),
        ("open.onnx", "--dim batch=N"),
        ("fixed.onnx --batch 2", "fixed batch of 4"),
        ("open.onnx --batch 2,x", "batch: 'x' is no count"),
        ("open.onnx --batch 2 --precision fp8", "precision: 'fp8' is unknown"),
        ("open.onnx --batch 2 --target 4x4,wse9", "target 'wse9' is unknown"),
        ("open.onnx --batch 2 --plot p.pdf", "ends in .svg or .png"),
        ("open.onnx --batch 2 --plot absent/p.png", "does not exist"),
    ],
)
def test_a_mistake_is_refused_before_any_compile(command, make_model, monkeypatch, line, words):
    onnx.save(make_model(), "open.onnx")
    onnx.save(make_model(batch=4), "fixed.onnx")
    monkeypatch.delattr("waferc.compiler.driver.compile")
    code, _, errors = command(f"sweep {line}")
    assert code == 1
    assert words in errors


def test_a_renamed_wse3_is_still_cut_from_a_wse3():
    wse3 = resolve_target("wse3")
    lab = wse3.model_copy(update={"name": "lab", "width": 9, "height": 9})
    assert whole_wafer(lab) == wse3
