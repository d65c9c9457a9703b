"""Code that runs on the host between steps, with the protocol of TensorFlow's SessionRunHook."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from estimator_api.loop.messages import log
from wafer_model.errors import Error


class SessionRunArgs(NamedTuple):
    """Names, or tensors that the hook holds in an attribute; alone, or in lists and dicts."""

    fetches: Any


class SessionRunValues(NamedTuple):
    results: Any
    options: None
    run_metadata: None


class SessionRunContext:
    def __init__(self, session: Any) -> None:
        self.session = session

    @property
    def stop_requested(self) -> bool:
        return self.session.stop_requested

    def request_stop(self) -> None:
        self.session.stop_requested = True


class SessionRunHook:
    def begin(self) -> None:
        """Before the step is compiled."""

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Before the first step; `session.run(names)` reads variables."""

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Says what to fetch from the coming step."""

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Receives what `before_run` asked for. Variables have their values after the step."""

    def end(self, session: Any) -> None:
        """After the last step."""


class CheckpointSaverListener:
    def begin(self) -> None:
        """Before the first step."""

    def before_save(self, session: Any, global_step_value: int) -> None:
        """Before a checkpoint is written."""

    def after_save(self, session: Any, global_step_value: int) -> bool | None:
        """After a checkpoint is on disk. True stops the training."""

    def end(self, session: Any, global_step_value: int) -> None:
        """After the last checkpoint."""


class LoggingTensorHook(SessionRunHook):
    def __init__(
        self,
        tensors: Mapping[str, Any] | Sequence[str],
        every_n_iter: int = 100,
        formatter: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        if every_n_iter < 1:
            raise Error(f"LoggingTensorHook: every_n_iter is {every_n_iter}. Give 1 or more.")
        self.tensors = tensors if isinstance(tensors, Mapping) else {name: name for name in tensors}
        self.every_n_iter, self.formatter = every_n_iter, formatter
        self._runs = 0

    def begin(self) -> None:
        self._runs = 0

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        return SessionRunArgs(self.tensors) if self._runs % self.every_n_iter == 0 else None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self._runs += 1
        if values := run_values.results:
            plain = ", ".join(f"{name} = {value}" for name, value in values.items())
            log.info("%s", self.formatter(values) if self.formatter else plain)


class StopAtStepHook(SessionRunHook):
    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        if (num_steps is None) == (last_step is None):
            raise Error("StopAtStepHook: give exactly one of num_steps and last_step.")
        self._num_steps, self._last_step = num_steps, last_step or 0

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._num_steps is not None:
            self._last_step = session.global_step + self._num_steps
        session.stop_requested |= session.global_step >= self._last_step

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if run_context.session.global_step >= self._last_step:
            run_context.request_stop()


def map_nested(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_nested(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_nested(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return None if tree is None else function(tree)


def held_by(hooks: Sequence[Any]) -> list[Any]:
    """Everything in the hooks' attributes. A compiled step can give only what it knew to keep."""
    found: list[Any] = []
    map_nested(found.append, [getattr(hook, "__dict__", None) for hook in hooks])
    return found
