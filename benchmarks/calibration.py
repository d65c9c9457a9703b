"""The cycle engine beside published cycle counts. Name the folder that holds the measurements."""

import argparse
import csv
import sys
from pathlib import Path

from benchmarks.handwritten import chain_cycles, gemv
from wafer_model.target import Target

LIMIT = 0.05
# Measured on a CS-3 by Renschler, Schaefer, Gebert and Parsons (HLRS), software included.
CS3_CYCLES_PER_PE, CS3_CYCLES_PER_WORD = 13, 1.13
CHAINS = ((2, 64), (8, 64), (16, 256), (64, 16), (64, 1024), (256, 1), (256, 446), (742, 359))


def gemv_misses(folder: Path) -> list[float]:
    with open(folder / "matvec_single_pe" / "out.csv", newline="") as file:
        table = sorted((int(r[4]), int(r[5]), int(r[7]) / int(r[3])) for r in csv.reader(file) if r)
    # Every other row fixes the two start-up costs; the rest only check them.
    fitted = table[1::2]
    starts = [cycles - n * (padded + Target().vector_start_cycles) for n, padded, cycles in fitted]
    print(f"The fitted rows give a loop start-up of {sum(starts) / len(starts):.1f} cycles.")
    print("   N  published  simulated    miss  role")
    misses = []
    for n, padded, published in table:
        simulation = gemv(padded, n, Target(width=1, height=1)).simulate({}, steps=2)
        misses.append(simulation.cycles_per_step / published - 1)
        role = "fitted" if (n, padded, published) in fitted else "checked"
        print(
            f"{n:4} {published:10.1f} {simulation.cycles_per_step:10.0f} {misses[-1]:+7.2%}  {role}"
        )
    return misses


def chain_misses() -> list[float]:
    print("\n   P      B  B+6(P-1)  simulated    miss  CS-3 fit")
    misses = []
    for pes, words in CHAINS:
        model, simulated = words + 6 * (pes - 1), chain_cycles(pes, words)
        misses.append(simulated / model - 1)
        hardware = CS3_CYCLES_PER_WORD * words + CS3_CYCLES_PER_PE * (pes - 1)
        print(f"{pes:4} {words:6} {model:9} {simulated:10} {misses[-1]:+7.2%} {hardware:9.0f}")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds matvec_single_pe/out.csv")
    misses = gemv_misses(parser.parse_args().folder) + chain_misses()
    sys.exit(max(map(abs, misses)) > LIMIT)


if __name__ == "__main__":
    main()
