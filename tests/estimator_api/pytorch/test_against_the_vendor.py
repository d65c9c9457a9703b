"""Optimizers, schedules, sparsity and a checkpoint, against records of cerebras.pytorch 2.10."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")
FIXTURES = Path(__file__).parents[2] / "fixtures"
RECORDS = json.loads((FIXTURES / "cerebras-pytorch-2.10.json").read_text())
script = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("vendor_script.py"))))


def assert_as_recorded(found, name):
    if name == "set":  # Its masks are random, so only their sparsity can agree.
        assert found["kept"] == RECORDS[name]["kept"]
        return
    for key, wanted in RECORDS[name].items():
        assert np.abs(np.subtract(found[key], wanted)).max() <= 1e-4 * np.abs(wanted).max(), key
    assert np.array_equal(np.equal(found["weights"], 0), np.equal(RECORDS[name]["weights"], 0))


@pytest.mark.parametrize("kind", ["CPU", pytest.param("CSX", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", script.CASES)
def test_a_script_gives_the_vendors_numbers(cstorch, use, kind, name):
    use(kind)
    assert_as_recorded(script.train(cstorch, *script.build(cstorch, **script.CASES[name])), name)


def test_the_vendors_checkpoint_resumes_on_the_wafer(cstorch, use):
    use()
    compiled, parts = script.build(cstorch, **script.SAVED)
    state = cstorch.load(FIXTURES / "cerebras-pytorch-2.10.mdl")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    assert_as_recorded(script.train(cstorch, compiled, parts, 5), "resumed")
    assert (state["none"], state["text"], state["step"]) == (None, "five", 5)
    assert torch.equal(state["half"], torch.tensor([1.5]).bfloat16())
