"""The efficiency of seeded MLPs and encoders of awkward sizes, and what more resources do to it."""

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import waferc
from benchmarks.encoder import encoder
from benchmarks.workloads import mlp
from wafer_model.target import WSE2, WSE3, Target

LEAST_MEDIAN, LEAST = 0.5, 0.3
# The most that each change may multiply a step's cycles by.
CHANGES = {"larger": 1.02, "wse3": 1.02, "mixed": 1.02, "effort": 1.02, "batch": 2.1}
# A fabric gets a PE for this many multiply-adds, or more PEs if the weights need them.
_WORK_PER_PE, _WEIGHTS_PER_PE = 400_000, 2500


class Network(NamedTuple):
    title: str
    # Takes the factor on the batch, and gives the model and its example inputs.
    build: Callable[[int], tuple[Any, Any]]
    width: int
    height: int


def draw(seed: int) -> Network:
    rng = np.random.default_rng(seed)

    def size(low: int, high: int) -> int:
        return int(rng.integers(low, high + 1))

    def perceptron(factor: int) -> tuple[Any, Any]:
        forward, x = mlp(widths, batch * factor, seed)
        return forward, (x,)

    def transformer(factor: int) -> tuple[Any, Any]:
        return encoder(layers, width, length, batch * factor, 997, depth, pooled=True), None

    if seed % 2:
        layers, heads, depth, length, batch = (
            size(2, 5),
            size(3, 9),
            size(23, 59),
            size(37, 119),
            size(3, 11),
        )
        width = heads * depth
        title = f"{layers} encoder layers of width {width}, {batch} x {length} tokens"
        weights = 12 * layers * width**2
        work = batch * length * (weights + 2 * layers * length * width)
        build = transformer
    else:
        widths, batch = [size(150, 950) for _ in range(size(9, 24))], size(100, 400)
        title, build = f"{len(widths) - 1} dense layers, batch {batch}", perceptron
        work = batch * (weights := int(np.dot(widths[1:], widths[:-1])))
    pes = max(work // _WORK_PER_PE, weights // _WEIGHTS_PER_PE)
    across = round(pes**0.5 * rng.uniform(0.75, 1.3))
    return Network(title, build, across, pes // across)


def _report(network: Network, change: str = "") -> dict[str, Any]:
    grown = 1.25 if change == "larger" else 1
    sides = {"width": round(network.width * grown), "height": round(network.height * grown)}
    target: Target = (WSE3 if change == "wse3" else WSE2).model_copy(update=sides)
    model, inputs = network.build(2 if change == "batch" else 1)
    options = {"mixed": {"precision": "mixed"}, "effort": {"effort": 2}}.get(change, {})
    return waferc.compile(model, target, example_inputs=inputs, **options).report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--networks", type=int, default=20)
    parser.add_argument("--changes", action="store_true", help=f"also try: {', '.join(CHANGES)}")
    options = parser.parse_args()
    changes, shares, slower = CHANGES if options.changes else {}, [], 0
    print("| Seed | Network | Fabric | Efficiency | Planned |", *(f"{name} |" for name in changes))
    for seed in range(options.first, options.first + options.networks):
        report = _report(network := draw(seed))
        shares.append(report["efficiency"])
        cycles = report["cycles_per_step"]
        ratios = {name: _report(network, name)["cycles_per_step"] / cycles for name in changes}
        slower += sum(ratios[name] > most for name, most in changes.items())
        print(
            f"| {seed} | {network.title} | {network.width}x{network.height} | {shares[-1]:.0%} |",
            *(f"{ratio:.2f}x |" for ratio in (report["planned_cycles"] / cycles, *ratios.values())),
            flush=True,
        )
    print(f"Median {statistics.median(shares):.0%}, least {min(shares):.0%}.")
    if changes:
        print(f"{slower} of {len(changes) * len(shares)} changes cost more than they may.")
    sys.exit(statistics.median(shares) < LEAST_MEDIAN or min(shares) < LEAST or slower > 0)


if __name__ == "__main__":
    main()
