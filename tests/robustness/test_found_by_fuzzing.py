"""Small forms of the graphs that `make fuzz` once got wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import waferc
from benchmarks.fuzz.files.samples import whole_numbers
from benchmarks.fuzz.trials import draw
from passes.sizing.candidates import following
from passes.sizing.sharding import Sharding
from wafer_model import isa


def test_loops_that_follow_overlapping_tiles_do_not_overlap():
    spec = isa.TensorSpec((12,), "float32")
    rule = isa.Map("neg").rule([spec], spec)
    columns = [0, -1, -1, -1], [-6, 1, 1, 1], [0, 0, 0, 0]
    halos = Sharding(*(np.reshape(column, (4, 1, 1)) for column in columns))
    assert following(halos, rule.operands[0], rule).layout((12,), 0)[0].parts == 6


def test_a_loop_over_chunks_reads_the_result_of_an_earlier_loop():
    x, w = whole_numbers(12, 2), whole_numbers(2, 19)

    def function(x):
        x = jax.lax.fori_loop(0, 5, lambda _, y: jnp.flip(y) - x, x)
        return jax.nn.relu(x @ w).sum(1)

    program = waferc.compile(function, "5x4", example_inputs=(x,), chunk="on")
    assert program.report["chunk"] == "on"
    np.testing.assert_array_equal(program.run({"x": x}, "tiles")["output"], function(x))


def test_validation_passes_a_layer_that_fits_only_beside_its_neighbours():
    trial = draw(575)
    assert not waferc.validate(trial.module, trial.target, **trial.settings).certain
    waferc.compile(trial.module, trial.target, **trial.settings).verify()


def test_a_pe_without_terms_of_a_sum_gives_zeros():
    x, y = np.broadcast_to(np.float32("nan"), (1, 0)), np.ones((14, 17), np.float32)[:, :0]
    found = isa.evaluate(isa.Contract("mk,nk->mn"), [x, y], isa.TensorSpec((1, 14), "float32"))
    np.testing.assert_array_equal(found, 0)


@pytest.mark.parametrize("engine", ["fast", "tiles"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_product_with_a_false_mask_keeps_nan(engine, dtype):
    x = np.array([np.nan, -np.inf, np.inf, 2, -1], dtype)
    program = waferc.compile(lambda x: x * (x > 0).astype(dtype), "2x2", example_inputs=(x,))
    found = program.run({"x": x}, engine)["output"]
    np.testing.assert_array_equal(found, [np.nan, np.nan, np.inf, 2, 0])


@pytest.mark.parametrize("engine", ["fast", "tiles"])
def test_top_k_ranks_a_nan_of_either_sign_highest(engine):
    x = np.array([[1, np.nan, np.inf, 2], [1, -np.nan, np.inf, 2]], np.float32)
    program = waferc.compile(lambda x: jax.lax.top_k(x, 3)[1], "2x2", example_inputs=(x,))
    np.testing.assert_array_equal(program.run({"x": x}, engine)["output"], [[1, 2, 3]] * 2)
