"""Compile options mean the same on the command line, in Python and in the estimator."""

import inspect
import json
import shutil

import numpy as np
import onnx
import pytest

import waferc
from benchmarks.fuzz.files import samples
from estimator_api import CSRunConfig
from estimator_api.settings.run_options import read_options
from estimator_api.settings.training import step_options
from passes.options import OPTIONS, CompileOptions
from tests.fixtures.record import FOLDER
from wafer_model.isa import HALVES


@pytest.fixture
def model(tmp_path):
    onnx.save(samples.convolutional_model(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("name", "written", "plain"),
    [
        ("mode", "Pipeline", "pipelined"),
        ("mode", " weight_streaming", "streaming"),
        ("precision", "float32", "fp32"),
        ("half", "FLOAT16", "fp16"),
        ("half", "bf16", "bfloat16"),
        ("half", "cb16", "cbfloat16"),
        ("replicas", "Auto", "auto"),
        ("replicas", np.int64(4), 4),
        ("replicas", " 2 ", 2),
    ],
)
def test_the_compiler_and_the_estimator_take_the_same_spellings(name, written, plain):
    assert getattr(CompileOptions(**{name: written}), name) == plain
    key = "execution_mode" if name == "mode" else name
    assert getattr(CSRunConfig(**{key: written}), key) == plain


def test_every_format_of_the_hardware_is_offered():
    assert OPTIONS["half"].metadata["metavar"] == "|".join(HALVES)


def test_every_option_is_a_keyword_and_a_flag(shell):
    for function in (waferc.compile, waferc.validate):
        assert OPTIONS.keys() <= inspect.signature(function).parameters.keys()
    for command in ("compile", "sweep", "bisect", "reduce"):
        said = shell(f"waferc {command} --help")[1]
        assert all(f"--{name.replace('_', '-')} " in said for name in OPTIONS.keys() - {"batch"})


def test_a_misspelt_keyword_is_refused(model):
    with pytest.raises(waferc.Error, match=r"no option 'precison'\. Did you mean 'precision'"):
        waferc.compile(model, precison="mixed")


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("--half bf16", True),
        ("--half fp16", True),
        ("", False),
        ("--half bf16 --precision mixed", False),
    ],
)
def test_half_without_mixed_precision_gives_a_warning(shell, model, caplog, flags, warns):
    assert shell(f"waferc compile model.onnx --target 8x8 --validate-only {flags}")[0] == 0
    assert ("Add --precision mixed" in caplog.text) == warns


def test_a_format_that_params_name_and_do_not_use_is_left_out():
    params = {"model": {"mixed_precision": False, "fp16_type": "bfloat16"}}
    assert "half" not in step_options(CSRunConfig(), params, "train", 4, True)
    mixed = CSRunConfig(precision="mixed")
    assert step_options(mixed, params, "train", 4, True)["half"] == "bfloat16"


def test_a_run_script_takes_a_short_flag_with_an_equals_sign(tmp_path):
    (path := tmp_path / "params.yaml").write_text("runconfig: {mode: train}")
    options, _ = read_options(["-m=eval", "-oout", "--steps", "1", "--steps=2"], path)
    assert (options.mode, options.model_dir, options.steps) == ("eval", "out", 2)


@pytest.mark.parametrize(
    ("name", "claim"), [("streamed_training-1", "pipelined"), ("inference-1", "streaming")]
)
def test_a_program_takes_its_mode_from_the_artifact(name, claim, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    report = json.loads((folder / "compile_report.json").read_text())
    (folder / "compile_report.json").write_text(json.dumps(report | {"mode": claim}))
    waferc.seal(folder)
    edited, original = waferc.load(folder), waferc.load(FOLDER / name)
    assert edited.streams == original.streams == (report["mode"] == "streaming")
    for program in (edited, original):
        program.set_state({})
    assert edited.report["cycles_per_step"] == original.report["cycles_per_step"]


@pytest.mark.parametrize(("written", "plain"), [("False", False), ("off", False), ("on", True)])
def test_a_switch_that_comes_as_text_means_what_it_says(written, plain):
    assert CompileOptions(allow_host=written).allow_host is plain
