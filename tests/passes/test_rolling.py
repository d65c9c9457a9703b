"""Rolling repeated blocks into loops, and recomputing them, changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import waferc
from dialects import nn
from dialects.nn.loops import Loops
from dialects.text import verify
from passes.partition.repeats.recompute import RecomputePass
from passes.partition.repeats.roll import RollPass
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY
from waferc.compiler.models import import_model

slow = pytest.mark.slow
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[0]))


def turns(module):
    return [op.record.count for op in module.ops if isinstance(op, nn.ScanOp)]


def check(module, feeds, counts):
    """Gives the module with its loops."""
    run_passes(SIMPLIFY, module)
    expected = nn.interpret(module, feeds)
    for step in (RollPass(), RecomputePass()):
        run_passes([step], module)
        verify(module)
        assert turns(module) == counts
        np.testing.assert_equal(nn.interpret(module, feeds), expected)
    return module


def check_function(function, counts, **feeds):
    return check(import_model(function, tuple(feeds.values()), None, None), feeds, counts)


def transformer(layers):
    """A step of SGD with dropout, its examples, and the options that make its weights state."""
    shapes = {"q": (6, 6), "k": (6, 6), "v": (6, 6), "up": (6, 13), "down": (13, 6), "bias": (6,)}
    blocks = [{name: normal(*shape) for name, shape in shapes.items()} for _ in range(layers)]

    def loss(params, x):
        noise, x = x[..., :1], x @ params["first"]
        for number, w in enumerate(params["blocks"]):
            scores = jnp.einsum("bsd,btd->bst", x @ w["q"], x @ w["k"]) / (number + 2)
            x += jax.nn.softmax(scores) @ (x @ w["v"])
            kept = jnp.sin(noise * (50 + number)) > -0.8
            x += jnp.where(kept, jnp.tanh(x @ w["up"]) @ w["down"] + w["bias"], 0)
        return (x * x).mean()

    def step(params, x):
        value, gradients = jax.value_and_grad(loss)(params, x)
        return value, jax.tree.map(lambda w, g: w - 0.01 * g, params, gradients)

    examples = {"first": normal(4, 6), "blocks": blocks}, normal(3, 5, 4)
    return step, examples, {"state": {"params": "output_1"}}


def test_a_training_step_becomes_two_loops_joined_by_one_stack():
    step, examples, options = transformer(5)
    module = check(import_model(step, examples, None, None, **options), {"x": examples[1]}, [5, 5])
    loops = Loops(module.ops)
    first = [
        op for op in loops.ops if isinstance(op, nn.LastOp) and loops.scans[0] in loops.nest(op)
    ]
    assert sorted(nn.spec_of(op.result).shape for op in first) == [(3, 5, 6), (5, 3, 5, 6)]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "streaming", "recompute": "on"},
        pytest.param({"mode": "streaming"}, marks=slow),
        pytest.param({"recompute": True}, marks=slow),
        pytest.param({"mode": "streaming", "recompute": "on", "precision": "mixed"}, marks=slow),
    ],
)
def test_a_rolled_step_trains_as_jax_does(options):
    step, (params, x), held = transformer(3)
    program = waferc.compile(step, "12x12", example_inputs=(params, x), **held, **options)
    loss, params = step(params, x)
    tolerance = 5e-3 if "precision" in options else 1e-5
    np.testing.assert_allclose(program.run({"x": x})["output_0"], loss, tolerance)
    state = program.get_state()
    for number, block in enumerate(params["blocks"]):
        for name, weight in block.items():
            found = state[f"params/blocks/{number}/{name}"]
            np.testing.assert_allclose(found, weight, atol=tolerance / 10)
    # Each product has two gradients, but for the first.
    layer = 15 * (3 * 6 * 6 + 2 * 5 * 6 + 2 * 6 * 13)
    assert program.report["multiply_adds"] == 3 * 3 * layer + 2 * 15 * 4 * 6


def test_a_first_layer_without_an_input_gradient_stays_outside_both_loops():
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    weights, x = [normal(7, 7) for _ in range(6)], normal(3, 7)
    module = import_model(jax.grad(loss), (weights, x), None, None, weights=["weights"])
    run_passes(SIMPLIFY, module)
    run_passes([RollPass()], module)
    assert len(turns(module)) == 2 and len(set(turns(module))) == 1
    found = nn.interpret(module, {"x": x}).outputs.values()
    np.testing.assert_allclose(list(found), jax.grad(loss)(weights, x), atol=1e-5)


@pytest.mark.parametrize("order", [range(9), range(8, -1, -1), [4, 0, 7, 1, 6, 8, 2, 3, 5]])
def test_a_recurrence_reads_and_writes_rows(order):
    w, u = normal(5, 12), normal(3, 12)

    def lstm(x, h):
        c, outputs = h, []
        for t in order:
            i, f, g, o = jnp.split(x[:, t] @ w + h @ u, 4, 1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            outputs.append(h := jax.nn.sigmoid(o) * jnp.tanh(c))
        return jnp.stack(outputs, 1), c, outputs[3]

    module = check_function(lstm, [9], x=normal(2, 9, 5), h=normal(2, 3))
    assert len(module.ops) < 70


def test_layers_of_two_kinds_share_a_turn():
    weights = [normal(5, 5) for _ in range(7)]

    def alternating(x, a, b):
        for number, w in enumerate(weights):
            x = jnp.tanh(x @ w) * (a if number % 2 else b)
        return x

    check_function(alternating, [3], x=normal(2, 5), a=normal(5), b=normal(5))


def test_blocks_that_reach_further_back_or_need_no_other_stay():
    weights = [normal(5, 5) for _ in range(6)]

    def dense(x):
        found = [x, -x, 2 * x]
        for w in weights:
            found.append(found[-1] @ w + found[-3])
        return found[-1]

    check_function(dense, [], x=normal(2, 5))
    check_function(lambda x: [jnp.tanh(x @ w) for w in weights], [], x=normal(2, 5))


@slow
def test_pytorchs_lstm_of_two_layers_trains_in_four_loops():
    torch = pytest.importorskip("torch")
    from frontends.torch.capture import capture
    from frontends.torch.importer import import_graph
    from frontends.torch.modules import slots_of

    model = torch.nn.LSTM(4, 4, 2, batch_first=True)

    def step(recorder):
        model(recorder.input("x", (3, 12, 4), torch.float32))[0].square().sum().backward()
        return {name: x.grad for name, x in model.named_parameters()}

    module = import_graph(capture("lstm", step, slots_of(model), training=True))
    run_passes(SIMPLIFY, module)
    expected = nn.interpret(module, feeds := {"x": normal(3, 12, 4)})
    run_passes([RollPass(layers=False), RecomputePass()], module)
    assert len(turns(module)) == 4 and min(turns(module)) >= 10
    np.testing.assert_equal(nn.interpret(module, feeds), expected)


@slow
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"])
def test_language_models_roll_whole(name):
    transformers = pytest.importorskip("transformers")
    from waferc.llm.steps import training_step

    kind = getattr(transformers, name)
    sizes = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 53}
    model = kind(kind.config_class(**sizes, intermediate_size=40, max_position_embeddings=16))
    feeds = dict.fromkeys(("input_ids", "labels"), rng.integers(53, size=(3, 7), dtype=np.int32))
    check(training_step(model, 3, 7), feeds, [4, 4])
