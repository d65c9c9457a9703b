"""A buffered skip connection and an unbuffered flow may have their second legs on one color."""

from dataclasses import replace

import numpy as np

import waferc
from dialects.nn import Builder, TensorSpec, interpret, isa
from tests.passes.test_router import Wafer
from wafer_model.target import Target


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


def test_second_legs_of_two_prefetch_depths_get_their_own_words_from_the_cycle_engine():
    wafer = Wafer(Target(width=14, height=12), a=(0, 0, 5, 4), b=(0, 6, 5, 4), c=(8, 3, 6, 2))
    first, second = (wafer.on(name, -wafer.input(41, 37)) for name in "ab")
    turned = [wafer.builder.reshape(x, (37, 41)) for x in (first, second)]

    def fetch_ahead(kernel):
        if kernel.name != "c":
            return kernel
        early, late, *rest = kernel.program
        assert early.spread.send_color == late.spread.send_color
        buffers = (replace(b, slots=3) if b.name == early.buffer else b for b in kernel.buffers)
        return kernel.with_contents(buffers, [late, replace(early, lead=2), *rest])

    program = wafer.routed(wafer.on("c", turned[0] - turned[1], (1, 0)), edit=fetch_ahead)
    x, y = wafer.feeds.values()
    np.testing.assert_array_equal(
        program.simulate(wafer.feeds, 3).outputs["y0"], (y - x).reshape(37, 41)
    )
