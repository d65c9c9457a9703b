"""A transformer that is one kernel keeps tokens along y and features along x."""

import jax
import pytest

import waferc
from benchmarks.random_graphs import relative_error
from benchmarks.small_gpt import SmallGpt
from passes.sizing import planner, tables
from passes.sizing.tokens import ways_to_place
from wafer_model.program.instructions import Recv, Send
from wafer_model.target import WSE2, WSE3

GPT = SmallGpt(batch=6, length=19, width=22, layers=3, vocabulary=41, scanned=True)


@pytest.fixture(autouse=True)
def fixed_places_on_any_fabric(monkeypatch):
    monkeypatch.setattr(planner, "_LARGE_FABRIC", 0)


def assert_trains_as_jax(program, gpt):
    loss, *weights = jax.jit(gpt.step)(*gpt.feeds().values(), *gpt.weights.values())
    assert relative_error(program.run(gpt.feeds())["loss"], loss) < 1e-5
    state = program.get_state()
    assert max(map(relative_error, map(state.get, gpt.weights), weights)) < 1e-5


@pytest.mark.slow
def test_with_a_chunk_of_queries_along_x_the_keys_stay_where_they_are(monkeypatch):
    monkeypatch.setattr(tables, "ways_to_place", lambda stage: ways_to_place(stage)[1:])
    gpt = SmallGpt(batch=2, length=84, width=14, layers=3, vocabulary=41, scanned=True)
    program = waferc.compile(gpt.module(), "6x14", mode="streaming", chunk="on")
    assert_trains_as_jax(program, gpt)
    kernel = program.phases[0].kernels[0]
    scores = [x for x in kernel.buffers if len(x.shape) == 4 and x.shape[3] == gpt.length]
    scores = [x for x in scores if x.shape[:2] == (2, 2) and 7 < x.shape[2] < gpt.length]
    assert scores
    assert {(x.layout[2].axis, x.layout[3].axis) for x in scores if not x.turns} == {("x", "y")}


@pytest.mark.parametrize("preset", [pytest.param(WSE2, marks=pytest.mark.slow), WSE3])
def test_its_products_find_their_operands_in_place_while_streams_run(preset):
    target = preset.model_copy(update={"width": 10, "height": 13})
    program = waferc.compile(GPT.module(), target, mode="streaming", micro_batch=3)
    assert_trains_as_jax(program, GPT)

    kernel = program.phases[0].kernels[0]
    in_layers = [step for step, nest in zip(kernel.program, kernel.nests) if len(nest) == 2]
    moved = (kernel.by_name[x.buffer] for x in in_layers if isinstance(x, Recv) and x.own)
    assert not [buffer for buffer in moved if GPT.length in buffer.shape]
    for kind in (Send, Recv):
        assert any(isinstance(step, kind) and step.token for step in kernel.program)
