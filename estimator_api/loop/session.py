"""Runs one mode of a model on batch after batch, with its hooks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from estimator_api.capture.steps import GLOBAL_STEP, Arrays, Runner, Step
from estimator_api.hooks import SessionRunContext, SessionRunValues, map_nested
from estimator_api.loop.inputs import Batch
from estimator_api.loop.systems import System
from estimator_api.metrics import Totals
from estimator_api.spec import ModeKeys
from wafer_model.errors import Error
from wafer_model.spelling import suggestion


class Session:
    """Each shape of batch gets a step of its own, and the state moves to the one in use.

    Hooks receive this as their `session`.
    """

    def __init__(
        self,
        capture: Callable[[Batch], Step],
        first: Step,
        state: Arrays,
        system: System,
        hooks: Sequence[Any],
    ) -> None:
        self._capture, self._first, self._system = capture, first, system
        self._state = state
        self._steps: dict[tuple[Any, ...], tuple[Step, Runner]] = {}
        # Holds newer state than `_state`, if set.
        self._current: Runner | None = None
        self._hooks = [*first.spec.hooks(first.mode), *hooks]
        self.spec = first.spec
        self.global_step = int(state[GLOBAL_STEP])
        self.stop_requested = False
        with first.hook_context():
            self._tell_hooks("begin")
        self.runner = self._load(first)
        self._tell_hooks("after_create_session", self, None)

    def _tell_hooks(self, event: str, *arguments: Any) -> list[Any]:
        return [getattr(hook, event, lambda *_: None)(*arguments) for hook in self._hooks]

    def _load(self, step: Step) -> Runner:
        if step.variables != self._first.variables:
            raise Error(
                "model_fn: its variables depend on the batch's shape. Size them by features alone, "
                "or give batches of one shape."
            )
        step.watch(self._hooks)
        runner = self._system.load(step, self._state)
        self._steps[step.batch.signature] = step, runner
        return runner

    def _switch_to(self, batch: Batch) -> tuple[Step, Runner]:
        if batch.signature not in self._steps:
            self._load(self._capture(batch))
        step, runner = self._steps[batch.signature]
        if runner is not self._current:
            self._send(runner, self.state())
            self._current = runner
        return step, runner

    def _send(self, runner: Runner, state: Mapping[str, np.ndarray]) -> None:
        held = runner.get_state()
        runner.set_state({name: state[name].astype(held[name].dtype) for name in held})

    def step(self, batch: Batch) -> dict[str, Any]:
        context = SessionRunContext(self)
        requests = self._tell_hooks("before_run", context)
        step, runner = self._switch_to(batch)
        if batch.ticket:
            outputs = cast(Any, runner).run_delivered(*batch.ticket)
        else:
            outputs = dict(runner.run(step.feeds(batch)))
        if step.mode == ModeKeys.TRAIN:
            self.global_step += 1
        if step.spec.host_call and step.mode != ModeKeys.PREDICT:
            outputs |= self._first.call_host(outputs)
        for hook, request in zip(self._hooks, requests):
            results = self._fetch(getattr(request, "fetches", None), outputs)
            if hasattr(hook, "after_run"):
                hook.after_run(context, SessionRunValues(results, None, None))
        return outputs

    def close(self) -> None:
        self._tell_hooks("end", self)

    def state(self) -> Arrays:
        """All variables, and whatever else the checkpoint held."""
        newer = self._current.get_state() if self._current else {}
        self._state |= {name: np.array(x, self._state[name].dtype) for name, x in newer.items()}
        return dict(self._state)

    def saved_state(self) -> Arrays:
        local = {name for name, variable in self._first.variables.items() if variable.local}
        return {name: value for name, value in self.state().items() if name not in local}

    def assign(self, values: Mapping[str, Any]) -> None:
        """Sets variables between training steps."""
        state = self.state()
        for name, value in values.items():
            if name not in state:
                raise Error(f"assign: {name!r} is no variable. {suggestion(name, state)}")
            if np.shape(value) != state[name].shape:
                raise Error(f"assign: {name!r} needs shape {list(state[name].shape)}.")
            state[name] = np.array(value, state[name].dtype)
        self._state, self._current = state, None

    def run(self, fetches: Any) -> Any:
        """Reads variables by name, without taking a step."""
        return self._fetch(fetches, {})

    def _fetch(self, fetches: Any, outputs: Mapping[str, Any]) -> Any:
        def value_of(fetch: Any) -> Any:
            if (output := self._first.output_of(fetch)) and output in outputs:
                return outputs[output]
            named = named_scalars(outputs) | {GLOBAL_STEP: self.global_step}
            if isinstance(fetch, str) and fetch in named:
                return named[fetch]
            if isinstance(fetch, str) and fetch in self._state:
                return self.state()[fetch]
            if (value := self._first.read(fetch, self.state())) is not None:
                return value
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
