"""Measures placement and routing on real networks, and how their time grows with the graph.

python -m benchmarks.placement [resnet50] [minilm] [transformer] [scaling]
"""

import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

import waferc
from benchmarks.arguments import case_parser
from dialects import nn
from dialects.fabric import RectangleOp
from passes.manager.retries import run_backend
from passes.partition.phases import split_phases
from passes.pipeline import BACKEND, run_passes
from passes.placement.place import PlacePass
from passes.simplify import SIMPLIFY
from wafer_model.program.kernel import HOST
from wafer_model.target import WSE2

NETWORKS = ("resnet50", "minilm", "transformer")
MOST_ROUTE_RATIO, MOST_GROWTH = 1.2, 15
_TRANSFORMER = Path(__file__).parent.parent / "examples/transformer_lm"


def _training_step(effort: int) -> waferc.Program:
    from estimator_api import CerebrasEstimator, CSRunConfig
    from estimator_api.params import read_params

    model_fn = runpy.run_path(str(_TRANSFORMER / "model.py"))["model_fn"]
    input_fn = runpy.run_path(str(_TRANSFORMER / "data.py"))["train_input_fn"]
    params = read_params(_TRANSFORMER / "configs/params.yaml")
    config = CSRunConfig(cs_ip="local", cs_config={"effort": effort})
    with tempfile.TemporaryDirectory() as folder:
        return CerebrasEstimator(model_fn, folder, config=config, params=params).compile(input_fn)


def _compiled(name: str, effort: int) -> tuple[dict[str, Any], float]:
    """The report, and the CPU seconds that it took."""
    if name == "transformer":
        start = time.process_time()
        return _training_step(effort).report, time.process_time() - start
    from benchmarks.onnx_networks import network

    model, dims, _ = network(name)
    start = time.process_time()
    return waferc.compile(model, dims=dims, effort=effort).report, time.process_time() - start


def networks(names: list[str], effort: int) -> bool:
    print(
        "| Network | Effort | Kernels | Cycles | Samples/s | Bound, samples/s | Distance "
        "| Route length | Manhattan bound | Ratio | Between kernels | CPU s |"
    )
    print("|---|" + "--:|" * 11)
    length = least = 0
    for name in names:
        for level in dict.fromkeys((1, effort)):
            report, seconds = _compiled(name, level)
            speed, distance = report["samples_per_second"], report["lower_bound"]["distance"]
            links, bound, among = report["routes"].values()
            print(
                f"| {name} | {level} | {len(report['kernels'])} | {report['cycles_per_step']:,} "
                f"| {speed:,.0f} | {speed * distance:,.0f} | {distance:,.1f}x | {links:,} "
                f"| {bound:,} | {links / bound:.3f} | {(links - among) / (bound - among):.3f} "
                f"| {seconds:.0f} |",
                flush=True,
            )
            if level == effort:
                length, least = length + links, least + bound
    print(f"\nAt effort {effort}, the routes are {length / least:.3f}x their Manhattan bound.")
    return length <= MOST_ROUTE_RATIO * least


def residual_chain(layers: int, seed: int = 0) -> ModuleOp:
    """Dense layers of several widths, with a skip connection around every third and fourth."""
    rng, builder = np.random.default_rng(seed), nn.Builder()
    x = skip = builder.input("x", nn.TensorSpec((16, 64), "float32"))
    for layer in range(layers):
        width = 64 if layer % 2 else int(rng.choice([32, 64, 96, 128]))
        weight = rng.standard_normal((x.shape[1], width)).astype(np.float32) / 8
        x = builder.contract("bi,io->bo", x, builder.constant(weight))
        if layer % 4 == 1:
            skip = x
        elif layer % 4 == 3:
            x = x + skip
    builder.output("y", x)
    return builder.module


def _backend_seconds(layers: int, effort: int) -> tuple[int, float]:
    """The kernels, and the CPU time from matching through placing and routing to allocation."""
    module = residual_chain(layers)
    run_passes(SIMPLIFY, module)
    (phase,) = split_phases(module, WSE2).modules
    passes = [
        PlacePass(effort=max(effort - 1, 0)) if isinstance(p, PlacePass) else p for p in BACKEND
    ]
    start = time.process_time()
    done = run_backend(passes, phase).module
    seconds = time.process_time() - start
    return sum(isinstance(op, RectangleOp) and op.record.kind != HOST for op in done.ops), seconds


def scaling(effort: int) -> bool:
    _backend_seconds(30, effort)  # loads the compiled search, which is not timed
    (few, short), (many, long) = (_backend_seconds(layers, effort) for layers in (100, 1000))
    print(
        f"At effort {effort}, {few:,} kernels place and route in {short:.1f} CPU s, and "
        f"{many:,} in {long:.1f}: {long / short:.1f}x."
    )
    return long <= MOST_GROWTH * short


def main() -> int:
    parser = case_parser(__doc__, [*NETWORKS, "scaling"])
    parser.add_argument("--effort", type=int, default=2)
    args = parser.parse_args()
    chosen = [name for name in args.names if name in NETWORKS]
    met = networks(chosen, args.effort) if chosen else True
    met &= scaling(args.effort) if "scaling" in args.names else True
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
