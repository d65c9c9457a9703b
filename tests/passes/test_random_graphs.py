"""Validation's promise, and the values, on random graphs and cramped fabrics."""

import numpy as np
import pytest

import waferc
from benchmarks.random_graphs import random_case, relative_error


def cramped_target(seed):
    rng = np.random.default_rng(seed)
    width, height = map(int, rng.integers(1, 8, 2))
    sram_bytes, colors = int(rng.choice([5000, 9000, 20000, 49152])), int(rng.choice([16, 24]))
    return waferc.Target(width=width, height=height, sram_bytes=sram_bytes, colors=colors)


def check(seed):
    case, target = random_case(seed, scale=5), cramped_target(seed)
    try:
        certain = waferc.validate(case.module, target).certain
    except waferc.ValidationError:
        with pytest.raises(waferc.ValidationError, match="bytes are available"):
            waferc.compile(case.module, target)
        return
    try:
        program = waferc.compile(case.module, target)
    except waferc.Error as error:
        assert not certain
        assert "bytes are available" in str(error)
        return
    found = [program.run(case.feeds, engine)["y"] for engine in ("tiles", "fast")]
    for steps, y in enumerate(found, 1):
        outputs, weights = case.expected(steps)
        assert relative_error(y, outputs["y"]) < 1e-4
    assert all(relative_error(x, weights[name]) < 1e-4 for name, x in program.get_state().items())


@pytest.mark.parametrize("seed", range(18))
def test_a_valid_model_compiles_and_is_right(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18, 300))
def test_many_more(seed):
    check(seed)
