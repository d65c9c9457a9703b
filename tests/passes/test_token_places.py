"""A transformer that is one kernel keeps tokens along y and features along x."""

import jax
import pytest

import waferc
from benchmarks.random_graphs import relative_error
from benchmarks.small_gpt import SmallGpt
from passes.placement import place
from wafer_model.program.instructions import Recv, Send
from wafer_model.target import WSE2, WSE3

GPT = SmallGpt(batch=6, length=19, width=22, layers=3, vocabulary=41, scanned=True)


@pytest.mark.parametrize("preset", [pytest.param(WSE2, marks=pytest.mark.slow), WSE3])
def test_its_products_find_their_operands_in_place_while_streams_run(preset, monkeypatch):
    monkeypatch.setattr(place, "_LARGE_FABRIC", 0)
    target = preset.model_copy(update={"width": 10, "height": 13})
    program = waferc.compile(GPT.module(), target, mode="streaming", micro_batch=3)
    loss, *weights = jax.jit(GPT.step)(*GPT.feeds().values(), *GPT.weights.values())
    assert relative_error(program.run(GPT.feeds())["loss"], loss) < 1e-5
    state = program.get_state()
    assert max(map(relative_error, map(state.get, GPT.weights), weights)) < 1e-5

    kernel = program.phases[0].kernels[0]
    in_layers = [step for step, nest in zip(kernel.program, kernel.nests) if len(nest) == 2]
    moved = (kernel.by_name[x.buffer] for x in in_layers if isinstance(x, Recv) and x.own)
    assert not [buffer for buffer in moved if GPT.length in buffer.shape]
    for kind in (Send, Recv):
        assert any(isinstance(step, kind) and step.token for step in kernel.program)
