"""A buffered skip connection and an unbuffered flow may spread over one kernel on one color."""

import numpy as np

import waferc
from benchmarks.random_graphs import random_case
from dialects.nn import Builder, TensorSpec, interpret, isa


def test_a_concat_of_a_long_path_and_a_skip():
    b, rng = Builder(), np.random.default_rng(0)
    x = rng.standard_normal((1, 8, 8, 1, 16), np.float32)
    layers = [b.input("x", TensorSpec(x.shape, "float32"))]
    for _ in range(4):
        w = b.constant(rng.standard_normal((3, 3, 1, 16, 16), np.float32) / 12)
        padded = b.pad(layers[-1], (0, 1, 1, 0, 0), (0, 1, 1, 0, 0))
        layers.append(b.apply(isa.Conv((1, 1), (1, 1)), padded, w))
    b.output("y", b.map("tanh", b.concat([layers[1], layers[-1]], 4)))
    wanted = interpret(b.module, {"x": x}).outputs["y"]
    program = waferc.compile(b.module, "24x24")
    np.testing.assert_allclose(program.run({"x": x})["y"], wanted, atol=1e-5)
    np.testing.assert_allclose(program.simulate({"x": x}, steps=4).outputs["y"], wanted, atol=1e-5)


def test_each_spread_gets_its_own_words_from_the_cycle_engine():
    case = random_case(4, "attention", scale=8)
    program = waferc.compile(case.module, "16x16")
    leads = [
        {(step.spread.axis, step.lead) for step in kernel.program if getattr(step, "spread", None)}
        for kernel in program.phases[0].kernels
    ]
    assert any(len(found) > len(dict(found)) for found in leads), "no color has two leads"
    outputs = program.simulate(case.feeds, steps=3).outputs
    np.testing.assert_allclose(outputs["y"], case.expected(1)[0]["y"], atol=1e-5)
