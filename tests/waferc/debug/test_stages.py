"""Dumps, times, snapshots and reproducers."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import waferc
from dialects import nn
from dialects.text import read_module
from passes.pipeline import BACKEND, SIMPLIFY
from passes.routing import RoutePass
from passes.routing.router import OutOfColors
from waferc import debug

QUICK = {"target": "6x6", "effort": 0}
STAGES = ["import", *(step.name for step in SIMPLIFY), "plan", *(step.name for step in BACKEND)]


def test_a_dump_has_each_stage_in_sorted_order_and_replaces_an_earlier_one(shell, small_model):
    Path("ir").mkdir()
    for name in ("099-route.mlir", "001-notes.mlir"):
        Path("ir", name).touch()
    code, said = shell(
        "waferc compile model -o out --dump_ir ir --diff --time-passes --verify-each"
    )
    assert code == 0 and re.search(r"\nnn-fold-views-into-contractions +2 ", said)
    Path("ir/001-notes.mlir").unlink()
    files = sorted(Path("ir").glob("*.mlir"))
    assert [path.name for path in files] == [f"{n:03}-{x}.mlir" for n, x in enumerate(STAGES)]
    assert "pe.program" not in files[0].read_text() and read_module(files[-1])
    assert not Path("ir/001-nn-remove-dead-code.diff").exists()


def test_a_diff_shows_only_the_ops_that_changed(shell, small_model):
    said = shell("waferc compile model --validate-only --print-after nn-fold-scales --diff")[1]
    changed = [line for line in said.splitlines() if re.match(r"[-+] ", line)]
    assert any(line.startswith("-") and "nn.div" in line for line in changed)
    assert changed and not any("tanh" in line or "reverses" in line for line in changed)


def test_waferc_opt_takes_the_same_flags(shell, small_model):
    code, said = shell("waferc-opt model -p match,place --print-before place --time_passes")
    assert code == 0 and said.count("// before") == 1 and re.search(r"\nmatch +1 ", said)
    assert "Did you mean 'place'?" in shell("waferc-opt model --print-after plaec")[1]


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("nn-fold-views-into-contractions#2", {}),
        ("replicate", {"replicas": 2}),
        ("plan", {"mode": "streaming"}),
        ("place", {"precision": "mixed", "half": "bfloat16"}),
        ("route", {"replicas": "auto", "batch": 2}),
        ("allocate", {"seed": 3}),
    ],
)
def test_resuming_gives_the_same_bytes_and_repeats_no_pass(
    adam_step, saved, tmp_path, stage, settings
):
    whole, before, after = (debug.TimePasses() for _ in range(3))
    expected = saved(waferc.compile(adam_step, **QUICK, **settings, instruments=[whole]))
    debug.stop_after(
        stage, adam_step, tmp_path / "s.zip", **QUICK, **settings, instruments=[before]
    )
    assert saved(debug.resume(tmp_path / "s.zip", [after])) == expected
    for name in (step.name for step in (*SIMPLIFY, *BACKEND)):
        runs = [len(timer.seconds.get(name, ())) for timer in (whole, before, after)]
        assert runs[0] == runs[1] + runs[2]


@pytest.mark.parametrize("stage", ["lower", "route#2"])
def test_a_retry_goes_as_in_an_unbroken_compile(stack, saved, tmp_path, monkeypatch, stage):
    right, kernels = RoutePass.apply, []

    def few_colors(self, ctx, module):
        kernels.append(sum(op.name == "pe.program" for op in module.ops))
        if kernels[-1] == kernels[0]:
            raise OutOfColors("no colors", [("fc0", "divides")])
        right(self, ctx, module)

    monkeypatch.setattr(RoutePass, "apply", few_colors)
    expected = saved(waferc.compile(stack(4), **QUICK))
    assert len(kernels) == 2
    debug.stop_after(stage, stack(4), tmp_path / "s", **QUICK)
    assert saved(debug.resume(tmp_path / "s")) == expected


def test_the_commands_stop_twice_and_resume_without_the_model(shell, mlp):
    onnx.save(mlp, "mlp.onnx")
    line = "waferc compile mlp.onnx --dim batch=2 --target 9x9 --effort 0 --precision mixed"
    assert shell(f"{line} -o whole")[0] == shell(f"{line} -o one --stop-after match")[0] == 0
    Path("mlp.onnx").unlink()
    assert shell("waferc resume one --stop-after lower -o two")[0] == 0
    assert shell("waferc resume two -o resumed")[0] == 0
    for path in Path("whole").iterdir():
        assert Path("resumed", path.name).read_bytes() == path.read_bytes()


def test_an_edit_of_the_ir_takes_effect_with_the_right_weights(stack, tmp_path):
    debug.stop_after("import", stack(4), tmp_path, **QUICK)
    lines = (tmp_path / "ir.mlir").read_text().splitlines(True)
    lines.insert(2, "  %extra = nn.constant {values = [1.0]} : tensor<1xf32>\n")
    lines[-2:-1] = [f"  %last = nn.neg {lines[-2].split()[1]} : tensor<4x12xf32>\n"]
    lines.insert(-1, '  nn.output %last {name = "y"}\n')
    (tmp_path / "ir.mlir").write_text("".join(lines))
    feeds = {"x": np.ones((4, 12), np.float32)}
    expected = -nn.interpret(stack(4), feeds).outputs["y"]
    np.testing.assert_allclose(debug.resume(tmp_path).run(feeds, "tiles")["y"], expected, atol=1e-5)


def test_mistakes_get_a_short_error_and_lose_nothing(shell, small_model):
    Path("mine").mkdir()
    Path("mine/ir.mlir").write_text("my own")
    assert "is no snapshot's" in shell("waferc compile model --stop-after match -o mine")[1]
    assert Path("mine/ir.mlir").read_text() == "my own"
    assert (
        "without running replicate" in shell("waferc compile model --stop-after replicate -o s")[1]
    )
    assert "Add -o DIR" in shell("waferc compile model --stop-after match")[1]
    assert "is not a snapshot" in shell("waferc resume mine -o out")[1]
    assert "cannot write the IR" in shell("waferc compile model -o out --dump-ir mine/ir.mlir")[1]
    weights, manifest = small_model / "snapshot.safetensors", small_model / "snapshot.json"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "snapshot.safetensors is unusable" in shell("waferc resume model -o out")[1]
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    assert "format version 2" in shell("waferc resume model -o out")[1]


def test_an_internal_error_leaves_a_reproducer_that_replays_it(shell, small_model, plant):
    plant("crash")
    code, said = shell("waferc compile model -o out --precision mixed")
    assert code == 70 and len(said.splitlines()) <= 5 and "Traceback" not in said
    assert said.startswith("waferc: internal error in lower: KeyError: 'sub'")
    replay, shrink = re.findall(r"it:  (.*)", said)
    with pytest.raises(KeyError, match="sub"):
        shell(replay)
    assert "Wrote reduced: 1 op(s)" in shell(shrink)[1]
    assert json.loads(Path("reduced/snapshot.json").read_text())["job"]["precision"] == "mixed"


def test_in_python_the_error_stays_what_it_is(shell, stack, plant):
    plant("crash")
    with pytest.raises(KeyError) as raised:
        waferc.compile(stack(4), **QUICK)
    assert Path(re.search(r"\S+\.zip", raised.value.__notes__[0])[0]).is_file()


def test_an_instrument_saves_the_model_of_a_compile_that_is_not_the_users(adam_step, tmp_path):
    waferc.validate(adam_step, instruments=[debug.SaveModel(tmp_path)])
    assert debug.resume(tmp_path).get_state().keys() == {"w", "bias", "w/moment", "bias/moment"}


def test_help_imports_neither_the_compiler_nor_its_tools():
    code = (
        "import sys, waferc.cli.main; print(*{'xdsl', 'numpy', 'waferc.debug'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_an_ordinary_compile_does_not_import_the_debugger(tmp_path):
    (tmp_path / "model.mlir").write_text(
        '%x = nn.input {name = "x"} : tensor<4xf32>\n%y = nn.exp %x : tensor<4xf32>\n'
        'nn.output %y {name = "y"}\n'
    )
    code = "import atexit, sys, waferc.cli.main as cli; "
    code += "atexit.register(lambda: print('waferc.debug' in sys.modules)); cli.main()"
    line = [sys.executable, "-c", code, "compile", "model.mlir", "-o", "out", "--effort", "0"]
    assert subprocess.check_output(line, cwd=tmp_path, text=True).split()[-1] == "False"
    assert waferc.load(tmp_path / "out").outputs[0].name == "y"
