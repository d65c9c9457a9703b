"""Hooks and input_fns that use a TensorFlow graph as TensorFlow's Estimator let them."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from estimator_api import Error, EstimatorSpec, SessionRunArgs, SessionRunHook

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1
BATCHES = [np.full((size, 2), at + 1, np.float32) for at, size in enumerate((3, 3, 3, 2))]


def descending(rate=lambda: 1.0, hooks=lambda w, loss: [], **more):
    """Each step lowers w by the rate times the batch's mean."""

    def model_fn(features, mode):
        w = v1.get_variable("w", initializer=0.0)
        loss = tf.multiply(w, tf.reduce_mean(features), name="total")
        train_op = v1.train.GradientDescentOptimizer(rate()).minimize(loss)
        fields = {name: make(w) for name, make in more.items()}
        return EstimatorSpec(mode, None, loss, train_op, training_hooks=hooks(w, loss), **fields)

    return model_fn


def test_a_hook_feeds_some_steps(small, cs_ip):
    feeds = iter([{"rate:0": 0.5}, {}, {"rate:0": 0.0}, {"rate:0": 10}])
    model_fn = descending(lambda: v1.placeholder_with_default(1.0, [], "rate"))
    estimator = small.estimator(model_fn=model_fn, cs_ip=cs_ip)
    estimator.train(lambda: BATCHES, [v1.train.FeedFnHook(lambda: next(feeds))])
    assert estimator.get_variable_value("w") == -(0.5 + 2 + 0 + 40)


def test_a_plain_placeholder_must_be_fed(small):
    estimator = small.estimator(
        model_fn=descending(lambda: v1.placeholder(tf.float32, name="rate"))
    )
    with pytest.raises(Error, match="nothing feeds the placeholder rate"):
        estimator.train(lambda: BATCHES)
    estimator.train(lambda: BATCHES[:2], [v1.train.FeedFnHook(lambda: {"rate:0": 2})])
    assert estimator.get_variable_value("w") == -6


def test_a_jax_step_refuses_a_feed(small):
    class Feeds(SessionRunHook):
        def before_run(self, run_context):
            return SessionRunArgs(None, {"rate": 1})

    with pytest.raises(Error, match=r"feed_dict.*session.assign"):
        small.estimator().train(small.input_fn, [Feeds()])


def test_a_hook_keeps_a_variable_and_assigns_to_the_models(small):
    class Sums(v1.train.SessionRunHook):
        def __init__(self, w, loss):
            self.w, self.loss = w, loss

        def begin(self):
            self.add = tf.Variable(0.0, False, name="sum").assign_add(self.loss)
            self.value = v1.placeholder(tf.float32)
            self.reset = self.w.assign(self.value)

        def before_run(self, run_context):
            return v1.train.SessionRunArgs(self.add)

        def after_run(self, run_context, run_values):
            if run_context.session.run(v1.train.get_global_step()) == 2:
                run_context.session.run(self.reset, {self.value: 100})

    estimator = small.estimator(
        model_fn=descending(hooks=lambda *both: [Sums(*both)]), cs_ip="local"
    )
    estimator.train(lambda: BATCHES, steps=1).train(lambda: BATCHES)
    assert estimator.get_variable_value("w") == 100 - 3 - 4
    assert estimator.get_variable_value("sum") == 0 * 1 - 1 * 2 + 100 * 3 + 97 * 4


