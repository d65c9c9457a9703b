"""A slice of `make fuzz`, and proof that it notices faults."""

import dataclasses

import numpy as np
import pytest

import waferc
from benchmarks.fuzz.differential import check
from benchmarks.fuzz.trials import FAMILIES, ROTA, draw
from passes.sizing import verdict
from wafer_model import isa


@pytest.mark.parametrize("seed", [ROTA.index(family) for family in FAMILIES], ids=FAMILIES)
def test_a_random_graph_is_right_or_refused_for_want_of_room(seed):
    check(draw(seed))


@pytest.mark.slow
def test_most_of_many_more_fit():
    assert sum(bool(check(draw(seed)).lacked) for seed in range(len(ROTA), 200)) <= 15


def roomy_trial_with(op):
    trials = (draw(seed) for seed in range(0, 400, 4))
    trial = next(trial for trial in trials if op in trial.case.ops[-2:])
    return dataclasses.replace(
        trial, target=waferc.Target(width=6, height=6), engines=["tiles"], search={}
    )


def test_a_wrong_instruction_is_noticed(monkeypatch):
    trial, compute = roomy_trial_with("Conv"), isa.Conv.compute
    assert not check(trial).lacked
    monkeypatch.setattr(isa.Conv, "compute", lambda *given: np.flip(compute(*given)))
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check(trial)


def test_a_broken_promise_is_noticed(monkeypatch):
    few_colors = waferc.Target(width=6, height=6, colors=2)
    trial = dataclasses.replace(roomy_trial_with("Conv"), target=few_colors)
    assert check(trial).lacked == "colors"
    monkeypatch.setattr(verdict, "_SAFE_COLORS", 0)
    with pytest.raises(AssertionError, match="validation said it fits"):
        check(trial)
