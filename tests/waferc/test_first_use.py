"""What people try before they have read the docs."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import waferc

MODEL = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    g (float[N, W] x, float[1] b) => (float[N, W] y) { y = Add(x, b) }
""")
FEEDS = {"x": np.ones((3, 5), np.float32), "b": np.ones(1, np.float32)}


@pytest.mark.parametrize("examples", [FEEDS, tuple(FEEDS.values()), FEEDS["x"]])
def test_examples_pin_an_onnx_model(examples):
    program = waferc.compile(MODEL, "1x1", example_inputs=examples)
    np.testing.assert_array_equal(program.run(FEEDS)["y"], FEEDS["x"] + FEEDS["b"])


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--version", 0, f"waferc {waferc.__version__}"),
        ("bisect m.onnx --input in.npz --target 1x1", 0, "None of"),
        ("compile m.onnx --validate-only --target 1x1 --dim N=3,W=5", 0, "It fits"),
        ("compile m.onnx --validate-only --target 1x1 --shape x=3,5,b=1", 0, "It fits"),
        ("compile m.onnx -o out", 1, "--dim N=SIZE"),
        ("compile m.pt -o out", 1, "export it to ONNX"),
        ("compile m.h5 -o out", 1, ".keras file"),
        ("compile saved_model.pb -o out", 1, "name its folder"),
        ("compile pointer.onnx -o out", 1, "git lfs pull"),
    ],
)
def test_command_lines(shell, line, status, words):
    onnx.save(MODEL, "m.onnx")
    np.savez("in.npz", **FEEDS)
    for name in ("m.pt", "m.h5", "saved_model.pb"):
        Path(name).write_bytes(b"PK\3\4")
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    code, said = shell(f"waferc {line}")
    assert code == status and words in said, said


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": (FEEDS["x"],)}, "target: a tuple names no wafer"),
        ({"dims": ["N"]}, "dims must map"),
        ({"dims": {"N": 2.5, "W": 5}}, "dims must map"),
        ({"shapes": {"x": "3x5"}}, "shapes must map"),
        ({"shapes": {"x": (None, 5)}}, "shapes must map"),
    ],
)
def test_options_of_the_wrong_kind(options, words):
    with pytest.raises(waferc.Error, match=words):
        waferc.compile(MODEL, **options)


@pytest.mark.parametrize(
    ("passes", "missing"),
    [
        ("lower", "match,place"),
        ("match,lower", "match,place"),
        ("place,lower", "match,place"),
        ("place,match,lower", "match,place"),
        ("match,place,lower,balance", "route"),
    ],
)
def test_a_pass_out_of_order(shell, passes, missing):
    Path("m.mlir").write_text("""
        %x = nn.input {name = "x"} : tensor<3xf32>
        %y = nn.tanh %x : tensor<3xf32>
        nn.output %y {name = "y"}
    """)
    code, said = shell(f"waferc-opt m.mlir -p {passes}")
    assert code == 1 and f"Put {missing} before it" in said, said
