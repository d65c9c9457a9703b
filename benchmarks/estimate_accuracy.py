"""The estimate beside the cycle engine, and both engines beside JAX, on seeded random graphs."""

import argparse
import statistics
import sys
from typing import NamedTuple

import waferc
from benchmarks.random_graphs import random_case, relative_error

# Seven fabrics and six kinds of graph, so that 42 seeds in a row try every pair.
FABRICS = ("4x4", "8x8", "13x7", "16x16", "24x40", "32x32", "64x64")
STEPS = 4
WORST, MEDIAN, TOLERANCE = 0.10, 0.05, 1e-4


class Comparison(NamedTuple):
    kind: str
    fabric: str
    pes: int
    estimate: int
    simulated: float
    value_error: float

    @property
    def miss(self) -> float:
        return self.estimate / self.simulated - 1


def compare(seed: int) -> Comparison:
    case, fabric = random_case(seed), FABRICS[seed % len(FABRICS)]
    program = waferc.compile(case.module, fabric)
    simulation = program.simulate(case.feeds, STEPS)
    fast = [program.run(case.feeds) for _ in range(STEPS)][-1]
    expected = case.expected(STEPS)[0]["y"]
    error = max(relative_error(outputs["y"], expected) for outputs in (fast, simulation.outputs))
    report = program.report
    return Comparison(
        case.kind,
        fabric,
        report["active_pes"],
        report["cycles_per_step"],
        simulation.cycles_per_step,
        error,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--graphs", type=int, default=42)
    options = parser.parse_args()
    print("seed  kind        fabric    PEs  estimate  simulated    miss  value error")
    results = []
    for seed in range(options.first, options.first + options.graphs):
        results.append(c := compare(seed))
        print(
            f"{seed:4}  {c.kind:10}  {c.fabric:6} {c.pes:6} {c.estimate:9} {c.simulated:10.0f} "
            f"{c.miss:+7.1%}  {c.value_error:11.1e}",
            flush=True,
        )
    misses, error = [abs(c.miss) for c in results], max(c.value_error for c in results)
    median = statistics.median(misses)
    print(f"worst miss {max(misses):.1%}, median {median:.1%}, worst value error {error:.1e}")
    sys.exit(max(misses) > WORST or median > MEDIAN or error > TOLERANCE)


if __name__ == "__main__":
    main()
