"""Cycles of a streamed MLP against the density of its weights, estimated and simulated."""

import sys
from itertools import pairwise

import numpy as np
from xdsl.dialects.builtin import ModuleOp

import waferc
from dialects import nn

DENSITIES = (1.0, 0.8, 0.5, 0.2, 0.1, 0.05)


def pruned_mlp(
    sizes: list[int], batch: int, density: float
) -> tuple[ModuleOp, np.ndarray, np.ndarray]:
    """The model, an input, and NumPy's output for it."""
    rng, b = np.random.default_rng(0), nn.Builder()
    x = y = rng.standard_normal((batch, sizes[0])).astype(np.float32)
    value = b.input("x", nn.TensorSpec(x.shape, "float32"))
    for number, shape in enumerate(pairwise(sizes)):
        w = rng.standard_normal(shape) * (rng.random(shape) < density) / (density * shape[0]) ** 0.5
        b.layer, w = f"fc{number}", w.astype(np.float32)
        value, y = b.map("tanh", b.contract("mk,kn->mn", value, b.constant(w))), np.tanh(y @ w)
    b.output("y", value)
    return b.module, x, y


def main() -> None:
    print("precision  density  estimate  simulated  of dense")
    worst = 0.0
    for precision in ("fp32", "mixed"):
        cycles = []
        for density in DENSITIES:
            module, x, _ = pruned_mlp([96, 160, 160, 10], 16, density)
            program = waferc.compile(module, "8x17", mode="streaming", precision=precision)
            estimate = program.report["cycles_per_step"]
            cycles.append(program.simulate({"x": x}).cycles_per_step)
            worst = max(worst, abs(estimate / cycles[-1] - 1))
            share = cycles[-1] / cycles[0]
            print(f"{precision:9} {density:8.0%} {estimate:9} {cycles[-1]:10.0f} {share:9.0%}")
    sys.exit(worst > 0.1)


if __name__ == "__main__":
    main()
