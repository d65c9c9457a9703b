"""The estimator with a remote system, merged streams, and the input analyzer, in one process."""

import contextlib
import socket
import time

import numpy as np
import optax
import pytest

from estimator_api import (
    CerebrasEstimator,
    CheckpointSaverListener,
    CSRunConfig,
    Error,
    EstimatorSpec,
    InputContext,
    get_variable,
)
from estimator_api.cluster.analyzer import InputAnalysis
from estimator_api.cluster.shards import MergedInput, stream_of
from estimator_api.loop.input_function import InputFunction
from estimator_api.loop.inputs import Position

X = np.random.default_rng(0).standard_normal((14, 3))
BATCHES = [(X[at : at + 4], X[at : at + 4].sum(1)) for at in range(0, 14, 4)]


def model_fn(features, labels, mode):
    loss = (((features @ get_variable("w", (3, 1)))[:, 0] - labels) ** 2).mean()
    return EstimatorSpec(mode, loss=loss, train_op=optax.sgd(0.1, 0.9))


def estimator(name, cs_ip, **options):
    return CerebrasEstimator(model_fn, name, "cs", CSRunConfig(str(cs_ip), cs_config=options))


def test_a_system_trains_as_the_local_wafer_does(serve, wait_until):
    system, evaluations = serve("11x9"), []
    remote = estimator("remote", system.address)

    class Evaluate(CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            evaluations.append(remote.evaluate(lambda: BATCHES[:1], use_cs=True))

    assert remote.compile(lambda: BATCHES).report["target"]["width"] == 11
    remote.train(lambda: BATCHES, saving_listeners=[Evaluate()])
    assert remote.programs["train"].cached
    wait_until(lambda: not system.queue, 30)
    local = estimator("local", "local", target="11x9").train(lambda: BATCHES)
    np.testing.assert_array_equal(remote.get_variable_value("w"), local.get_variable_value("w"))
    assert evaluations == [local.evaluate(lambda: BATCHES[:1], use_cs=True)]

    with pytest.raises(Error, match="the loss is NaN"):
        remote.train(lambda: [(x * np.nan, y) for x, y in BATCHES])
    wait_until(lambda: not system.queue, 30)


def test_a_system_streams_weights_as_the_local_wafer_does(serve):
    pair = [
        estimator(name, cs_ip, target="11x9", mode="streaming").train(lambda: BATCHES[:3])
        for name, cs_ip in (("remote", serve("11x9").address), ("local", "local"))
    ]
    assert pair[0].programs["train"].report["mode"] == "streaming"
    np.testing.assert_array_equal(*(each.get_variable_value("w") for each in pair))


def test_a_lone_task_opens_no_socket_and_reads_the_only_shard(monkeypatch):
    for name in ("server", "insecure_channel"):
        monkeypatch.setattr(f"grpc.{name}", None)
    contexts = []

    def input_fn(params, input_context):
        contexts.append(input_context)
        return BATCHES[:1]

    estimator("m", "0.0.0.0", target="11x9").train(input_fn)
    assert contexts == [InputContext(0, 1, 0)]


def test_an_unreachable_system_fails_before_any_input_is_read():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        unreachable = estimator("m", f"127.0.0.1:{port.getsockname()[1]}")
        with pytest.raises(Error, match="it cannot be reached"):
            unreachable.train(lambda: pytest.fail("input_fn ran"))


def merged(*input_fns):
    """One input_fn for each worker."""
    functions = [InputFunction(input_fn, "train", {}) for input_fn in input_fns]

    def streams(order):
        return contextlib.nullcontext([stream_of(f, order, w) for w, f in enumerate(functions)])

    return MergedInput(streams, len(functions), "train", functions[0].takes_context)


def numbers(source, start=Position()):  # noqa: B008
    return (batch.features.item() for batch in source.batches(start))


def batches(*values):
    return lambda: [np.array([value]) for value in values]


def test_uneven_and_empty_shards_resume_at_every_batch(caplog):
    def input_fn(input_context):
        return batches(*[[0, 3], [], [1, 4, 6, 7], [2, 5]][input_context.index])()

    source = merged(*[input_fn] * 4)
    positions = [source.position for _ in numbers(source)]
    assert list(numbers(source)) == list(range(8))
    for used, position in enumerate(positions, 1):
        assert list(numbers(source, position)) == list(range(used, 8))
    assert list(numbers(merged(*[input_fn] * 2), positions[2])) == [0, 3]
    assert "had 4 shard(s) and now has 2" in caplog.text


def test_skipping_resumes_with_any_number_of_workers_unless_the_input_is_another():
    source = merged(*[batches(*range(7))] * 3)
    position = [source.position for _ in numbers(source)][3]
    for workers in (1, 2, 9):
        assert list(numbers(merged(*[batches(*range(7))] * workers), position)) == [4, 5, 6]
    assert list(numbers(merged(*[batches(9, 8)] * 2), position)) == [9, 8]


@pytest.mark.parametrize("other", [(0, 1, 3, 2, 4), (0, 1, 2, 3), (0, 1, 2, 3, 4, 5), ()])
def test_workers_that_disagree_never_repeat_a_sample(other):
    used = []
    with pytest.raises(Error, match="read different data"):
        used.extend(numbers(merged(batches(0, 1, 2, 3, 4), batches(*other))))
    assert len(set(used)) == len(used)


def test_the_analyzer_sets_the_input_beside_the_estimate():
    def slow_input():
        for batch in BATCHES[:3]:
            time.sleep(0.01)
            yield batch

    trainer = estimator("m", "local", target="11x9")
    analysis = trainer.analyze_input(slow_input)
    assert analysis.wafer_rate == trainer.programs["train"].report["samples_per_second"]
    assert 0 < analysis.input_rate <= 400 and analysis.batches == 3
    assert "only if input_fn takes input_context" in str(analysis)
    assert "needed: 4, so 5 tasks" in str(InputAnalysis(300, 1000, 1, 0, True))
