"""In a pipeline, no group reads from a later one."""

import numpy as np

import waferc
from dialects import nn


def test_light_ops_that_part_ways_follow_their_operand():
    random = np.random.default_rng(0)
    builder = nn.Builder()
    shared = builder.map("tanh", builder.input("x", nn.TensorSpec((3, 9), "float32")))
    builder.output("aside", builder.map("exp", shared))
    weights = builder.constant(random.normal(size=(9, 11)).astype(np.float32))
    builder.output("product", builder.contract("mk,kn->mn", shared, weights))
    feeds = {"x": random.normal(size=(3, 9)).astype(np.float32)}
    found = waferc.compile(builder.module, "20x20").run(feeds)
    for name, expected in nn.interpret(builder.module, feeds).outputs.items():
        np.testing.assert_allclose(found[name], expected, 1e-5, 1e-5)
