"""Runs one mode of a model on batch after batch, with its hooks."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from estimator_api.capture.steps import COUNTED_STEPS, GLOBAL_STEP, Arrays, Runner, Step
from estimator_api.hooks import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunValues,
    adopted,
    map_nested,
)
from estimator_api.loop.inputs import Batch
from estimator_api.loop.interrupts import Interrupts
from estimator_api.loop.systems import System
from estimator_api.metrics import Totals
from estimator_api.spec import ModeKeys
from wafer_model.errors import Error
from wafer_model.spelling import suggestion


class Session:
    """Each shape of batch gets a step of its own, and the state moves to the one in use.

    Hooks receive this as their `session`. A `fresh` state comes from no checkpoint.
    """

    def __init__(
        self,
        capture: Callable[[Batch], Step],
        first: Step,
        state: Arrays,
        system: System,
        hooks: Sequence[Any],
        fresh: bool = False,
    ) -> None:
        self._capture, self._first, self._system = capture, first, system
        self._access = first.access
        self._captured = {first.batch.signature: first}
        self._steps: dict[tuple[Any, ...], tuple[Step, Runner]] = {}
        # Holds newer state than `_state`, if set.
        self._current: Runner | None = None
        self.hooks = begun_hooks(first, hooks)
        self.spec, self.interrupts = first.spec, Interrupts()
        self.global_step, self.stop_requested = int(state[GLOBAL_STEP]), False
        # What this session has run so far, and whether the state is whole.
        self.batches_run, self.sound = 0, True
        self.last_batch: Batch | None = None
        self.last_outputs: dict[str, Any] = {}
        self._state = state
        self._unsaved = {name for name, variable in first.variables.items() if variable.local}
        if self.spec.scaffold or self.hooks:
            made, local = self._access.new_variables(state)
            self._state, self._unsaved = state | made, self._unsaved | local
        self._access.set_up(self, fresh)
        self._watched = frozenset(self._access.foreseen(self.hooks))
        self.runner = self._load(first.batch, self._access.placeholders())[1]
        for hook in self.hooks:
            self._tell(hook, "after_create_session", self._access.session_for(hook, self), None)

    def _tell(self, hook: Any, event: str, *arguments: Any) -> Any:
        with self._access.running(hook):
            return getattr(hook, event, lambda *_: None)(*arguments)

    def _load(self, batch: Batch, fed: Arrays) -> tuple[Step, Runner]:
        """The step for this shape of batch, and for what the hooks fetch and feed."""
        key = batch.signature, self._watched, *((name, x.shape) for name, x in fed.items())
        if key not in self._steps:
            if batch.signature not in self._captured:
                self._captured[batch.signature] = self._capture_another(batch)
            step = self._captured[batch.signature].with_hook_tensors(self._watched, fed)
            self._steps[key] = step, self._system.load(step, self._state)
        return self._steps[key]

    def _capture_another(self, batch: Batch) -> Step:
        try:
            step = self._capture(batch)
            if step.variables != self._first.variables:
                raise Error(
                    "model_fn: its variables depend on the batch's shape. Size them by features "
                    "alone, or give batches of one shape."
                )
        except Error as error:
            training = self._first.mode == ModeKeys.TRAIN
            place = f"step {self.global_step + 1}" if training else f"batch {self.batches_run + 1}"
            raise Error(
                f"{place}: the batch has {batch.unlike(self._first.batch)}, and the first had "
                f"{self._first.batch.unlike(batch)}. Mend that batch in input_fn.\n{error}"
            ) from error
        return step

    def _send(self, runner: Runner, state: Mapping[str, np.ndarray]) -> None:
        held = runner.get_state()
        runner.set_state({name: state[name].astype(held[name].dtype) for name in held})

    def step(self, batch: Batch) -> dict[str, Any]:
        wanted = SessionRunArgs([self.spec.train_op, self.spec.loss])
        contexts = [
            SessionRunContext(self._access.session_for(x, self), wanted) for x in self.hooks
        ]
        requests = [
            self._tell(x, "before_run", context) for x, context in zip(self.hooks, contexts)
        ]
        fetches = [getattr(request, "fetches", None) for request in requests]
        fed = self._access.fed([x.feed_dict for x in requests if getattr(x, "feed_dict", None)])
        for each in fetches:
            if each is not None and (of_graph := self._of_graph(each, {"loss": None})):
                self._watched = self._watched.union(self._access.watched_for(of_graph))
        step, runner = self._load(batch, fed)
        if batch.ticket and fed:
            raise Error(
                "feed_dict: workers take batches straight to the system, so a hook cannot add to "
                "them. Pass the value in the features, or run with one task."
            )
        with self.interrupts.held():
            outputs = self._run(step, runner, batch, fed)
            # As in one session.run, no hook acts before every fetch has its value.
            results = [self._fetch(each, outputs) for each in fetches]
            for hook, context, found in zip(self.hooks, contexts, results):
                self._tell(hook, "after_run", context, SessionRunValues(found, None, None))
        return outputs

    def _run(self, step: Step, runner: Runner, batch: Batch, fed: Arrays) -> dict[str, Any]:
        feeds = step.feeds(batch, fed) if fed else step.feeds(batch)
        if runner is not self._current:
            self._send(runner, self.state())
            self._current = runner
        self.sound = False
        try:
            if batch.ticket:
                outputs = cast(Any, runner).run_delivered(*batch.ticket)
            else:
                outputs = dict(runner.run(feeds))
        except Error:
            self.sound = self._holds_last_step()
            raise
        if step.mode == ModeKeys.TRAIN:
            self.global_step = int(outputs.get(COUNTED_STEPS, self.global_step + 1))
        self.batches_run, self.last_batch, self.last_outputs = self.batches_run + 1, batch, outputs
        self.sound = True
        if step.spec.host_call and step.mode != ModeKeys.PREDICT:
            outputs |= self._first.call_host(outputs)
        return outputs

    def _holds_last_step(self) -> bool:
        """A runner that refuses a batch has usually not touched its state."""
        try:
            return int(self.state()[GLOBAL_STEP]) == self.global_step
        except (Error, RuntimeError):
            return False

    def request_stop(self) -> None:
        self.stop_requested = True

    def close(self) -> None:
        for hook in self.hooks:
            self._tell(hook, "end", self._access.session_for(hook, self))

    def state(self) -> Arrays:
        """All variables, and whatever else the checkpoint held."""
        newer = self._current.get_state() if self._current else {}
        self._state |= {name: np.array(x, self._state[name].dtype) for name, x in newer.items()}
        return dict(self._state)

    def read(self, names: Iterable[str]) -> Arrays:
        """Some variables. The global step and the hooks' own need nothing from the wafer."""
        if any(name != GLOBAL_STEP and name in self._first.variables for name in names):
            return self.state()
        count = np.array(self.global_step, self._state[GLOBAL_STEP].dtype)
        return self._state | {GLOBAL_STEP: count}

    def saved_state(self) -> Arrays:
        return {name: value for name, value in self.state().items() if name not in self._unsaved}

    def assign(self, values: Mapping[str, Any]) -> None:
        """Sets variables between steps."""
        in_step = any(name in self._first.variables for name in values)
        state = self.state() if in_step else dict(self._state)
        for name, value in values.items():
            if name not in state:
                raise Error(f"assign: {name!r} is no variable. {suggestion(name, state)}")
            if np.shape(value) != state[name].shape:
                raise Error(f"assign: {name!r} needs shape {list(state[name].shape)}.")
            state[name] = np.array(value, state[name].dtype)
        self._state = state
        if GLOBAL_STEP in values:
            self.global_step = int(state[GLOBAL_STEP])
        if in_step:
            self._current = None
            if self._first.mode != ModeKeys.TRAIN:
                self._steps.clear()  # There, a weight is a constant of the program.

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """Reads variables by name, or runs a TensorFlow graph's ops, without taking a step."""
        return self._fetch(fetches, None, feed_dict)

    def _of_graph(self, fetches: Any, named: Mapping[str, Any]) -> list[Any]:
        leaves: list[Any] = []
        map_nested(leaves.append, fetches)
        plain = [isinstance(x, str) and (x in named or x in self._state) for x in leaves]
        return [x for x, is_plain in zip(leaves, plain) if not is_plain and self._access.owns(x)]

    def _fetch(self, fetches: Any, outputs: Mapping[str, Any] | None, feed_dict: Any = None) -> Any:
        if fetches is None:
            return None
        named = named_scalars(outputs or {}) | {GLOBAL_STEP: self.global_step}
        of_graph = self._of_graph(fetches, named)
        values = self._access.run(of_graph, self, outputs, feed_dict) if of_graph else []
        answered = dict(zip(map(id, of_graph), values))

        def value_of(fetch: Any) -> Any:
            if id(fetch) in answered:
                return answered[id(fetch)]
            if outputs and (output := self._first.output_of(fetch)):
                return outputs[output]
            if isinstance(fetch, str) and fetch in named:
                return named[fetch]
            if isinstance(fetch, str) and fetch in self._state:
                return self.state()[fetch]
            if isinstance(fetch, str):
                known = [*named, *self._state]
                raise Error(
                    f"a hook asks for {fetch!r}, which is unknown. {suggestion(fetch, known)}"
                )
            raise Error(
                "a hook asks for a tensor that the step does not give. Keep the tensor in an "
                "attribute of the hook, and fetch it in before_run."
            )

        return map_nested(value_of, fetches)


def begun_hooks(step: Step, hooks: Sequence[Any]) -> list[Any]:
    """The spec's hooks and these, once each has had its turn to add to the model."""
    found = [adopted(hook) for hook in [*step.spec.hooks(step.mode), *hooks]]
    with step.access.building() if found else contextlib.nullcontext():
        for hook in found:
            getattr(hook, "begin", lambda: None)()
    return found


def named_scalars(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """One step's loss, metrics and summaries, under the names that the model gave them."""
    totals = Totals()
    totals.add(outputs, 1)
    summaries = {
        name.removeprefix("summary/"): np.asarray(value).item()
        for name, value in outputs.items()
        if name.startswith("summary/")
    }
    return summaries | totals.results()
