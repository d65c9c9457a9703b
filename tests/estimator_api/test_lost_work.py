"""A run that is cut short keeps the steps that it took, and goes on to the same weights."""

import signal

import numpy as np
import pytest

from estimator_api import Error, NanLossError, SessionRunHook


class At(SessionRunHook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_run(self, run_context, run_values):
        if run_context.session.global_step == self.step:
            self.action()


def assert_resumes(small, estimator, step):
    assert estimator.get_variable_value("global_step") == step
    resumed = small.weights(estimator.train(small.input_fn, max_steps=5))
    whole = small.weights(small.estimator("whole").train(small.input_fn, max_steps=5))
    assert all(np.array_equal(resumed[name], value) for name, value in whole.items())


def test_a_batch_of_the_wrong_shape_is_named(small):
    batches, estimator = [*small.batches[:3], (small.x[:7, :4], small.y[:7])], small.estimator()
    with pytest.raises(Error, match=r"step 4: .*features float32\[7, 4\].*float32\[7, 5\]"):
        estimator.train(lambda: batches)
    assert_resumes(small, estimator, 3)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_waits_for_the_step_and_its_hooks(small, number, raised):
    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    estimator, later, before = small.estimator(), [], signal.getsignal(number)
    hooks = [At(2, lambda: signal.raise_signal(number)), At(2, lambda: later.append(True))]
    with pytest.raises(raised):
        estimator.train(small.input_fn, hooks)
    assert later and signal.getsignal(number) is before
    assert_resumes(small, estimator, 2)


def test_a_failing_hook_loses_nothing(small):
    estimator = small.estimator()
    with pytest.raises(ZeroDivisionError):
        estimator.train(small.input_fn, [At(2, lambda: 1 / 0)])
    assert estimator.get_variable_value("global_step") == 2


def test_a_bad_batch_is_blamed_for_a_nan(small):
    with pytest.raises(NanLossError, match="features holds NaN"):
        small.estimator().train(lambda: [(small.x * np.nan, small.y)])


def test_a_second_trainer_is_refused_and_an_evaluator_is_not(small):
    def meanwhile():
        with pytest.raises(Error, match="another run is training"):
            small.estimator().train(small.input_fn)
        steps.append(small.estimator().evaluate(small.input_fn, steps=1)["global_step"])

    steps = []
    small.estimator(save_checkpoints_steps=1).train(small.input_fn, [At(2, meanwhile)], steps=2)
    assert steps == [1]
    assert small.estimator().train(small.input_fn, steps=1).get_variable_value("global_step") == 3
