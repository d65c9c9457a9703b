import os
import subprocess
import sys
from pathlib import Path

import pytest


def digests(folder, hash_seed, random_graphs):
    command = [sys.executable, "-m", "tests.robustness.compiles", str(folder), str(random_graphs)]
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
    return printed.decode().splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("random_graphs", [0, 100])
def test_compiles_give_the_same_bytes_whatever_the_hash_seed(random_graphs, tmp_path):
    first, second = (digests(tmp_path / str(seed), seed, random_graphs) for seed in (1, 2))
    assert len(first) >= 35
    assert first == second
