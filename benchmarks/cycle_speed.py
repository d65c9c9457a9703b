"""How fast the cycle engine steps a fabric, and in how much memory it steps a whole wafer."""

import sys
import time

import jax
import numpy as np

import waferc
from benchmarks.handwritten import all_reduce
from benchmarks.measuring import peak_gib
from wafer_model.engines.cycle import MOST_CYCLES, CycleEngine
from wafer_model.target import WSE2, Target

LEAST_RATE, MOST_GIB = 30e6, 8
# From the logs of Cerebras's fabric simulator, on other machines.
VENDOR_RATE = 0.5e6
LAYERS, WIDTH, BATCH = 6, 512, 16


def compiled_mlp(target: Target) -> waferc.Program:
    weights = np.random.default_rng(0).standard_normal((LAYERS, WIDTH, WIDTH), np.float32)

    def model(x: jax.Array) -> jax.Array:
        for weight in weights:
            x = jax.nn.relu(x @ weight)
        return x

    return waferc.compile(model, target, example_inputs=(np.zeros((BATCH, WIDTH), np.float32),))


def measure(name: str, program: waferc.Program, most_cycles: int = MOST_CYCLES) -> float:
    """Router-cycles a CPU second in a program's first step, skipped ones aside."""
    engine, target = CycleEngine(program.phases[0]), program.target
    engine.advance(1, 1)
    start = time.process_time()
    while not engine.steps_done and engine.cycles_stepped < most_cycles:
        engine.advance(1, MOST_CYCLES)
    seconds, stepped = time.process_time() - start, engine.cycles_stepped * target.usable_pes
    print(
        f"{name} on {target.width}x{target.height}: {stepped / seconds / 1e6:.1f} million "
        f"router-cycles/s ({stepped / seconds / VENDOR_RATE:.0f}x the vendor's logs), "
        f"{engine.wavelet_hops / stepped:.2f} wavelets a router-cycle; {engine.cycle:,} cycles in "
        f"{seconds:.0f} s",
        flush=True,
    )
    return stepped / seconds


def main() -> None:
    rates = [
        measure("An MLP", compiled_mlp(Target(width=256, height=256))),
        measure("An all-reduce", all_reduce(Target(width=128, height=128), 2000)),
    ]
    measure("An all-reduce's start", all_reduce(WSE2, 100), 40)
    print(f"peak memory: {peak_gib():.2f} GiB")
    sys.exit(min(rates) < LEAST_RATE or peak_gib() > MOST_GIB)


if __name__ == "__main__":
    main()
