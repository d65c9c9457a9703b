"""Caches as people write them, against the frameworks' own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import waferc
from dialects import nn
from dialects.nn import isa
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY
from passes.simplify.cache_writes import WriteCachesInPlace
from wafer_model.program.instructions import Collective, Compute, Recv, Send
from waferc.compiler.models import import_model

# Sequences, heads, positions and features.
B, H, T, F = SHAPE = 2, 3, 37, 5
STATE = {"cache": "output_1"}
WRITES = {
    "slice": lambda c, x, at: lax.dynamic_update_slice(c, x[:, :, None], (0, 0, at[0], 0)),
    "two rows": lambda c, x, at: lax.dynamic_update_slice(
        c, jnp.stack([x, -x], 2), (0, 0, at[0], 0)
    ),
    "index": lambda c, x, at: c.at[:, :, at[0]].set(x),
    "a position each": lambda c, x, at: c.at[jnp.arange(B), :, at].set(x),
    "one head": lambda c, x, at: c.at[:, at[1], at[0]].set(x[:, 0]),
    "twice": lambda c, x, at: c.at[0, :, at[0]].set(x[0]).at[1, :, at[1]].set(x[1]),
    "mapped": jax.vmap(lambda c, x, at: lax.dynamic_update_slice(c, x[:, None], (0, at, 0))),
}
# Some lie outside the cache.
POSITIONS = np.int32([[0, 1], [36, 2], [5, 5], [37, 0], [-1, 40], [-50, -2]])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def attending(write):
    def step(cache, x, at):
        cache = write(cache, x, at)
        weights = jax.nn.softmax(jnp.einsum("bhf,bhtf->bht", x, cache))
        return jnp.einsum("bht,bhtf->bhf", weights, cache), cache

    return step


def assert_stays_in_place(program):
    (name,) = program.report["state_roles"]
    assert program.report["serial"]
    for kernel in program.phases[0].kernels:
        large = {b.name for b in kernel.buffers if np.prod(b.shape) >= np.prod(SHAPE)}
        for step in kernel.program:
            if isinstance(step, Send | Recv | Collective):
                assert step.buffer not in large, step
            elif isinstance(step, Compute) and step.output in large:
                assert step.output == step.inputs[0], step
                assert kernel.by_name[step.output].source == name


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_goes_straight_into_the_state(kind):
    step, cache, state = attending(WRITES[kind]), normal(*SHAPE), {}
    examples = cache, normal(B, H, F), POSITIONS[0]
    module = import_model(step, examples, None, None, state=STATE)
    run_passes([*SIMPLIFY, WriteCachesInPlace(), *SIMPLIFY], module)
    (written,) = (op.value for op in module.ops if isinstance(op, nn.UpdateOp))
    while not isinstance(written.owner, nn.StateOp):
        assert isinstance(written.owner.record, isa.Scatter)
        written = written.owner.operands[0]
    reference = jax.jit(step)
    for seed, at in enumerate(POSITIONS):
        x = normal(B, H, F, seed=seed)
        outputs, state = nn.interpret(module, {"x": x, "at": at}, state)
        wanted, cache = reference(cache, x, at)
        np.testing.assert_array_equal(state["cache"], cache)
        np.testing.assert_allclose(outputs["output_0"], wanted, atol=1e-5)


@pytest.mark.parametrize("kind", ["slice", pytest.param("a position each", marks=pytest.mark.slow)])
def test_no_pe_copies_or_sends_a_function_s_cache(kind):
    step, cache, x = attending(WRITES[kind]), normal(*SHAPE), normal(B, H, F)
    program = waferc.compile(step, "6x7", example_inputs=(cache, x, POSITIONS[0]), state=STATE)
    assert_stays_in_place(program)
    for at in POSITIONS[:3]:
        wanted, cache = step(jnp.asarray(cache), x, at)
        found = program.run({"x": x, "at": at}, "tiles")["output_0"]
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_array_equal(program.get_state()["cache"], cache)


@pytest.mark.slow
@pytest.mark.parametrize("held", ["argument", "buffer"])
def test_no_pe_copies_or_sends_a_module_s_cache(held):
    torch = pytest.importorskip("torch")

    def attend(cache, x):
        return ((x[:, :, None] @ cache.mT).softmax(-1) @ cache)[:, :, 0]

    class WithArgument(torch.nn.Module):
        def forward(self, cache, x, at):
            cache = cache.index_copy(2, at, x[:, :, None])
            return attend(cache, x), cache

    class WithBuffer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.tensor(normal(*SHAPE)))

        def forward(self, x, at):
            self.cache[:, :, at] = x[:, :, None]
            return attend(self.cache, x)

    reference, examples = WithBuffer(), (torch.zeros(B, H, F), torch.tensor([0]))
    if held == "buffer":
        program = waferc.compile(WithBuffer(), "6x7", example_inputs=examples)
    else:
        examples = reference.cache, *examples
        program = waferc.compile(WithArgument(), "6x7", example_inputs=examples, state=STATE)
    assert_stays_in_place(program)
    for at in 0, 36, 5:
        x = normal(B, H, F, seed=at)
        (found,) = program.run({"x": x, "at": np.array([at])}, "tiles").values()
        np.testing.assert_allclose(found, reference(torch.tensor(x), torch.tensor([at])), atol=1e-5)
    np.testing.assert_array_equal(program.get_state()["cache"], reference.cache)


def test_a_step_without_inputs_feeds_on_itself():
    def step(cache):
        return cache.sum(), jnp.tanh(cache @ normal(8, 8))

    assert waferc.compile(step, "4x4", example_inputs=(normal(2, 8),), state=STATE).report["serial"]


def test_weights_are_no_cache_though_an_output_tells_of_their_gradient():
    def step(w, x):
        loss, slope = jax.value_and_grad(lambda w: jnp.tanh(x @ w).sum())(w)
        return loss, w - 0.1 * slope, (slope * slope).sum()

    examples = np.ones((5, 3), np.float32), np.ones((2, 5), np.float32)
    report = waferc.compile(step, "2x2", example_inputs=examples, state={"w": "output_1"}).report
    assert (report["state_roles"], report["serial"]) == ({"w": "parameter"}, False)
