"""Compiles real networks for a whole wafer and compares their outputs with onnxruntime's."""

import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, helper, numpy_helper

import waferc
from benchmarks.arguments import case_parser
from benchmarks.measuring import alone, peak_gib

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
NETWORKS = [*sorted(path.stem.removeprefix("light_") for path in LIGHT.glob("*.onnx")), "minilm"]
TOLERANCE = 2e-4
# Two inputs must move the output by far more than the tolerance, or a match would prove little.
LEAST_DEPENDENCE = 10 * TOLERANCE

Feeds = dict[str, np.ndarray]


class Measurement(NamedTuple):
    error: float
    dependence: float
    validate_seconds: float
    compile_seconds: float
    peak_gib: float
    mode: str
    kernels: int
    cycles: int


def _random_weight(
    rng: np.random.Generator, shape: list[int], user: NodeProto, position: int
) -> np.ndarray:
    """Gains near one and small biases, so that the signal neither dies out nor blows up."""
    if user.op_type in ("Conv", "Gemm") and position == 1:
        fan_in = math.prod(shape[1:])
        return rng.standard_normal(shape, np.float32) * np.float32(math.sqrt(2 / fan_in))
    multiplies = user.op_type == "Mul" or (
        user.op_type == "BatchNormalization" and position in (1, 4)
    )
    return (rng.uniform(0.8, 1.2, shape) if multiplies else rng.normal(0, 0.01, shape)).astype("f4")


def light_network(name: str, seed: int = 0) -> ModelProto:
    """One of the onnx wheel's networks with random weights, cut off before its softmax."""
    model, rng = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(seed)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    shapes = {name: list(x.shape) for name, x in stored.items() if x.dtype == np.float32}
    shapes |= {node.output[0]: stored[node.input[0]].tolist() for node in fills}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    users = {read: (node, position) for node in nodes for position, read in enumerate(node.input)}
    weights = {name: x for name, x in stored.items() if name in users}
    for weight, shape in shapes.items():
        if weight in users:
            user, position = users[weight]
            seen_as = shape
            if user.op_type in ("Reshape", "Unsqueeze"):
                seen_as = stored[user.input[1]].tolist() if user.op_type == "Reshape" else shape
                user, position = users[user.output[0]]
            weights[weight] = _random_weight(rng, seen_as, user, position).reshape(shape)
    output = nodes.pop().input[0] if nodes[-1].op_type == "Softmax" else graph.output[0].name
    rebuilt = helper.make_graph(
        nodes,
        name,
        [value for value in graph.input if value.name not in stored],
        [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, weight) for weight, array in weights.items()],
    )
    return helper.make_model(rebuilt, opset_imports=model.opset_import, ir_version=7)


def _image(rng: np.random.Generator, shape: list[int]) -> np.ndarray:
    """Noise over four coloured patches; global pooling would average away noise alone."""
    patches = rng.standard_normal((*shape[:2], 2, 2), np.float32)
    patches = patches.repeat(shape[2] // 2, 2).repeat(shape[3] // 2, 3)
    return patches + rng.standard_normal(shape, np.float32) / 2


def network(name: str) -> tuple[ModelProto, dict[str, int], list[Feeds]]:
    """The model, its pinned dimensions, and two different feeds."""
    rng = np.random.default_rng(1)
    if name != "minilm":
        model = light_network(name)
        (image,) = model.graph.input
        shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
        return model, {}, [{image.name: _image(rng, shape)} for _ in range(2)]
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    feeds = [
        {
            "input_ids": rng.integers(0, 30522, (8, 128)),
            "attention_mask": (np.arange(128) < rng.integers(5, 129, (8, 1))).astype(np.int64),
            "token_type_ids": rng.integers(0, 2, (8, 128)),
        }
        for _ in range(2)
    ]
    return model, {"batch_size": 8, "sequence_length": 128}, feeds


def measure(name: str, target: str) -> Measurement:
    model, dims, feeds = network(name)
    started = time.perf_counter()
    waferc.validate(model, target=target, dims=dims)
    validated = time.perf_counter()
    program = waferc.compile(model, target=target, dims=dims)
    compiled = time.perf_counter()
    peak = peak_gib()
    got = np.array([next(iter(program.run(feed).values())) for feed in feeds])
    oracle = onnxruntime.InferenceSession(model.SerializeToString())
    wanted = np.array([oracle.run(None, feed)[0] for feed in feeds])
    report = program.report
    return Measurement(
        max(
            np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in zip(got, wanted)
        ),
        np.abs(got[0] - got[1]).max() / np.abs(wanted).max(),
        validated - started,
        compiled - validated,
        peak,
        report["mode"],
        len(report["kernels"]),
        report["cycles_per_step"],
    )


def main() -> int:
    parser = case_parser(__doc__, NETWORKS)
    parser.add_argument("--target", default="wse2")
    args = parser.parse_args()
    print("| Network | Error | Dependence | Validate | Compile | Peak | Mode | Kernels | Cycles |")
    print("|---" * 9 + "|")
    failed = False
    for name in args.names:
        try:
            found = alone(measure, name, args.target)
        except waferc.Error as error:
            print(f"| {name} | refused: {error} |", flush=True)
            failed = True
            continue
        print(
            f"| {name} | {found.error:.1e} | {found.dependence:.2f} "
            f"| {found.validate_seconds:.1f} s | {found.compile_seconds:.1f} s "
            f"| {found.peak_gib:.1f} GiB | {found.mode} | {found.kernels} | {found.cycles:,} |",
            flush=True,
        )
        failed |= not (found.error <= TOLERANCE and found.dependence >= LEAST_DEPENDENCE)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
