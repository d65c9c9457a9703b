"""`python -m benchmarks.fuzz` runs 2,000 seeds; `--seed N` replays one, with its traceback."""

import argparse
import gc
import sys
import time
from collections import Counter

import jax

from benchmarks.fuzz.differential import check
from benchmarks.fuzz.failures import describe_failure
from benchmarks.fuzz.trials import FAMILIES, ROTA, draw

_SEEDS_A_LINE = 100


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common()) or "none"


def _run(seeds: list[int]) -> list[int]:
    lacked, declined, features = Counter[str](), Counter[str](), Counter[str]()
    failed, start = [], time.process_time()
    for done, seed in enumerate(seeds, 1):
        try:
            outcome = check(trial := draw(seed))
        except Exception as error:
            failed.append(seed)
            print(f"--seed {seed} failed: {describe_failure(error)}", flush=True)
        else:
            declined.update(outcome.declined)
            if outcome.lacked:
                lacked[outcome.lacked] += 1
                print(f"--seed {seed} was refused: {outcome.message[:160]}", flush=True)
            else:
                features.update([trial.family, *sorted(outcome.features)])
        if done % _SEEDS_A_LINE == 0 or done == len(seeds):
            jax.clear_caches()
            print(
                f"{done} graphs: {done - lacked.total() - len(failed)} right, {lacked.total()} "
                f"refused for want of room, {len(failed)} failed; "
                f"{time.process_time() - start:.0f} CPU-seconds",
                flush=True,
            )
    print(f"Refused for want of: {_listed(lacked)}.")
    print(f"Run without a setting that the model rules out: {_listed(declined)}.")
    print(f"Among those that were right: {_listed(features)}.")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many seeds to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="describe and run this seed alone")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, help="skip the other seeds")
    options = parser.parse_args()
    # LLVM's optimizers would take most of a case's time, and are not what is being tested.
    jax.config.update("jax_disable_most_optimizations", True)
    # Each full collection walks the objects of four frameworks.
    gc.set_threshold(100_000)
    if options.seed is not None:
        print(trial := draw(options.seed))
        print(check(trial).message or "Right.")
        return
    seeds, families = range(options.start, options.start + options.count), options.family or ROTA
    if failed := _run([seed for seed in seeds if ROTA[seed % len(ROTA)] in families]):
        sys.exit(f"Replay a failure with `python -m benchmarks.fuzz --seed {failed[0]}`.")


if __name__ == "__main__":
    main()
