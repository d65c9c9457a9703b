"""The estimate beside the cycle engine, and both engines beside JAX, on seeded random graphs."""

import argparse
import contextlib
import itertools
import statistics
import sys
from typing import Any, NamedTuple

import waferc
from benchmarks.random_graphs import KINDS, Case, random_case, relative_error
from codegen.estimate import estimate
from wafer_model.target import WSE3, resolve_target

# Seven fabrics and six kinds of graph, so that 42 seeds in a row try every pair.
FABRICS = ("4x4", "8x8", "13x7", "16x16", "24x40", "32x32", "64x64")
FEATURES: dict[str, dict[str, Any]] = {
    "none": {},
    "mixed": {"precision": "mixed"},
    "streaming": {"mode": "streaming"},
    "replicas": {"replicas": 2},
    "loops": {"mode": "pipelined"},
    "wse3": {},
}
# Small PEs on small fabrics, where operands have to pass through in chunks.
LOOP_FABRICS = ("4x4", "5x3", "3x7", "6x6", "8x4", "9x7", "12x10")
# On a whole wafer a clock stands for hundreds of PEs. So few clocks a side make that so here too.
COARSE_CELLS = 2
STEPS = 4
WORST, MEDIAN, TOLERANCE = 0.05, 0.02, 1e-4
# Another order of summation can tip a value over to the next fp16 number.
MIXED_TOLERANCE = 2**-10


class Comparison(NamedTuple):
    kind: str
    fabric: str
    pes: int
    estimate: int
    coarse: float
    simulated: float
    value_error: float

    @property
    def miss(self) -> float:
        return self.estimate / self.simulated - 1


def _has_loops(program: waferc.Program) -> bool:
    return any(kernel.loops for kernel in program.phases[0].kernels)


def _with_loops(seed: int) -> tuple[Case, waferc.Program]:
    """Memory shrinks until a loop appears. If the graph stops fitting first, another is drawn."""
    fabric = resolve_target(LOOP_FABRICS[seed % len(LOOP_FABRICS)])
    for draw in itertools.count():
        case = random_case(seed + 1000 * draw, KINDS[seed % len(KINDS)], scale=7, copies=1 + draw)
        target = fabric.model_copy(update={"runtime_bytes": 0, "instruction_bytes": 4})
        with contextlib.suppress(waferc.Error):
            for _ in range(8):
                if _has_loops(program := waferc.compile(case.module, target, mode="pipelined")):
                    return case, program
                used = max(kernel["bytes_per_pe"] for kernel in program.report["kernels"])
                target = target.model_copy(update={"sram_bytes": int(0.7 * used)})
    raise AssertionError


def _compiled(seed: int, feature: str) -> tuple[Case, waferc.Program]:
    if feature == "loops":
        return _with_loops(seed)
    settings, target = FEATURES[feature], resolve_target(FABRICS[seed % len(FABRICS)])
    if feature == "wse3":
        target = WSE3.model_copy(update=target.model_dump(include={"name", "width", "height"}))
    case = random_case(seed, copies=settings.get("replicas", 1))
    return case, waferc.compile(case.module, target, **settings)


def compare(seed: int, feature: str = "none") -> Comparison:
    case, program = _compiled(seed, feature)
    simulation = program.simulate(case.feeds, STEPS)
    fast = [program.run(case.feeds) for _ in range(STEPS)][-1]
    # JAX in float32 is no oracle for 16-bit rounding: there the engines only check each other.
    expected = fast["y"] if feature == "mixed" else case.expected(STEPS)[0]["y"]
    error = max(relative_error(outputs["y"], expected) for outputs in (fast, simulation.outputs))
    report, loaded = program.report, program.phases[0]
    ratio = estimate(loaded, COARSE_CELLS).period / estimate(loaded).period
    return Comparison(
        case.kind,
        program.target.name,
        report["active_pes"],
        report["cycles_per_step"],
        report["cycles_per_step"] * ratio,
        simulation.cycles_per_step,
        error,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--graphs", type=int, default=42)
    parser.add_argument("--feature", choices=FEATURES, default="none")
    options = parser.parse_args()
    print("seed  kind        fabric    PEs  estimate  simulated    miss  coarse  value error")
    results = []
    for seed in range(options.first, options.first + options.graphs):
        results.append(c := compare(seed, options.feature))
        print(
            f"{seed:4}  {c.kind:10}  {c.fabric:6} {c.pes:6} {c.estimate:9} {c.simulated:10.0f} "
            f"{c.miss:+7.1%} {c.coarse / c.simulated - 1:+7.1%}  {c.value_error:11.1e}",
            flush=True,
        )
    misses, error = [abs(c.miss) for c in results], max(c.value_error for c in results)
    median, coarse = statistics.median(misses), [abs(c.coarse / c.simulated - 1) for c in results]
    print(f"coarse: worst miss {max(coarse):.1%}, median {statistics.median(coarse):.1%}")
    print(f"worst miss {max(misses):.1%}, median {median:.1%}, worst value error {error:.1e}")
    tolerance = MIXED_TOLERANCE if options.feature == "mixed" else TOLERANCE
    sys.exit(max(misses + coarse) > WORST or median > MEDIAN or error > tolerance)


if __name__ == "__main__":
    main()
