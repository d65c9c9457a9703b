"""What a call of the estimator does in each task of a job."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from estimator_api.cluster.chief import Chief
from estimator_api.cluster.shards import MergedInput, Order, Streams, stream_of
from estimator_api.cluster.task import ANALYZE_INPUT, Task, current_task
from estimator_api.cluster.worker import Worker
from estimator_api.loop.input_function import InputFunction
from estimator_api.loop.inputs import InputSource
from estimator_api.loop.messages import log
from estimator_api.spec import ModeKeys
from wafer_model.server.messages import Message

Method = TypeVar("Method", bound=Callable[..., Any])


@functools.cache
def chief_of(task: Task) -> Chief:
    return Chief(task)


@functools.cache
def worker_of(task: Task) -> Worker:
    return Worker(task)


@dataclass(frozen=True)
class _RunByWorkers:
    """Stands for the input_fn of a call that the workers are making too."""

    function: Any
    chief: Chief


class WorkerInput(MergedInput):
    def __init__(self, chief: Chief, mode: str, sharded: bool) -> None:
        super().__init__(chief.streams, chief.workers, mode, sharded)
        self.deliver_to = chief.deliver_to


def job_call(mode: str | None = None) -> Callable[[Method], Method]:
    """Marks a method of the estimator that only the chief carries out.

    With a mode, workers meanwhile run its input_fn. Without, they only wait.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(estimator: Any, *arguments: Any, **keywords: Any) -> Any:
            bound = inspect.signature(method).bind(estimator, *arguments, **keywords)
            input_fn, task = bound.arguments["input_fn"], current_task()
            if mode and os.environ.get(ANALYZE_INPUT):
                print(estimator.analyze_input(input_fn, mode))
                raise SystemExit(0)
            if task and task.index:
                functions = {mode: bound_input(estimator, input_fn, mode)} if mode else {}
                result = _follow(task, functions)
                return estimator if mode == ModeKeys.TRAIN else result
            if task and (chief := chief_of(task)).followed:
                if mode:
                    bound.arguments["input_fn"] = _RunByWorkers(input_fn, chief)
                return _lead(chief, mode, lambda: method(*bound.args, **bound.kwargs))
            return method(*bound.args, **bound.kwargs)

        return cast(Method, call)

    return decorate


def _lead(chief: Chief, mode: str | None, carry_out: Callable[[], Any]) -> Any:
    chief.begin_call()
    # Hooks run only on the chief, so the workers never see a call that one makes.
    chief.followed = False
    if mode == ModeKeys.PREDICT:
        # Nor do they get predictions, without which they could not go on with the script.
        return carry_out()
    shared = Message()
    try:
        result = carry_out()
        if mode == ModeKeys.EVAL:
            shared = Message({}, {name: np.asarray(value) for name, value in result.items()})
        return result
    finally:
        chief.end_call(shared)
        chief.followed = True


def _follow(task: Task, functions: Mapping[str, InputFunction]) -> dict[str, Any] | None:
    try:
        arrays = worker_of(task).follow_call(functions).arrays
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    return {name: x.copy() if x.ndim else x.item() for name, x in arrays.items()} or None


def feed_if_worker(estimator: Any, input_fns: Mapping[str, Any]) -> None:
    """In a worker, feeds all of the chief's calls and exits. Elsewhere it does nothing."""
    if (task := current_task()) and task.index:
        functions = {mode: bound_input(estimator, f, mode) for mode, f in input_fns.items() if f}
        try:
            worker_of(task).follow_to_the_end(functions)
        except KeyboardInterrupt:
            raise SystemExit(130) from None


def bound_input(estimator: Any, input_fn: Any, mode: str) -> InputFunction:
    arguments = {"params": estimator.params, "mode": mode, "config": estimator.config}
    return InputFunction(input_fn, mode, arguments)


def input_source(estimator: Any, input_fn: Any, mode: str) -> InputSource:
    """The workers if they are at this call, and otherwise this process."""
    chief = input_fn.chief if isinstance(input_fn, _RunByWorkers) else None
    function = bound_input(estimator, input_fn.function if chief else input_fn, mode)
    # Only input_fn knows how its shards interleave, so predictions are read unsharded, in order.
    sharded = function.takes_context and mode != ModeKeys.PREDICT
    if chief:
        return WorkerInput(chief, mode, sharded)
    if not (task := current_task()):
        return function.source()
    log.info("The workers are not at this call, so the chief runs its input_fn")
    if not sharded:
        return function.source()

    # The workers' shards, read here, keep the order and the checkpoint's position.
    def own_streams(order: Order) -> contextlib.nullcontext[Streams]:
        return contextlib.nullcontext([stream_of(function, order, w) for w in range(task.workers)])

    return MergedInput(own_streams, task.workers, mode, sharded)