def test_tensorflows_savers_of_summaries_and_checkpoints(small, tmp_path):
    def hooks(w, loss):
        summary = v1.summary.merge(
            [v1.summary.scalar("loss", loss, []), v1.summary.histogram("spread", [loss, 1.0], [])]
        )
        return [
            v1.train.SummarySaverHook(2, output_dir=str(tmp_path / "events"), summary_op=summary),
            v1.train.CheckpointSaverHook(str(tmp_path / "copies"), save_steps=3),
            v1.train.LoggingTensorHook(["total"], at_end=True, formatter=ends.append),
        ]

    ends = []
    small.estimator(model_fn=descending(hooks=hooks)).train(lambda: BATCHES[:3] * 2, steps=5)
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    assert [x.value for x in events.Scalars("loss")] == [0, -3 * 3, -7 * 2]
    assert len(events.Histograms("spread")) == 1 and ends == [{"total": -9 * 2}]
    saved = sorted(path.name for path in (tmp_path / "copies").glob("model*"))
    assert saved == ["model.ckpt-3.safetensors", "model.ckpt-5.safetensors"]


def test_a_scaffold_initializes_a_new_run_only(small):
    def scaffold(w):
        value = v1.placeholder(tf.float32)
        assign = w.assign(value)
        return v1.train.Scaffold(init_fn=lambda _, session: session.run(assign, {value: 50}))

    estimator = small.estimator(model_fn=descending(scaffold=scaffold))
    estimator.train(lambda: BATCHES, steps=1).train(lambda: BATCHES, steps=1)
    assert estimator.get_variable_value("w") == 50 - 1 - 2


def test_a_global_step_that_counts_updates_is_left_to_the_model(small):
    def model_fn(features, mode):
        step = v1.train.get_global_step()
        seen, draws = (
            v1.get_variable(x, initializer=np.zeros(6, "f"), trainable=False) for x in "sd"
        )
        count = tf.cast(seen[0], tf.int32)
        writes = [draws.assign_add(tf.one_hot(count, 6) * tf.random.uniform([]))]
        writes.append(tf.cond(count % 3 == 2, lambda: step.assign_add(1).op, tf.no_op))
        writes.append(seen.assign_add(tf.ones(6)))
        return EstimatorSpec(mode, loss=tf.constant(0.0), train_op=tf.group(writes))

    estimator = small.estimator(model_fn=model_fn).train(lambda: BATCHES[:1] * 9, max_steps=2)
    assert estimator.get_variable_value("s")[0] == 6
    assert len(set(estimator.get_variable_value("d"))) == 6


@pytest.mark.parametrize("iterate", ["make_one_shot_iterator", "make_initializable_iterator"])
def test_an_input_fn_may_return_tensors(small, iterate):
    def input_fn():
        dataset = tf.data.Dataset.from_tensor_slices(np.stack(BATCHES[:3]))
        return getattr(v1.data, iterate)(dataset).get_next(), None

    assert small.estimator(model_fn=descending()).train(input_fn).get_variable_value("w") == -6


def test_training_goes_on_from_tensorflows_checkpoint(small, tmp_path, assert_matches):
    def model_fn(features, mode):
        loss = tf.reduce_sum((v1.get_variable("w", initializer=[1.0, -2]) - features) ** 2)
        step = v1.train.get_or_create_global_step()
        return EstimatorSpec(mode, None, loss, v1.train.AdamOptimizer(0.1).minimize(loss, step))

    with tf.Graph().as_default(), v1.Session() as session:
        train_op = model_fn(BATCHES[0], "train").train_op
        session.run(v1.global_variables_initializer())
        for step in range(1, 6):
            session.run(train_op)
            if step == 3:
                prefix = v1.train.Saver().save(session, str(tmp_path / "m/model.ckpt"), step)
                saved = session.run("w/Read/ReadVariableOp:0")
        expected = session.run({x.op.name: x for x in v1.global_variables()})
    files = set((tmp_path / "m").iterdir())
    resumed = small.estimator(model_fn=model_fn, keep_checkpoint_max=1)
    assert_matches(resumed.train(lambda: BATCHES[:1] * 9, max_steps=5), expected)
    assert files < set((tmp_path / "m").iterdir())
    warm = small.estimator("warm", model_fn, warm=f"{prefix}.index")
    assert warm.evaluate(lambda: BATCHES[:1])["loss"] == pytest.approx(3 * ((saved - 1) ** 2).sum())
