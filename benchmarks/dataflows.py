"""The share of a fabric's peak that a chain of products reaches on the cycle engine, when each of
the three tensors in turn is the one that stays put."""

import sys

import waferc
from benchmarks.random_graphs import relative_error
from benchmarks.workloads import mlp

LEAST_SHARE, TOLERANCE = 0.7, 1e-4
FABRICS, DATAFLOWS = ("16x16", "23x13"), ("result", "activations", "weights")
WIDTH, LAYERS, BATCH = 500, 5, 330


def main() -> None:
    forward, x = mlp([WIDTH] * (LAYERS + 1), BATCH, linear=True)
    print("| Fabric | What stays | Kernels | Estimate | Simulated | Share of the peak |")
    print("|---|---|--:|--:|--:|--:|")
    missed = False
    for fabric in FABRICS:
        for dataflow in DATAFLOWS:
            program = waferc.compile(
                forward, fabric, example_inputs=(x,), dataflow=dataflow, mode="pipelined"
            )
            report, simulation = program.report, program.simulate({"x": x}, steps=2)
            share = report["multiply_adds"] / report["usable_pes"] / simulation.cycles_per_step
            print(
                f"| {fabric} | {dataflow} | {len(report['kernels'])} | "
                f"{report['cycles_per_step']:,} "
                f"| {simulation.cycles_per_step:,.0f} | {share:.0%} |",
                flush=True,
            )
            error = relative_error(*simulation.outputs.values(), forward(x))
            missed |= share < LEAST_SHARE or error > TOLERANCE
    sys.exit(missed)


if __name__ == "__main__":
    main()
