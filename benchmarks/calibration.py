"""The cycle engine beside published cycle counts. Name the folder that holds the measurements."""

import argparse
import csv
import itertools
import math
import sys
from pathlib import Path

from benchmarks.handwritten import all_reduce_cycles, chain_cycles, gemv, gemv_row, summa
from wafer_model.program.instructions import Algorithm
from wafer_model.target import WSE3, Target

LIMIT = 0.05
# Measured on a CS-3 by Renschler, Schaefer, Gebert and Parsons (HLRS), software included.
CS3_CYCLES_PER_PE, CS3_CYCLES_PER_WORD = 13, 1.13
CHAINS = ((2, 64), (8, 64), (16, 256), (64, 16), (64, 1024), (256, 1), (256, 446), (742, 359))
ALL_REDUCES = ((64, 1), (64, 1024), (256, 64), (576, 32))
# About 31 microseconds at 850 MHz, also from HLRS.
CS3_SCALAR_CYCLES = 26_350
# Rocki and others, arXiv 2010.03660: 1.1 times the grid's diameter.
WSE1_GRID, WSE1_CYCLES_A_HOP = (600, 595), 1.1
SUMMA_CYCLES = 45_783
# WaferLLM, whose scripts convert cycles at 1.1 GHz. The grids of these two runs are not known, so
# the fastest of a few is taken.
MESH_GEMV_MICROSECONDS, MESH_GEMV_MHZ, MESH_GEMV_GAIN = {16_384: 1.2, 32_768: 2.03}, 1100, 4.6
GEMV_SIDES = (240, 360, 480, 600, 720)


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


def _compare(what: str, published: float, simulated: float) -> None:
    print(f"{what:58} {published:9,.6g} {simulated:9,.6g} {simulated / published:6.2f}")


def modelled_all_reduce(pes: int, words: int, group: int) -> float:
    """The published model, max(C, E/N + L) + 5 D, for a reduce and then for a broadcast.

    Chains within groups come first, and then a chain of their heads. A plain chain is one group.
    """
    groups, length = pes // group, pes - 1
    heard = words * (2 if groups > 1 else 1)
    hops = words * (groups * (group - 1) + (groups - 1) * group)
    reduce = max(heard, hops / length + length) + 5 * (group - 1 + groups - 1)
    return reduce + words + length + 5


def all_reduces() -> None:
    for (pes, words), algorithm in itertools.product(ALL_REDUCES, ("chain", "tree")):
        target = Target(width=pes, height=1, issue_cycles=0)
        _compare(
            f"Model of a {algorithm} all-reduce, {words:,} word(s) on {pes} PEs",
            round(modelled_all_reduce(pes, words, math.isqrt(pes) if algorithm == "tree" else pes)),
            all_reduce_cycles(target, words, algorithm),
        )
    # All rows take the same time, and then all columns, so one of each stands for the grid.
    row = all_reduce_cycles(WSE3.model_copy(update={"width": 256, "height": 1}), 1, "chain")
    _compare("One word on 256x256 PEs of a CS-3, by chains", CS3_SCALAR_CYCLES, 2 * row)
    lines = [all_reduce_cycles(Target(width=n, height=1), 1, "tree") for n in WSE1_GRID]
    published = round(WSE1_CYCLES_A_HOP * (sum(WSE1_GRID) - 2))
    _compare("One word on 600x595 PEs of a WSE-1, tuned by hand", published, sum(lines))


def products() -> None:
    timeline = summa(4, 14).simulate({}, steps=1).timeline
    turns = (span for span in timeline if span.name == "contract" and span.step == 0)
    computing = sum(span.end - span.start for span in turns)
    _compare("The SDK's SUMMA, 4x4 PEs and tiles of 14^3: its products", SUMMA_CYCLES, computing)
    for size, microseconds in MESH_GEMV_MICROSECONDS.items():

        def cycles(side: int, algorithm: Algorithm = "tree", size: int = size) -> float:
            return gemv_row(size, side, algorithm).simulate({}, steps=1).cycles_per_step

        side = min(GEMV_SIDES, key=cycles)
        what = f"MeshGEMV of {size:,} squared; here on {side}x{side} PEs"
        _compare(what, round(microseconds * MESH_GEMV_MHZ), tree := cycles(side))
        _compare("  its gain over a chain", MESH_GEMV_GAIN, round(cycles(side, "chain") / tree, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds matvec_single_pe/out.csv")
    misses = gemv_misses(parser.parse_args().folder) + chain_misses()
    print(f"\n{'Shown only: no constant is fitted to these':58} published simulated  ratio")
    all_reduces()
    products()
    sys.exit(max(map(abs, misses)) > LIMIT)


if __name__ == "__main__":
    main()
