"""The estimate beside the cycle engine, and both engines beside JAX, on seeded random graphs."""

import argparse
import statistics
import sys
from typing import Any, NamedTuple

import waferc
from benchmarks.random_graphs import random_case, relative_error

# Seven fabrics and six kinds of graph, so that 42 seeds in a row try every pair.
FABRICS = ("4x4", "8x8", "13x7", "16x16", "24x40", "32x32", "64x64")
FEATURES: dict[str, dict[str, Any]] = {
    "none": {},
    "mixed": {"precision": "mixed"},
    "streaming": {"mode": "streaming"},
    "replicas": {"replicas": 2},
}
STEPS = 4
WORST, MEDIAN, TOLERANCE = 0.10, 0.05, 1e-4
# Another order of summation can tip a value over to the next fp16 number.
MIXED_TOLERANCE = 2**-10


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


def compare(seed: int, feature: str = "none") -> Comparison:
    settings = FEATURES[feature]
    case, fabric = (
        random_case(seed, copies=settings.get("replicas", 1)),
        FABRICS[seed % len(FABRICS)],
    )
    program = waferc.compile(case.module, fabric, **settings)
    simulation = program.simulate(case.feeds, STEPS)
    fast = [program.run(case.feeds) for _ in range(STEPS)][-1]
    # JAX in float32 is no oracle for 16-bit rounding: there the engines only check each other.
    expected = fast["y"] if feature == "mixed" else case.expected(STEPS)[0]["y"]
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
    parser.add_argument("--feature", choices=FEATURES, default="none")
    options = parser.parse_args()
    print("seed  kind        fabric    PEs  estimate  simulated    miss  value error")
    results = []
    for seed in range(options.first, options.first + options.graphs):
        results.append(c := compare(seed, options.feature))
        print(
            f"{seed:4}  {c.kind:10}  {c.fabric:6} {c.pes:6} {c.estimate:9} {c.simulated:10.0f} "
            f"{c.miss:+7.1%}  {c.value_error:11.1e}",
            flush=True,
        )
    misses, error = [abs(c.miss) for c in results], max(c.value_error for c in results)
    median = statistics.median(misses)
    print(f"worst miss {max(misses):.1%}, median {median:.1%}, worst value error {error:.1e}")
    tolerance = MIXED_TOLERANCE if options.feature == "mixed" else TOLERANCE
    sys.exit(max(misses) > WORST or median > MEDIAN or error > tolerance)


if __name__ == "__main__":
    main()
