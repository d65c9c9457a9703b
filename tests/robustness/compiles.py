"""As a script, compiles models of every sort and prints a digest of each file written."""

import hashlib
import json
import sys
from pathlib import Path

import waferc
from benchmarks.fuzz.files import samples
from benchmarks.fuzz.trials import draw
from benchmarks.random_graphs import random_case


def chosen_programs():
    training = random_case(5, "train_conv", scale=3, copies=2).module
    pits = [{"x": x, "y": y, "width": 2, "height": 2} for x, y in ((2, 3), (9, 8), (13, 1))]
    damaged = waferc.Target(width=18, height=14, io_pitch=4, unusable=pits)
    yield samples.inference()
    yield samples.with_a_host_op()
    yield waferc.compile(training, "24x24", replicas=2, precision="mixed")
    yield waferc.compile(training, "6x6", mode="streaming")
    yield waferc.compile(random_case(4, "attention").module, damaged)


def random_programs(count):
    for trial in map(draw, range(count)):
        keywords = trial.settings | trial.search
        try:
            yield waferc.compile(trial.module, trial.target, **keywords)
        except waferc.Error as error:
            print(json.dumps(str(error)))


def main():
    folder, count = Path(sys.argv[1]), int(sys.argv[2])
    for number, program in enumerate(random_programs(count) if count else chosen_programs()):
        program.save(folder)
        for path in sorted(folder.iterdir()):
            print(number, path.name, hashlib.sha256(path.read_bytes()).hexdigest())


if __name__ == "__main__":
    main()
