"""`python -m benchmarks.fuzz` runs 2,000 seeds; `--seed N` replays one, with its traceback."""

import argparse
import sys
import time
from collections import Counter

import jax

from benchmarks.fuzz.differential import check, draw
from benchmarks.fuzz.failures import describe_failure

_SEEDS_A_LINE = 100


def _run(seeds: range) -> list[int]:
    counts, failed, start = Counter[str](), [], time.process_time()
    for done, seed in enumerate(seeds, 1):
        try:
            trial = draw(seed)
            counts["right" if check(trial) else "refused"] += 1
        except Exception as error:
            failed.append(seed)
            print(f"--seed {seed}: {describe_failure(error)}", flush=True)
        if done % _SEEDS_A_LINE == 0 or done == len(seeds):
            jax.clear_caches()
            print(
                f"{done} graphs: {counts['right']} right, {counts['refused']} refused for want of "
                f"room, {len(failed)} failed; {time.process_time() - start:.0f} CPU-seconds",
                flush=True,
            )
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many seeds to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="describe and run this seed alone")
    options = parser.parse_args()
    # LLVM's optimizers would take most of a case's time, and are not what is being tested.
    jax.config.update("jax_disable_most_optimizations", True)
    if options.seed is not None:
        print(trial := draw(options.seed))
        print("Right." if check(trial) else "Refused for want of room.")
    elif failed := _run(range(options.start, options.start + options.count)):
        sys.exit(f"Replay a failure with `python -m benchmarks.fuzz --seed {failed[0]}`.")


if __name__ == "__main__":
    main()
