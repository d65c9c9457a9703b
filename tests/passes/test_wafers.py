"""A small GPT on several wafers, against JAX on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import waferc
import waferc.debug
from benchmarks.random_graphs import relative_error

RANDOM = np.random.default_rng(0)
WORDS, WIDTH, LAYERS, LENGTH = 23, 12, 3, 5
# Links are quick, so that the wafers' own times decide how near the estimate is.
FABRIC = waferc.Target(width=5, height=4, link_latency_ns=100)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32) / 4


def weights_of(layers):
    sizes = {"q": (WIDTH, WIDTH), "k": (WIDTH, WIDTH), "up": (WIDTH, 29), "down": (29, WIDTH)}
    return {"words": floats(WORDS, WIDTH)} | {k: floats(layers, *x) for k, x in sizes.items()}


def feed_forward(x, w):
    x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3)
    return x + jnp.tanh(x @ w["up"]) @ w["down"]


def logits(weights, tokens):
    def block(x, w):
        scores = jnp.einsum("bqd,bkd->bqk", x @ w["q"], x @ w["k"])
        x += jax.nn.softmax(jnp.where(np.tri(LENGTH, dtype=bool), scores, -1e9)) @ x
        return feed_forward(x, w), None

    layers = {name: x for name, x in weights.items() if name != "words"}
    return jax.lax.scan(block, weights["words"][tokens], layers)[0] @ weights["words"].T


def decode(weights, caches, position, token):
    x, written = weights["words"][token], []
    for layer, cache in enumerate(caches):
        w = {name: stack[layer] for name, stack in weights.items() if name != "words"}
        written.append(cache := cache.at[position].set(x @ w["k"]))
        scores = jnp.where(jnp.arange(LENGTH) <= position, cache @ (x @ w["q"]), -1e9)
        x = feed_forward(x + jax.nn.softmax(scores) @ cache, w)
    return {"scores": weights["words"] @ x, "next": written, "later": position + 1}


def tokens_of(batch):
    return RANDOM.integers(0, WORDS, (batch, LENGTH), np.int32)


@pytest.fixture(scope="module")
def chain():
    weights, tokens = weights_of(5), tokens_of(2)
    program = waferc.compile(
        logits, FABRIC, example_inputs=(weights, tokens), weights=["weights"], wafers=3
    )
    return program, {"tokens": tokens}, logits(weights, tokens)


def test_a_chain_computes_what_the_host_does_in_the_time_estimated(chain, tmp_path):
    program, feeds, wanted = chain
    program.save(tmp_path)
    program = waferc.load(tmp_path)
    simulation, report = program.simulate(feeds), program.report
    for found in (program.run(feeds), program.run(feeds, "tiles"), simulation.outputs):
        assert relative_error(found["output"], wanted) < 1e-5
    assert report["cycles_per_step"] == pytest.approx(simulation.cycles_per_step, rel=0.05)
    assert report["first_step_cycles"] == pytest.approx(simulation.first_step_cycles, rel=0.05)


def test_a_chain_works_as_a_pipeline_and_its_report_counts_every_wafer(chain):
    report = chain[0].report
    each = report["system"]["wafer_cycles"]
    assert report["cycles_per_step"] == max(each) < 2.2 * min(each)
    assert report["first_step_cycles"] >= sum(each) + report["system"]["crossing_cycles"]
    assert report["usable_pes"] == 60
    assert report["efficiency"] == report["multiply_adds"] / 60 / report["cycles_per_step"]
    assert sum(report["cycles_by_part"].values()) == pytest.approx(report["cycles_per_step"])


def test_each_cache_stays_on_one_wafer_and_a_slow_link_sets_the_pace():
    weights, position = weights_of(LAYERS), np.int32(0)
    caches = [np.zeros((LENGTH, WIDTH), np.float32)] * LAYERS
    state = {"position": "later", "caches": "next"}
    slow = FABRIC.model_copy(update={"link_bytes_per_second": 10**6})
    examples = weights, caches, position, np.int32(0)
    program = waferc.compile(
        decode, slow, example_inputs=examples, weights=["weights"], state=state, wafers=LAYERS
    )
    held = [{b.source for _, b in x.phase.buffers("state")} for x in program.phases]
    assert held == [{"position", f"caches/{n}"} for n in range(LAYERS)]
    for token, engine in zip(tokens_of(1)[0], ["fast", "tiles", "cycle", "fast"]):
        wanted = decode(weights, list(map(jnp.asarray, caches)), position, token)
        caches, position = wanted["next"], wanted["later"]
        found = program.run({"token": token}, engine)
        assert relative_error(found["scores"], wanted["scores"]) < 1e-5
    report = program.report
    assert report["bottleneck"]["kind"] == "network"
    assert report["system"]["link_cycles"] == 850 * 4 * WORDS
    # Each token waits for the one before, so the wafers' times and the crossings add up.
    system = report["system"]
    assert report["cycles_per_step"] == sum(system["wafer_cycles"]) + system["crossing_cycles"]


def test_weights_that_no_chain_holds_are_refused_with_their_size():
    examples = [jax.ShapeDtypeStruct((400, 400), np.float32)] * 3, floats(1, 400)

    def validate(wafers):
        return waferc.validate(
            lambda ws, x: jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1]) @ ws[2],
            FABRIC,
            example_inputs=examples,
            weights=["ws"],
            mode="pipelined",
            wafers=wafers,
        )

    assert validate(3).weight_bytes == 3 * 640_000
    with pytest.raises(waferc.ValidationError, match=r"must hold 1,280,000 bytes.* more --wafers"):
        validate(2)


def training(weights, tokens, labels):
    """A mean over the labels that count, a clipped gradient, and an output for each sample."""

    def loss_of(weights):
        scores = jax.nn.log_softmax(logits(weights, tokens))
        each = -jnp.take_along_axis(scores, labels[..., None], -1)[..., 0] * (labels > 3)
        return each.sum() / (labels > 3).sum(), each

    (loss, each), slopes = jax.value_and_grad(loss_of, has_aux=True)(weights)
    scale = 0.3 / jnp.maximum(1, jnp.sqrt(sum((x * x).sum() for x in slopes.values())))
    return {"loss": loss, "each": each, "new": {k: weights[k] - scale * slopes[k] for k in weights}}


def shared(weights, tokens, labels, target=FABRIC, **options):
    examples, state = (weights, tokens, labels), {"weights": "new"}
    return waferc.compile(training, target, example_inputs=examples, state=state, **options)


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (1, {}),
        pytest.param(5, {}, marks=pytest.mark.slow),
        pytest.param(
            5, {"micro_batch": 1, "recompute": "on", "chunk": "on"}, marks=pytest.mark.slow
        ),
    ],
)
def test_three_wafers_train_as_the_host_does(layers, options, tmp_path):
    weights, feeds = weights_of(layers), {"tokens": tokens_of(6), "labels": tokens_of(6)}
    shared(weights, *feeds.values(), wafers=3, **options).save(tmp_path)
    program = waferc.load(tmp_path)
    report = program.report
    assert (report["mode"], report["usable_pes"]) == ("streaming", 60)
    assert report["recompute"] == options.get("recompute", "off")
    assert sum(report["cycles_by_part"].values()) == pytest.approx(report["cycles_per_step"])
    for engine in ("cycle", "tiles", "fast", "fast"):
        wanted = jax.jit(training)(weights, *feeds.values())
        if engine == "cycle":
            simulation = program.simulate(feeds, 1, keep_state=True)
            assert report["cycles_per_step"] == pytest.approx(simulation.cycles_per_step, rel=0.05)
        found = simulation.outputs if engine == "cycle" else program.run(feeds, engine)
        assert all(relative_error(x, wanted[name]) < 1e-5 for name, x in found.items())
        weights, state = wanted["new"], program.get_state()
        assert all(relative_error(state[f"weights/{k}"], x) < 1e-5 for k, x in weights.items())
    # New weights bring a new report, in which the model's own work is still the same.
    assert program.report["multiply_adds"] == report["multiply_adds"]
    assert program.report["one_copy"] == report["one_copy"] is not None


def test_a_slow_store_sets_the_pace_however_many_wafers_share_it():
    def step(w, x):
        loss, slope = jax.value_and_grad(lambda w: jnp.tanh(x @ w).mean())(w)
        return {"loss": loss, "new": w - slope}

    slow, examples = FABRIC.model_copy(update={"store_bytes_per_second": 10**6}), floats(9, 9)
    options = {"example_inputs": (examples, floats(8, 9)), "state": {"w": "new"}}
    one, four = (waferc.compile(step, slow, mode="streaming", wafers=n, **options) for n in (1, 4))
    assert one.report["multiply_adds"] == four.report["multiply_adds"] == 2 * 8 * 9 * 9
    for report in (one.report, four.report):
        assert report["bottleneck"]["kind"] == "store"
        assert report["cycles_per_step"] == 850 * report["system"]["store_bytes"]
        # The weight is sent, read and written, and its gradient arrives. A share has two uses.
        shares = (report["system"]["store_bytes"] / 4 - 4 * 81) / (72 / report["wafers"])
        assert 1 <= shares < 2.5
    assert not waferc.debug.bisect(step, target=FABRIC, wafers=2, **options).finding


@pytest.mark.parametrize(
    ("model", "batch", "cause"),
    [
        (lambda x: x @ floats(9, 9), 7, "cannot share a batch of 7"),
        (lambda x: jnp.sort(x @ floats(9, 9), 0) @ floats(9, 9), 6, "needs the whole batch"),
    ],
)
def test_a_batch_that_wafers_cannot_share_is_refused(model, batch, cause):
    with pytest.raises(waferc.ValidationError, match=f"3 wafers: .*{cause}"):
        waferc.compile(
            model, FABRIC, example_inputs=(floats(batch, 9),), mode="streaming", wafers=3
        )
