"""Where routers cannot swap colors, free PEs beside a kernel relay its all-gathers."""

import numpy as np
import pytest

import waferc
from benchmarks.random_graphs import relative_error
from benchmarks.workloads import mlp
from codegen.estimate import estimate
from wafer_model import costs
from wafer_model.program.instructions import AllGather
from wafer_model.target import WSE3

TARGET = WSE3.model_copy(update={"width": 13, "height": 10})


@pytest.mark.parametrize(
    "objective", ["throughput", pytest.param("latency", marks=pytest.mark.slow)]
)
def test_the_cycle_engine_confirms_the_estimate(objective, monkeypatch):
    monkeypatch.setattr(costs, "_LEAST_SIDE_FOR_MARGINS", 0)
    forward, x = mlp([211, 283, 147, 170], 153)
    program = waferc.compile(forward, TARGET, example_inputs=(x,), objective=objective)
    loaded, gathers = program.phases[0], 0
    for kernel, lanes in zip(loaded.kernels, loaded.line_lanes):
        for index, step in enumerate(kernel.program):
            if isinstance(step, AllGather) and step.length == kernel.grid.length(step.axis):
                gathers += 1
                assert not np.isin(loaded.relays.within(kernel).lanes, lanes[index][0]).any()
    assert gathers
    simulation = program.simulate({program.inputs[0].name: x}, steps=4)
    assert relative_error(simulation.outputs["output"], forward(x)) < 1e-5
    assert program.report["cycles_per_step"] == pytest.approx(simulation.cycles_per_step, 0.05)

    # The estimate reads from the routes where a line turns round.
    monkeypatch.undo()
    assert estimate(loaded).period == pytest.approx(program.report["cycles_per_step"], abs=1)
