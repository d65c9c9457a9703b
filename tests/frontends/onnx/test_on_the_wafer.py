"""ONNX models through the whole compiler and the wafer model."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import waferc
from benchmarks import conformance, onnx_networks
from waferc import onnx_backend
from waferc.tools.support_table import support_table

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_a_fixed_sample_of_onnx_own_cases():
    results = [conformance.run_case(case, "16x16") for case in conformance.collect_cases()[::60]]
    assert [result for result in results if result.verdict not in ("pass", "refused")] == []
    assert sum(result.verdict == "pass" for result in results) >= 0.9 * len(results)


def test_the_conformance_judge_sees_a_wrong_answer(models):
    model, feeds = models.one_node("Neg", [np.float32([1, 2])])
    for wanted, verdict in [([-1, -2], "pass"), ([-1, -2.01], "wrong"), ([[-1, -2]], "wrong")]:
        case = conformance.Case("neg", model, [feeds["x0"]], [np.float32(wanted)], 1e-3, 1e-7)
        assert conformance.run_case(case, "4x4").verdict == verdict


def test_the_backend_compiles_again_when_a_bound_input_changes(models, floats):
    text = "g (float[n] x, int64[2] s) => (float[?, ?] y) { t = Neg(x)\n y = Reshape(t, s) }"
    prepared = onnx_backend.prepare(models.parse(text), target="4x4")
    for shape in ([2, 3], [2, 3], [3, 2], [2, 4]):
        x = floats(np.prod(shape))
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])["y"], -x.reshape(shape))
    assert prepared.bound == ["s"]


def test_the_backend_runs_one_node():
    node = helper.make_node("ArgMax", ["x"], ["y"], axis=1, keepdims=0)
    (y,) = onnx_backend.run_node(node, [np.float32([[1, 5, 2], [7, 0, 7]])], target="4x4")
    np.testing.assert_array_equal(y, np.int64([1, 0]), strict=True)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ([], "takes the inputs"),
        ({}, "input 'x' is missing"),
        ([np.zeros(3, np.int64)], r"its shape is \[2\], not \[3\]"),
        ([np.zeros(2, np.float32)], "is float32, but the model takes int64"),
        ([np.int64([1, 2**40])], "holds 1099511627776"),
    ],
)
def test_bad_feeds(models, feeds, message):
    model = models.parse("g (int64[2] x) => (int64[2] y) { y = Neg(x) }")
    with pytest.raises(waferc.Error, match=message):
        onnx_backend.run_model(model, feeds, target="4x4")


def test_a_host_op_needs_permission_and_is_reported(models, floats, tmp_path):
    model = models.parse("""g (float[2, 3, 3] x) => (float[2] y) {
        t = Tanh(x)
        [volume] d = Det(t)
        y = Abs(d)
    }""")
    with pytest.raises(waferc.Error, match=r"volume.*Det.*--allow-host"):
        waferc.compile(model, "8x8")
    waferc.compile(model, "8x8", allow_host=True).save(tmp_path / "program")
    program, feeds = waferc.load(tmp_path / "program"), {"x": floats(2, 3, 3)}
    assert "volume" in str(program.report["host_ops"])
    np.testing.assert_allclose(program.run(feeds)["y"], models.oracle(model, feeds)[0], atol=1e-6)


def test_a_loop_waits_whole_for_the_host_op_that_it_needs(models, floats):
    model = models.parse("""g (float[2, 3, 3] x, float[2] s, float[6, 2] rows) => (float[2] y) {
        d = Det(x)
        y = Scan(s, rows) <num_scan_inputs = 1, body = b (float[2] old, float[2] row) => (new) {
            t = Mul(old, row)
            new = Add(t, d)
        }>
    }""")
    program = waferc.compile(model, "4x4", allow_host=True)
    feeds = {"x": floats(2, 3, 3), "s": floats(2), "rows": floats(6, 2)}
    assert program.phases[-1].kernels[0].repeats
    np.testing.assert_allclose(program.run(feeds)["y"], models.oracle(model, feeds)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in onnx_networks.NETWORKS if name != "minilm"])
def test_a_real_network_matches_onnxruntime(name):
    found = onnx_networks.measure(name, "wse2")
    assert found.error <= onnx_networks.TOLERANCE
    assert found.dependence >= onnx_networks.LEAST_DEPENDENCE


def test_the_example_leaves_padding_out_of_its_embeddings():
    similarities = runpy.run_path(str(ROOT / "examples/minilm/run.py"))["similarities"]
    hidden = np.array([[[3.0, 0], [0, 4]], [[0, 2], [9, 9]]])
    np.testing.assert_allclose(
        similarities(hidden, np.array([[1, 1], [1, 0]])), [[1, 0.8], [0.8, 1]]
    )


def test_the_page_of_ops_is_current():
    page = (ROOT / "docs/using/ops.md").read_text()
    assert page == support_table() + "\n", "run: waferc ops > docs/using/ops.md"


BY_RATE = """g (float[1, n] x, int64 sr, bool[1] flip) => (float[1, 2] y) {
    fast = Equal(sr, high)
    z = If(fast) <
        then_branch = a () => (float[1, 2] t) { t = MatMul(x, wide) },
        else_branch = b () => (float[1, 2] e) { e = MatMul(x, narrow) }>
    minus = Neg(z)
    y = Where(flip, minus, z)
}"""


def test_bind_picks_a_branch_and_an_npz_may_be_big_endian(models, floats, shell):
    model, x = (
        models.parse(BY_RATE, high=16000, wide=floats(6, 2), narrow=floats(3, 2)),
        floats(1, 6),
    )
    Path("m.onnx").write_bytes(model.SerializeToString())
    line = "waferc compile m.onnx -o out --target 4x4 --dim n=6"
    assert "Choose one with --bind sr=VALUE" in shell(line)[1]
    assert "its bound value is no int64" in shell(f"{line} --bind sr=0.5")[1]
    assert "is not understood" in shell(f"{line} --bind sr")[1]
    assert shell(f"{line} --bind sr=16000 --bind flip=True")[0] == 0
    np.savez("in.npz", x=x.astype(">f4"))
    assert shell("waferc run out --input in.npz -o out.npz")[0] == 0
    (wanted,) = models.oracle(model, {"x": x, "sr": np.int64(16000), "flip": [True]})
    np.testing.assert_allclose(np.load("out.npz")["y"], wanted, atol=1e-5)
    program = waferc.compile(model, "4x4", dims={"n": 6}, bind={"sr": 16000, "flip": [True]})
    np.testing.assert_allclose(program.run({"x": x.astype(">f4")})["y"], wanted, atol=1e-5)
