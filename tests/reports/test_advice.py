"""Advice is checked by a compile, and a refusal offers only what can help."""

import json
import os
import pty
import sys

import numpy as np
import onnx
import pytest

import waferc
from dialects import nn
from wafer_model.target import resolve_target
from waferc.compiler import advice

LINE = "compile model.onnx --dim batch=8 --target 6x6"


def test_each_piece_applied_gains_what_it_said(command, make_model, monkeypatch):
    onnx.save(make_model(width=64), "model.onnx")
    monkeypatch.delenv("WAFERC_ADVICE")
    code, said, errors = command(f"{LINE} -o out")
    assert (code, errors) == (0, "")
    report = json.loads(command("report out --json")[1])
    assert "--precision mixed" in [piece["flags"] for piece in report["advice"]]
    for piece in report["advice"]:
        assert piece["action"] in said
        assert "None was checked" in command(f"{LINE} -o next --no-advice {piece['flags']}")[1]
        after = waferc.load("next").report
        assert report[piece["measure"]] / after[piece["measure"]] == pytest.approx(piece["gain"])
        assert piece["gain"] >= 1.05
        assert after["cycles_per_step"] == piece["cycles_per_step"]


def test_a_large_model_is_checked_only_when_asked(build, make_model, monkeypatch):
    monkeypatch.setattr(advice, "_SMALL", 1)
    model = make_model(width=4)
    assert build(model, "1x1", 1, advice="auto").report["advice_tried"] == []
    assert "--effort 3" in build(model, "1x1", 1, advice=True).report["advice_tried"]
    with pytest.raises(waferc.Error, match="Use True, False or 'auto'"):
        build(model, advice="maybe")


def test_a_whole_wafer_is_offered_a_smaller_fabric_and_no_larger():
    report = waferc.compile(
        lambda x: x * x, example_inputs=(np.ones(1, np.float32),), advice="auto"
    ).report
    (piece,) = (piece for piece in report["advice"] if "target" in piece["options"])
    assert piece["usable_pes"] < report["usable_pes"]
    assert piece["cycles_per_step"] <= 1.01 * report["cycles_per_step"]


def test_a_bug_in_a_trial_loses_nothing(build, make_model, monkeypatch, caplog):
    monkeypatch.setattr("passes.partition.precision.MixedPrecisionPass.apply", None)
    report = build(make_model(width=4), "1x1", 1, advice="auto").report
    assert "--precision mixed could not be checked" in caplog.text
    assert "--precision mixed" not in report["advice_tried"]
    assert report["advice_tried"]


@pytest.mark.parametrize(("wafer", "larger"), [("2x2", True), ("wse2", False), ("wse3", False)])
def test_a_larger_target_is_offered_only_if_there_is_one(wafer, larger):
    b, target = nn.Builder(), resolve_target(wafer).model_copy(update={"sram_bytes": 4096})
    x = b.input("x", nn.TensorSpec((2**15, 2**15), "float32"))
    b.output("y", x * x)
    with pytest.raises(waferc.ValidationError) as refusal:
        waferc.validate(b.module, target)
    assert ("larger --target" in str(refusal.value)) == larger
    assert "smaller batch" in str(refusal.value)
    assert "streaming" not in str(refusal.value)


def test_weights_that_overflow_alone_are_not_blamed_on_the_batch(build, make_model):
    with pytest.raises(waferc.ValidationError, match="--mode streaming") as refusal:
        build(make_model(width=128), "1x1", mode="pipelined")
    assert "batch" not in str(refusal.value)


def test_a_terminal_sees_the_stage(build, make_model, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        build(make_model(width=4), "1x1")
        shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    assert "Compiling: report" in shown
