"""Tensors that a PE could not hold a row of: loops over chunks, and ops that work in blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import waferc
from benchmarks import products
from benchmarks.estimate_accuracy import compare
from benchmarks.random_graphs import random_case, relative_error
from benchmarks.workloads import mlp
from wafer_model.program.instructions import AllGather, Compute, ReduceScatter
from wafer_model.program.layout import axes_of
from wafer_model.target import WSE3, Target

RNG = np.random.default_rng(0)
SMALL = {"width": 5, "height": 4, "sram_bytes": 6000, "runtime_bytes": 0, "instruction_bytes": 4}


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def agrees(function, *inputs, target=None, **options):
    target = target or Target(**SMALL)
    program = waferc.compile(function, target, example_inputs=inputs, mode="pipelined", **options)
    feeds = {port.name: x for port, x in zip(program.inputs, inputs)}
    for engine in ("fast", "tiles"):
        found = program.run(feeds, engine).values()
        for value, expected in zip(found, jax.tree.leaves(function(*inputs)), strict=True):
            assert relative_error(value, expected) < 1e-5
    return [kernel for kernel in program.phases[0].kernels if not kernel.on_host]


@pytest.mark.parametrize("seed", range(12))
def test_a_product_that_takes_under_half_of_the_memory_compiles(seed):
    assert products.check(products.draw(seed, most_side=4)) < products.TOLERANCE


@pytest.mark.parametrize(
    ("dataflow", "stays", "moves"),
    [
        ("result", 2, {AllGather}),
        ("activations", 0, {AllGather, ReduceScatter}),
        ("weights", 1, {AllGather, ReduceScatter}),
    ],
)
def test_each_dataflow_leaves_its_tensor_in_place(dataflow, stays, moves):
    forward, x = mlp([67, 71, 73], 61, linear=True)
    for kernel in agrees(forward, x, dataflow=dataflow, objective="latency"):
        assert kernel.loops
        assert {type(step) for step in kernel.program} & {AllGather, ReduceScatter} == moves
        for step in (step for step in kernel.program if isinstance(step, Compute)):
            still = kernel.by_name[kernel.storage((*step.inputs, step.output)[stays])]
            assert axes_of(still.layout) == {"x", "y"}
            assert not still.turns


def test_a_convolution_runs_in_chunks_on_a_wse3():
    w = normal(3, 3, 23, 19)
    layouts = ("NHWC", "HWIO", "NHWC")
    kernels = agrees(
        lambda x: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layouts),
        normal(2, 11, 13, 23),
        target=WSE3.model_copy(update=SMALL),
    )
    assert any(kernel.loops for kernel in kernels)


def test_a_window_that_is_longer_than_the_result_is_shared_out():
    w = normal(3, 1, 16, 16)
    agrees(lambda x: jax.lax.conv(x, w, (16, 16), "VALID"), normal(1, 1, 48, 64))


def with_ties(*shape):
    x = RNG.integers(-50, 50, shape).astype(np.float32)
    return np.where(x == 7, np.float32(np.inf), x)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: jnp.cumsum(x, 0), normal(1601, 2)),
        (lambda x: jax.lax.cummax(x, 1), RNG.integers(-99, 99, (2, 1601), np.int32)),
        (lambda x: jnp.argsort(x), with_ties(1601)),
        (lambda x: jax.lax.top_k(x, 5), normal(1601)),
    ],
    ids=["cumsum", "cummax", "argsort", "top_k"],
)
def test_an_axis_longer_than_a_pe_is_worked_in_blocks(function, x):
    agrees(function, x, target=Target(**SMALL | {"width": 7, "height": 6}))


@pytest.mark.parametrize("method", ["add", "set"])
def test_more_indices_than_a_pe_holds_are_scattered_in_order(method):
    # JAX promises no order, so the last write is found by hand.
    ids, rows = RNG.integers(0, 37, 1700, np.int32), normal(1700, 3)
    table = normal(37, 3)
    expected = table.copy()
    if method == "add":
        np.add.at(expected, ids, rows)
    else:
        expected[ids] = rows
    program = waferc.compile(
        lambda ids, rows: getattr(jnp.asarray(table).at[ids], method)(rows),
        Target(**SMALL),
        example_inputs=(ids, rows),
    )
    assert any(kernel.loops for kernel in program.phases[0].kernels)
    for engine in ("fast", "tiles"):
        assert (
            relative_error(*program.run({"ids": ids, "rows": rows}, engine).values(), expected)
            < 1e-5
        )


@pytest.mark.parametrize("seed", [20, 30])
def test_the_cycle_engine_confirms_the_estimate_of_a_loop(seed):
    comparison = compare(seed, "loops")
    assert abs(comparison.miss) < 0.05
    assert comparison.value_error < 1e-4


def test_a_training_step_whose_code_does_not_fit_keeps_its_weights_and_takes_overlays():
    case = random_case(3, "train_mlp")
    program = waferc.compile(case.module, Target(width=6, height=5, instruction_bytes=700))
    (kernel,) = (k for k in program.phases[0].kernels if not k.on_host)
    assert len(kernel.overlays()) > 2
    assert program.report["mode"] == "pipelined"
    simulation = program.simulate(case.feeds, steps=3)
    assert relative_error(simulation.outputs["y"], case.expected(3)[0]["y"]) < 1e-5
    assert simulation.cycles_per_step == pytest.approx(program.report["cycles_per_step"], rel=0.02)
