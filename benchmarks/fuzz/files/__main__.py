"""`python -m benchmarks.fuzz.files` damages each kind; `KIND --seed N` replays one case."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fuzz.failures import describe_failure
from benchmarks.fuzz.files.kinds import KINDS
from benchmarks.fuzz.files.trials import Sample


def _failures(name: str, sample: Sample, seeds: range) -> int:
    refused, failed, start = 0, 0, time.process_time()
    for seed in seeds:
        try:
            refused += sample.refusal(seed) is not None
        except Exception as error:
            failed += 1
            print(f"{name} --seed {seed}: {describe_failure(error)}", flush=True)
    print(
        f"{name}: {refused} refused, {len(seeds) - refused - failed} still work, {failed} failed; "
        f"{time.process_time() - start:.0f} CPU-seconds",
        flush=True,
    )
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fuzz.files", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(KINDS)}")
    parser.add_argument("--count", type=int, default=200, help="how many seeds for each kind")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="run this seed alone, and show how it ends")
    options, failed = parser.parse_args(), 0
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"{min(unknown)!r} is unknown. Use {', '.join(KINDS)}.")
    for name in options.kinds or KINDS:
        with tempfile.TemporaryDirectory() as folder:
            sample = Sample(KINDS[name], Path(folder))
            if options.seed is None:
                seeds = range(options.start, options.start + options.count)
                failed += _failures(name, sample, seeds)
            else:
                print(sample.refusal(options.seed) or "It still works.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
