"""The scoreboard's workloads at sizes that the cycle engine can run, beside their estimates."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import waferc
from benchmarks.arguments import case_parser
from benchmarks.encoder import encoder
from benchmarks.workloads import mlp, training_step

MOST_MISS, STEPS = 0.05, 4


def _mlp(precision: str) -> waferc.Program:
    forward, x = mlp([96] * 13, 48)
    return waferc.compile(forward, "16x16", example_inputs=(x,), precision=precision)


def _resnet() -> waferc.Program:
    """A stem, four bottleneck blocks and a classifier."""
    rng = np.random.default_rng(0)

    def conv(x: Any, side: int, channels: int, stride: int = 1) -> Any:
        shape = side, side, x.shape[-1], channels
        weight = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[:3]) ** 0.5)
        layouts = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, weight, (stride,) * 2, "SAME", None, None, layouts)

    def forward(x: Any) -> Any:
        x = jax.nn.relu(conv(x, 7, 16, 2))
        for width, stride in ((8, 1), (8, 1), (16, 2), (16, 1)):
            y = jax.nn.relu(conv(jax.nn.relu(conv(x, 1, width)), 3, width, stride))
            skip = x if x.shape[-1] == 4 * width else conv(x, 1, 4 * width, stride)
            x = jax.nn.relu(conv(y, 1, 4 * width) + skip)
        return x.mean((1, 2)) @ rng.standard_normal((x.shape[-1], 100), np.float32)

    return waferc.compile(forward, "48x56", example_inputs=(np.zeros((1, 40, 40, 3), np.float32),))


WORKLOADS: dict[str, Callable[[], waferc.Program]] = {
    "mlp": lambda: _mlp("fp32"),
    "mlp_mixed": lambda: _mlp("mixed"),
    "bert": lambda: waferc.compile(
        encoder(3, 96, 32, 4, 997, 32, pooled=True), "40x48", precision="mixed"
    ),
    "resnet50": _resnet,
    "minilm": lambda: waferc.compile(encoder(2, 64, 32, 2, 997, 16), "40x48"),
    "fc_mnist": lambda: training_step("fc_mnist", "40x48", train_input={"batch_size": 32}),
    "transformer_lm": lambda: training_step(
        "transformer_lm", "32x40", train_input={"batch_size": 4}
    ),
}


def main() -> None:
    names, worst = case_parser(__doc__, WORKLOADS).parse_args().names, 0.0
    print("| Scaled from | Kernels | Estimate | Cycle engine | Miss |\n|---|--:|--:|--:|--:|")
    for name in names:
        program = WORKLOADS[name]()
        # No time depends on a value.
        feeds = {port.name: np.ones(port.shape, port.dtype) for port in program.inputs}
        simulated, report = program.simulate(feeds, STEPS).cycles_per_step, program.report
        miss = report["cycles_per_step"] / simulated - 1
        worst = max(worst, abs(miss))
        cells = len(report["kernels"]), report["cycles_per_step"], round(simulated)
        print(f"| {name} | {' | '.join(f'{x:,}' for x in cells)} | {miss:+.1%} |", flush=True)
    sys.exit(worst > MOST_MISS)


if __name__ == "__main__":
    main()
