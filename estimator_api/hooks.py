"""Code that runs on the host between steps, with the protocol of TensorFlow's SessionRunHook."""

import contextlib
import inspect
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from estimator_api.loop.messages import log
from frontends.extras import comes_from
from wafer_model.errors import Error


class SessionRunArgs(NamedTuple):
    """Names, or tensors that the hook holds in an attribute; alone, or in lists and dicts."""

    fetches: Any
    # For a TensorFlow step: values for placeholders or other tensors.
    feed_dict: Mapping[Any, Any] | None = None
    options: Any = None


class SessionRunValues(NamedTuple):
    results: Any
    options: None
    run_metadata: None


class SessionRunContext:
    def __init__(self, session: Any, original_args: Any = None) -> None:
        self.session, self.original_args = session, original_args or SessionRunArgs(None)

    @property
    def stop_requested(self) -> bool:
        return self.session.stop_requested

    def request_stop(self) -> None:
        self.session.request_stop()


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
        every_n_iter: int | None = None,
        formatter: Callable[[dict[str, Any]], str] | None = None,
        *,
        every_n_secs: float | None = None,
        at_end: bool = False,
    ) -> None:
        if every_n_iter is not None and every_n_iter < 1:
            raise Error(f"LoggingTensorHook: every_n_iter is {every_n_iter}. Give 1 or more.")
        if every_n_iter and every_n_secs:
            raise Error("LoggingTensorHook: every_n_iter and every_n_secs are both set. Give one.")
        if not isinstance(tensors, Mapping):
            tensors = {getattr(x, "name", x): x for x in tensors}
        self.tensors, self.formatter = tensors, formatter
        self.every_n_iter = every_n_iter or (None if every_n_secs or at_end else 100)
        self.every_n_secs, self.at_end = every_n_secs, at_end
        self.begin()

    def begin(self) -> None:
        self._runs, self._logged_at, self._last = 0, -math.inf, None

    def _due(self) -> bool:
        if self.every_n_secs:
            return time.monotonic() - self._logged_at >= self.every_n_secs
        return bool(self.every_n_iter and self._runs % self.every_n_iter == 0)

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        return SessionRunArgs(self.tensors) if self.at_end or self._due() else None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self._last = run_values.results
        if self._last and self._due():
            self._log(self._last)
        self._runs += 1

    def end(self, session: Any) -> None:
        if self.at_end and self._last:
            self._log(self._last)

    def _log(self, values: dict[str, Any]) -> None:
        self._logged_at = time.monotonic()
        plain = ", ".join(f"{name} = {value}" for name, value in values.items())
        log.info("%s", self.formatter(values) if self.formatter else plain)


class CheckpointSaverHook(SessionRunHook):
    """Saves checkpoints in a folder. In `model_dir`, its interval replaces the config's."""

    def __init__(
        self,
        checkpoint_dir: str | os.PathLike[str],
        save_secs: float | None = None,
        save_steps: int | None = None,
        saver: Any = None,
        checkpoint_basename: str = "model.ckpt",
        scaffold: Any = None,
        listeners: Sequence[Any] | None = None,
        save_graph_def: bool = False,
    ) -> None:
        if (save_secs is None) == (save_steps is None):
            raise Error("CheckpointSaverHook: give exactly one of save_secs and save_steps.")
        if saver is not None or checkpoint_basename != "model.ckpt":
            log.warning(
                "CheckpointSaverHook: saver and checkpoint_basename are not used. Every variable "
                "is saved, as model.ckpt-N.safetensors."
            )
        self.checkpoint_dir, self.listeners = checkpoint_dir, list(listeners or ())
        self.save_secs, self.save_steps = save_secs, save_steps


def adopted(hook: Any) -> Any:
    """TensorFlow's CheckpointSaverHook would write a format that lacks the input's position."""
    if type(hook).__name__ != CheckpointSaverHook.__name__ or not comes_from(hook, "tensorflow"):
        return hook
    secs, steps, name = hook._timer._every_secs, hook._timer._every_steps, hook._save_path
    folder, listeners = hook._checkpoint_dir, hook._listeners
    return CheckpointSaverHook(folder, secs, steps, hook._saver, Path(name).name, None, listeners)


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
    """Everything in the hooks' attributes, and in the closures of their methods and functions."""
    found: list[Any] = []
    map_nested(found.append, [getattr(hook, "__dict__", None) for hook in hooks])
    methods = [member for hook in hooks for member in vars(type(hook)).values()]
    for function in filter(inspect.isfunction, [*found, *methods]):
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is still empty.
                map_nested(found.append, cell.cell_contents)
    return found
