"""The limits are those of docs/using/limits.md, and what is past them is refused cheaply."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import waferc
from estimator_api.params import read_params
from tests.robustness import oversized
from wafer_model import limits

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="caps a process's address space")
def test_oversized_inputs_are_refused_under_caps_on_memory_and_time(tmp_path):
    command = [sys.executable, "-m", oversized.__name__, str(tmp_path)]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-500:] + child.stderr[-2000:]
    endings = dict(map(json.loads, child.stdout.splitlines()))
    wrong = {
        name: endings[name]
        for name, (_, message) in oversized.CASES.items()
        if not (endings[name].startswith("refused: ") and message in endings[name])
    }
    assert not wrong


def test_the_page_states_every_limit():
    units = {"": 1, " MiB": limits.MIB, " GiB": limits.GIB}
    rows = re.findall(
        r"\| ([\d,]+)( [MG]iB)? \| `(MOST_\w+)` \|", (ROOT / "docs/using/limits.md").read_text()
    )
    stated = {name: int(number.replace(",", "")) * units[unit] for number, unit, name in rows}
    assert stated == {name: x for name, x in vars(limits).items() if name.startswith("MOST_")}


def test_params_at_the_limit_of_nesting_and_with_aliases_are_read(tmp_path):
    depth = limits.MOST_NESTING - 1
    text = "train: &base {size: 4}\neval: {<<: *base, steps: 2}\ndeep: "
    (path := tmp_path / "params.yaml").write_text(text + "[" * depth + "1" + "]" * depth)
    assert read_params(path)["eval"] == {"size": 4, "steps": 2}
    path.write_text(text + "[" * (depth + 1) + "]" * (depth + 1))
    with pytest.raises(waferc.Error, match=r"params\.yaml:3: .* nest past"):
        read_params(path)


def test_a_pipe_is_read_only_up_to_the_limit():
    reading, writing = os.pipe()
    os.write(writing, b"x" * 101)
    os.close(writing)
    with open(reading), pytest.raises(waferc.Error, match="past the limit"):
        limits.read_at_most(Path(f"/dev/fd/{reading}"), 100, "a test")


def test_loops_whose_turns_cannot_be_foreseen_are_counted_as_they_unroll(monkeypatch):
    def halve(x):
        return jax.lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] // 2, -c[1]), (2**30, x))[1]

    examples = (np.ones(3, np.float32),)
    waferc.validate(halve, "4x4", example_inputs=examples)
    monkeypatch.setattr(limits, "MOST_STABLEHLO_OPS", 200)
    with pytest.raises(waferc.Error, match="past the limit of 200 ops"):
        waferc.validate(halve, "4x4", example_inputs=examples)


def test_a_slice_may_have_any_stride():
    x = np.arange(24, dtype=np.float32).reshape(2, 12)
    program = waferc.compile(
        lambda x: jax.lax.slice(x, (0, 1), (2, 9), (1, 2**63 - 1)), "4x4", example_inputs=(x,)
    )
    np.testing.assert_array_equal(program.run({"x": x})["output"], x[:, 1:2], strict=True)
