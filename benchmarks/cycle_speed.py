"""How fast the cycle engine steps a busy fabric, and in how much memory it steps a whole wafer."""

import sys
import time

from benchmarks.handwritten import all_reduce
from benchmarks.measuring import peak_gib
from wafer_model.engines.cycle import MOST_CYCLES, CycleEngine
from wafer_model.target import WSE2, Target

LEAST_RATE, MOST_GIB = 9e6, 8
# From the logs of Cerebras's fabric simulator, on other machines.
VENDOR_RATE = 0.5e6


def measure(target: Target, words: int, cycles: int) -> float:
    """Router-cycles a CPU second while all PEs sum a vector and share it, skipped ones aside."""
    engine = CycleEngine(all_reduce(target, words).phases[0])
    engine.advance(MOST_CYCLES, MOST_CYCLES)
    before, start = engine.cycles_stepped, time.process_time()
    while engine.cycles_stepped < before + cycles:
        engine.advance(MOST_CYCLES, MOST_CYCLES)
    seconds, routers = time.process_time() - start, target.width * target.height
    rate = (engine.cycles_stepped - before) * routers / seconds
    traffic = engine.wavelet_hops / (engine.cycles_stepped * routers)
    print(
        f"{target.width}x{target.height}: {rate / 1e6:.1f} million router-cycles/s "
        f"({rate / VENDOR_RATE:.0f}x the vendor's logs), {traffic:.1f} wavelets a router-cycle"
    )
    return rate


def main() -> None:
    rate = measure(Target(width=128, height=128), words=2000, cycles=8000)
    measure(WSE2, words=100, cycles=40)
    peak = peak_gib()
    print(f"peak memory: {peak:.2f} GiB")
    sys.exit(rate < LEAST_RATE or peak > MOST_GIB)


if __name__ == "__main__":
    main()
