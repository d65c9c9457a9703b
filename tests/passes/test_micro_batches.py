"""Micro-batches and chunks change what a step holds at once, and not what it computes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import waferc
from benchmarks.random_graphs import relative_error
from benchmarks.small_gpt import SmallGpt
from dialects import nn
from dialects.nn.loops import Loops
from frontends.jax.functions import lower_jax
from frontends.stablehlo import Signature, import_stablehlo
from passes.options import CompileOptions
from passes.partition.editing import fed_values
from passes.partition.fitting import micro_batch_within
from passes.partition.flat_stacks import FlattenStacksPass
from passes.partition.heads import SeparateHeadsPass
from passes.partition.large_tensors import ChunkLargePass
from passes.partition.micro_batches import MicroBatchPass
from passes.partition.peak import peak_bytes
from passes.partition.precision import MixedPrecisionPass
from passes.partition.rematerialize import rematerialize
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY
from passes.simplify.axes import renamed_axes
from wafer_model.target import Target

RANDOM = np.random.default_rng(0)
GPT = SmallGpt(scanned=True)
X, W = RANDOM.standard_normal((6, 5, 4), np.float32), RANDOM.standard_normal((4, 7), np.float32)
SEEDS = {"rows": (17, 1), "columns": (1, 19)}


@functools.cache
def simplified_gpt():
    run_passes(SIMPLIFY, module := GPT.module())
    return module, jax.jit(GPT.step)(*GPT.feeds().values(), *GPT.weights.values())


def rewritten_gpt(*passes):
    module, expected = simplified_gpt()
    run_passes(passes, module := module.clone())
    module.verify()
    outputs, state = nn.interpret(module, GPT.feeds())
    found = [outputs["loss"], *(state[name] for name in GPT.weights)]
    return module, max(map(relative_error, found, expected))


def specs(module, kind=nn.NnOp):
    return [nn.spec_of(x) for op in module.ops if isinstance(op, kind) for x in op.results]


@pytest.mark.parametrize("size", [1, 4])
def test_micro_batches_go_around_the_layers_loops_and_leave_no_sample_out(size):
    module, error = rewritten_gpt(MicroBatchPass(size))
    assert error < 1e-5
    assert max(map(len, map(Loops(module.ops).nest, module.ops))) == 2
    assert not any(x.shape[:3] == (GPT.batch, GPT.length, GPT.width) for x in specs(module))


@pytest.mark.parametrize("size", [2, 6])
def test_no_scores_or_logits_are_ever_whole(size):
    module, error = rewritten_gpt(MicroBatchPass(size), ChunkLargePass(1))
    assert error < 1e-5
    assert peak_bytes(module) < peak_bytes(rewritten_gpt(MicroBatchPass(size))[0])
    tokens = size * GPT.length
    wide = [x for x in specs(module) if x.shape[-1:] in ((GPT.length,), (GPT.vocabulary,))]
    assert max(x.size for x in wide if x.dtype == "float32") <= 3 * tokens * GPT.width
    # Attention, attention again, its gradient, and the loss with its gradient.
    assert sum(op.layer == "chunks" for op in module.ops if isinstance(op, nn.ScanOp)) == 4


def test_separate_heads_leave_no_activation_to_reshape():
    def reshaped(module):
        fed, reshapes = fed_values(module), (op for op in module.ops if op.name == "nn.reshape")
        pairs = ((op.record, op.operands[0]) for op in reshapes if op.operands[0] in fed)
        moved = (nn.spec_of(x) for view, x in pairs if not renamed_axes(view, nn.spec_of(x).shape))
        return [x for x in moved if x.size > GPT.batch * GPT.length and x.shape[0] != GPT.layers]

    module, error = rewritten_gpt(SeparateHeadsPass())
    assert error < 1e-5
    assert specs(module, nn.StateOp) == specs(simplified_gpt()[0], nn.StateOp)
    assert reshaped(simplified_gpt()[0]) and not reshaped(module)


def test_flat_stacks_hold_the_weights_and_their_gradients():
    module, error = rewritten_gpt(FlattenStacksPass(), MicroBatchPass(3))
    assert error < 1e-5
    assert specs(module, nn.StateOp) == specs(simplified_gpt()[0], nn.StateOp)
    carried = {x.shape for x in specs(module, nn.CarryOp)}
    assert (GPT.layers, GPT.weights["up"][0].size) in carried
    assert GPT.weights["up"].shape not in carried


def test_what_grows_from_little_is_made_in_each_turn():
    b = nn.Builder()
    rows, columns = (b.input(x, nn.TensorSpec(shape, "float32")) for x, shape in SEEDS.items())
    grid, turn = rows + columns, b.scan(3)
    b.output("y", b.total(turn, grid * b.convert(turn, "float32")))
    rematerialize(b.module, 1)
    loops = Loops(b.module.ops)
    assert all(loops.nest(op) for op in loops.ops if op.name == "nn.add")
    feeds = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in SEEDS.items()}
    found = nn.interpret(b.module, feeds).outputs["y"]
    np.testing.assert_allclose(found, 3 * sum(feeds.values()), 1e-6)


def test_stacks_of_operands_are_held_in_16_bits():
    passes = MicroBatchPass(3), ChunkLargePass(1), MixedPrecisionPass()
    module, error = rewritten_gpt(*passes)
    assert error == pytest.approx(rewritten_gpt(passes[-1])[1], rel=0.1)
    narrows = [op for op in module.ops if op.name == "nn.narrow"]
    assert not any(op.operands[0].owner.name == "nn.gather" for op in narrows)
    assert {GPT.weights[name].shape for name in ("qkv", "up")} <= {
        nn.spec_of(op.result).shape for op in narrows
    }
    assert sum(x.dtype == "uint16" for x in specs(module, nn.LastOp)) >= 2


def gradient(loss):
    return lambda x, w: list(jax.value_and_grad(lambda w: loss(x @ w))(w))


def time_major(x, w):
    h = jnp.tanh(x.swapaxes(0, 1).reshape(30, 4) @ w) + jnp.arange(30.0)[:, None]
    return [h, h.max(0), (h > 3).all(0), (h / 16).prod(0)]


def recurrent(x, w):
    def loss(w):
        def turn(h, row):
            return jnp.tanh(row @ w + h @ w.T @ w / 9), (w * w).sum()

        h, penalties = jax.lax.scan(turn, jnp.ones((6, 7)), x.swapaxes(0, 1))
        return h.sum() + penalties.sum()

    return list(jax.value_and_grad(loss)(w))


def imported(function):
    names = [f"y{n}" for n in range(len(function(X, W)))]
    signature = Signature(["x"], names, {"w": W})
    run_passes(SIMPLIFY, module := import_stablehlo(lower_jax(function, [X, W]), signature))
    return module


@pytest.mark.parametrize(
    ("function", "loops"),
    [
        (time_major, 1),
        (recurrent, 1),
        (gradient(lambda y: jnp.sqrt((y * y).mean())), 2),
        (lambda x, w: [jnp.sort((x @ w).sum(1), 0)], 1),
        (lambda x, w: [(x - x.mean(0)) @ w], 1),
    ],
)
@pytest.mark.parametrize("size", [2, 4])
def test_the_batch_is_followed_or_waited_for(function, loops, size):
    run_passes([MicroBatchPass(size)], module := imported(function))
    module.verify()
    scans = [op for op in module.ops if isinstance(op, nn.ScanOp) and op.layer == "micro-batches"]
    assert [op.record.count for op in scans] == [6 // size] * loops
    for found, expected in zip(nn.interpret(module, {"x": X}).outputs.values(), function(X, W)):
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: jnp.tanh((y - y.mean(0)) / y.std(0)).sum(),
        lambda y: jnp.tanh(y[:, 0] @ y[:, 1].T).sum(),
    ],
)
def test_samples_that_depend_on_one_another_are_not_split(loss):
    with pytest.raises(waferc.Error, match=r"micro_batch: .* needs the whole batch at once"):
        waferc.compile(imported(gradient(loss)), "8x8", micro_batch=2)


@pytest.mark.parametrize(
    ("most", "batch", "size"), [(13, 99, 11), (30, 99, 25), (20, 112, 16), (16, 97, 14), (1, 7, 1)]
)
def test_a_divisor_is_preferred_unless_it_is_far_smaller(most, batch, size):
    assert micro_batch_within(most, batch) == size


def test_the_vendors_spellings_are_understood():
    sizes = [CompileOptions(micro_batch=x).micro_batch for x in ("explore", None, False, "8", 8.0)]
    assert sizes == ["auto", "off", "off", 8, 8]


@pytest.mark.parametrize("mode", ["pipelined", "streaming"])
def test_a_batch_that_does_not_fit_is_split_by_itself(mode):
    def step(ids, table, w):
        loss, slope = jax.value_and_grad(lambda w: (jnp.tanh(table[ids] @ w) ** 2).mean())(w)
        return [loss, w - slope]

    ids = RANDOM.integers(9, size=(99, 8)).astype(np.int32)
    weights = {"table": X.reshape(-1)[:108].reshape(9, 12), "w": X.reshape(12, 10) / 3}
    signature = Signature(["ids"], ["loss"], weights, ["w"], ["w"])
    module = import_stablehlo(lower_jax(step, [ids, *weights.values()]), signature)
    target = Target(width=3, height=3, sram_bytes=6000, runtime_bytes=0, instruction_bytes=4)
    with pytest.raises(waferc.Error, match="smaller batch"):
        waferc.compile(module.clone(), target, mode=mode, micro_batch="off")
    program = waferc.compile(module, target, mode=mode)
    assert 9 <= program.report["micro_batch"] < 50
    found = program.run({"ids": ids})["loss"], program.get_state()["w"]
    assert max(map(relative_error, found, step(ids, *weights.values()))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "size"), [("streaming", 2), ("streaming", 4), ("pipelined", 3)])
def test_a_gpt_trains_as_jax_does_on_every_engine(mode, size):
    program = waferc.compile(GPT.module(), "5x4", mode=mode, micro_batch=size, chunk="on")
    weights, step = list(GPT.weights.values()), jax.jit(GPT.step)
    for number, engine in enumerate(["cycle", "tiles", *["fast"] * 18]):
        feeds, old = GPT.feeds(number), weights
        loss, *weights = step(*feeds.values(), *old)
        assert relative_error(program.run(feeds, engine)["loss"], loss) < 1e-4
        for name, before, after in zip(GPT.weights, old, weights):
            found = program.get_state()[name]
            assert relative_error(found, after) < 1e-4
            # The first step's change is its gradient.
            assert number or relative_error(found - before, after - before) < 1e-4
    measured = program.simulate(GPT.feeds(), steps=1).cycles_per_step
    assert program.report["first_step_cycles"] == pytest.approx(measured, rel=0.05)


def test_a_models_own_loop_may_have_any_name():
    def model(x):
        with jax.named_scope("chunks"):
            return jax.lax.scan(lambda x, _: (jnp.tanh(x), None), x, None, 9)[0]

    program = waferc.compile(model, "4x4", example_inputs=(np.ones((3, 5), np.float32),))
    assert program.report["chunk"] == "off"
