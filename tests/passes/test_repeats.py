"""Loops in nn run as repeats on the wafer, and give what JAX's own scans give."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import waferc
from dialects import nn
from wafer_model import isa
from wafer_model.errors import Fault
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import Compute, Recv, Repeat

RANDOM = np.random.default_rng(0)
MICRO, LAYERS, BATCH, WIDTH, RATE = 5, 6, 7, 19, 0.1


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32) / 3


def check(program, feeds, expected, state=None):
    simulation = program.simulate(feeds, steps=1)
    estimated = program.report["first_step_cycles"]
    assert estimated == pytest.approx(simulation.cycles_per_step, rel=0.05)
    before = program.get_state()
    for engine in ("fast", "tiles"):
        program.set_state(before)
        for found in (program.run(feeds, engine), simulation.outputs):
            for name, value in expected.items():
                np.testing.assert_allclose(found[name], value, atol=2e-5)
        for name, value in (state or {}).items():
            np.testing.assert_allclose(program.get_state()[name], value, atol=2e-5)


def recurrence(turns, mode="pipelined"):
    xs, w, u = floats(turns, 3, 11), floats(11, 13), floats(13, 13)
    b = nn.Builder()
    x, turn = b.input("xs", isa.spec_of_array(xs)), b.scan(turns)
    old = b.carry(turn, b.constant(np.zeros((3, 13), np.float32)))
    older = b.carry(turn, b.constant(np.ones((3, 13), np.float32)))
    fed = b.contract("bi,io->bo", b.item(x, turn), b.constant(w))
    new = b.map("tanh", fed + b.contract("bi,io->bo", old, b.constant(u)) + older * 0.1)
    b.output("all", b.stack(turn, new))
    b.output("last", b.last(old, new) + b.last(older, old))

    def step(carried, x):
        new = jnp.tanh(x @ w + carried[0] @ u + carried[1] * 0.1)
        return (new, carried[0]), new

    last, every = jax.lax.scan(step, (jnp.zeros((3, 13)), jnp.ones((3, 13))), xs)
    return waferc.compile(b.module, "5x3", mode=mode), {"xs": xs}, {"all": every, "last": sum(last)}


@pytest.mark.parametrize("mode", ["pipelined", "streaming"])
def test_a_recurrence_is_one_repeat(mode, tmp_path):
    program, feeds, expected = recurrence(21, mode)
    steps = [step for kernel in program.phases[0].kernels for step in kernel.program]
    assert [step.turns for step in steps if isinstance(step, Repeat)] == [21]
    program.save(tmp_path)
    check(waferc.load(tmp_path), feeds, expected)


def training(mode):
    """Micro-batches around a forward and a backward loop over layers."""
    xs, weights = floats(MICRO, BATCH, WIDTH), floats(LAYERS, WIDTH, WIDTH)
    weights[:, ::2] *= RANDOM.random((LAYERS, 10, WIDTH)) < 0.1
    b = nn.Builder()
    x, stack = b.input("xs", isa.spec_of_array(xs)), b.state("w", weights)
    micro, up = b.scan(MICRO), b.scan(LAYERS)
    h = b.carry(up, b.item(x, micro))
    saved = b.stack(up, h)
    y = b.last(h, b.map("tanh", b.contract("bi,io->bo", h, b.item(stack, up))))
    down = b.scan(LAYERS)
    layer, dy = LAYERS - 1 - down, b.carry(down, y * 2)
    h, w = b.item(saved, layer), b.item(stack, layer)
    z = b.map("tanh", b.contract("bi,io->bo", h, w))
    dz = dy * (1 - z * z)
    b.last(dy, b.contract("bo,io->bi", dz, w))
    gradient = b.total(micro, b.stack(down, b.contract("bi,bo->io", h, dz), layer))
    b.output("loss", b.total(micro, b.reduce("add", y * y, [0, 1])))
    b.update(stack, stack - gradient * RATE)

    def loss(weights):
        return (jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), xs, weights)[0] ** 2).sum()

    value, gradient = jax.value_and_grad(loss)(weights)
    program = waferc.compile(b.module, "6x5", mode=mode)
    return program, {"xs": xs}, {"loss": value}, {"w": weights - RATE * gradient}


@pytest.mark.parametrize("mode", ["pipelined", "streaming"])
def test_nested_loops_train_as_jax_does(mode):
    program, *case = training(mode)
    check(program, *case)
    assert program.report["multiply_adds"] == 4 * MICRO * LAYERS * BATCH * WIDTH**2
    buffers = [b for k in program.phases[0].kernels if not k.on_host for b in k.buffers]
    assert any(b.shape == (LAYERS, WIDTH, WIDTH) for b in buffers) == (mode == "pipelined")


def test_a_repeat_one_turn_short_is_noticed():
    loaded = recurrence(21, "streaming")[0].phases[0]
    kernel, *ports = loaded.kernels
    short = (
        dataclasses.replace(step, turns=20) if isinstance(step, Repeat) else step
        for step in kernel.program
    )
    kernels = kernel.with_contents(kernel.buffers, short), *ports
    with pytest.raises(Fault, match="not stacked as its repeats turn"):
        LoadedPhase(dataclasses.replace(loaded.phase, kernels=kernels), loaded.target)


def test_a_cache_is_updated_in_place_and_stays_with_its_reader():
    b = nn.Builder()
    cache = b.state("cache", start := floats(300, 23))
    at, new = (
        b.input("at", isa.TensorSpec((), "int32")),
        b.input("k", isa.TensorSpec((23,), "float32")),
    )
    b.update(cache, cache := b.apply(isa.Scatter(0, "set"), cache, at, new))
    b.output("y", b.contract("sd,d->s", cache, new))
    program, key = waferc.compile(b.module, "7x4"), floats(23)
    after = np.concatenate([start[:170], key[None], start[171:]])
    check(program, {"at": np.int32(170), "k": key}, {"y": after @ key}, {"cache": after})
    kernel = program.phases[0].kernels[0]
    assert [x.kind for x in kernel.buffers if x.shape == start.shape] == ["state"]
    assert sum(isinstance(step, Compute) and step.in_place for step in kernel.program) == 1
    assert not any(isinstance(step, Recv) and step.own for step in kernel.program)
