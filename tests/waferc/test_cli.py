"""The command line, as a user types it."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.random_graphs import relative_error


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "target"), [("mlp", "wse2"), ("mlp", "7x5"), ("cnn", "wse3"), ("cnn", "3x3")]
)
def test_a_moved_artifact_matches_onnxruntime_without_its_model(
    shell, request, tmp_path, name, target
):
    model = request.getfixturevalue(name)
    onnx.save(model, "model.onnx")
    shape = [dim.dim_value or 13 for dim in model.graph.input[0].type.tensor_type.shape.dim]
    x = np.random.default_rng(1).standard_normal(shape).astype(np.float32)
    (expected,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})
    np.savez("in.npz", x=x)
    assert shell(f"waferc compile model.onnx -o built --target {target} --dim batch=13")[0] == 0
    os.remove("model.onnx")
    os.rename("built", "moved")
    assert "is sound" in shell("waferc verify moved")[1]
    for engine in ("fast",) if target.startswith("wse") else ("fast", "tiles"):
        assert shell(f"waferc run moved --input in.npz --output out.npz --engine {engine}")[0] == 0
        assert relative_error(np.load("out.npz")["y"], expected) < 1e-5

    report = json.loads(shell("waferc report moved --json")[1])
    assert shell("waferc report moved")[1] == (tmp_path / "moved/compile_report.txt").read_text()
    assert (
        report["samples_per_second"]
        == 13 * report["target"]["clock_hz"] / report["cycles_per_step"]
    )
    assert all(0 < k["bytes_per_pe"] <= report["target"]["sram_bytes"] for k in report["kernels"])
    named = {node.name for node in model.graph.node if node.op_type != "Flatten"}
    assert named <= {op for kernel in report["kernels"] for op in kernel["source_ops"]}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compile absent.onnx -o out", ["absent.onnx", "no such file"]),
        ("compile cut.onnx -o out", ["cut.onnx"]),
        ("compile odd.onnx -o out --dim batch=2", ["relu0", "Mystery"]),
        ("compile model.onnx -o out", ["batch", "--dim"]),
        ("compile model.onnx -o out --dim batch", ["--dim batch=8"]),
        ("compile model.onnx -o out --dim batch=2 --target wse7", ["wse7", "Use wse2"]),
        ("compile model.onnx -o out --dim batch=2 --mode fast", ["mode: 'fast'"]),
        (
            "compile model.onnx -o out --dim batch=13 --target 2x2 --mode pipelined",
            ["layer 'dense0': needs", "49,152 bytes are available", "larger --target"],
        ),
        ("compile model.onnx -o . --dim batch=2", ["manifest.json that is no artifact's"]),
        ("run out --input absent.npz --output y.npz", ["absent.npz"]),
        ("run out --input model.onnx --output y.npz", ["not a whole .npz"]),
        ("report absent", ["no such folder"]),
    ],
)
def test_a_mistake_gets_a_short_error_and_spoils_nothing(shell, mlp, cnn, tmp_path, line, words):
    onnx.save(cnn, "earlier.onnx")
    onnx.save(mlp, "model.onnx")
    (tmp_path / "cut.onnx").write_bytes(mlp.SerializeToString()[:100_000])
    (tmp_path / "manifest.json").write_text("{}")
    mlp.graph.node[1].op_type = "Mystery"
    onnx.save(mlp, "odd.onnx")
    shell("waferc compile earlier.onnx -o out --dim batch=1 --target 1x1")
    earlier = contents(tmp_path / "out")
    code, said = shell(f"waferc {line}")
    assert code == 1
    assert all(word in said for word in words), said
    assert len(said.splitlines()) <= 4
    assert contents(tmp_path / "out") == earlier


def test_validation_reports_everything_at_once_and_writes_nothing(shell, mlp, tmp_path):
    mlp.graph.node[-1].op_type = "Mystery"
    onnx.save(mlp, "model.onnx")
    code, said = shell("waferc compile model.onnx --validate_only --shape x=13x331")
    assert code == 1
    assert "Mystery" in said
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_the_same_input_gives_the_same_bytes_whatever_the_hash_seed(cnn, tmp_path):
    onnx.save(cnn, tmp_path / "model.onnx")
    for seed in "12":
        line = f"-m waferc compile model.onnx -o {seed} --dim batch=3 --target 20x20"
        subprocess.run(
            [sys.executable, *line.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
            check=True,
        )
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
