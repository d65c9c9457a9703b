"""The training loop: steps, checkpoints, summaries and performance.json."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimator_api.capture.steps import Arrays
from estimator_api.config import RunConfig
from estimator_api.hooks import SessionRunContext, SessionRunHook, SessionRunValues
from estimator_api.loop.inputs import Batch, InputError, InputSource, Position
from estimator_api.loop.messages import log
from estimator_api.loop.session import Session, named_scalars
from estimator_api.sparse import Group, SparsityAlgorithm
from estimator_api.storage import checkpoints
from estimator_api.storage.checkpoints import Checkpoint
from estimator_api.storage.events import EventWriter
from wafer_model.errors import Error
from wafer_model.files import write_atomically

PERFORMANCE_VERSION = 1
SparsifyFn = Callable[[int, Arrays], Mapping[str, Any] | None]
Sparsifier = SparsityAlgorithm | Group | Mapping[str, Any] | Sequence[Any] | SparsifyFn


class NanLossError(Error):
    def __init__(self, step: int, finding: str) -> None:
        self.step = step
        super().__init__(
            f"step {step}: {finding}. Nothing from "
            "this step is saved. Lower the learning rate, or check this batch for bad values."
        )


class SparsifierHook(SessionRunHook):
    """Lets a function replace variables before the first step and after each one."""

    def __init__(self, sparsifier: SparsifyFn) -> None:
        self._sparsifier = sparsifier

    def after_create_session(self, session: Any, coord: Any) -> None:
        if replaced := self._sparsifier(session.global_step, session.state()):
            session.assign(replaced)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self.after_create_session(run_context.session, None)


class Training:
    """One call of `train`."""

    def __init__(
        self, session: Session, config: RunConfig, model_dir: Path, listeners: Sequence[Any]
    ) -> None:
        self._session, self._config, self._folder = session, config, model_dir
        self._listeners = listeners
        self._first_step, self._saved_step = session.global_step, session.global_step
        self._saved_at = time.monotonic()
        self._samples = 0

    def run(self, source: InputSource, batches: Iterator[Batch], last_step: float) -> None:
        session, started = self._session, time.monotonic()
        self._tell_listeners("begin")
        events = EventWriter(self._folder)
        events.restart_at(session.global_step + 1)
        position = source.position
        while session.global_step < last_step and not session.stop_requested:
            if self._checkpoint_due():
                self._save(position)
                continue
            try:
                batch = next(batches, None)
            except InputError:
                self._save(position)
                raise
            if batch is None:
                log.info("The input ended after step %d", session.global_step)
                break
            self._step(batch, events)
            position = source.position
        seconds = time.monotonic() - started
        if session.global_step > self._first_step:
            self._save(position, final=True)
            self._write_performance(seconds)
        self._tell_listeners("end", session, session.global_step)
        session.close()

    def _step(self, batch: Batch, events: EventWriter) -> None:
        outputs = self._session.step(batch)
        step, loss = self._session.global_step, float(outputs["loss"])
        if not math.isfinite(loss):
            raise NanLossError(step, f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}")
        self._samples += batch.size
        if self._every(self._config.save_summary_steps):
            events.scalars(step, named_scalars(outputs))
        if self._every(self._config.log_step_count_steps):
            log.info("step %d: loss %.5g", step, loss)

    def _every(self, interval: int | None) -> bool:
        step = self._session.global_step
        return bool(interval and (step % interval == 0 or step == self._first_step + 1))

    def _checkpoint_due(self) -> bool:
        step, config = self._session.global_step, self._config
        if step == self._saved_step:
            return False
        if config.save_checkpoints_steps is not None:
            return bool(config.save_checkpoints_steps) and step % config.save_checkpoints_steps == 0
        return time.monotonic() - self._saved_at >= (config.save_checkpoints_secs or math.inf)

    def _save(self, position: Position, final: bool = False) -> None:
        session, step = self._session, self._session.global_step
        # A checkpoint that turns out to be the last is written again to say so.
        news = step != self._saved_step
        if not news and not final:
            return
        if news:
            self._tell_listeners("before_save", session, step)
        checkpoint = Checkpoint(session.saved_state(), position, final)
        # A bad gradient shows in the loss only a step later, when a sound checkpoint may be gone.
        for name, value in checkpoint.variables.items():
            if np.isnan(value).any():
                raise NanLossError(step, f"{name!r} holds NaN")
        path = checkpoints.save(self._folder, checkpoint, self._config.keep_checkpoint_max)
        self._saved_step, self._saved_at = step, time.monotonic()
        if news:
            log.info("Saved %s", path)
            session.stop_requested |= any(self._tell_listeners("after_save", session, step))

    def _tell_listeners(self, event: str, *arguments: Any) -> list[Any]:
        return [getattr(each, event, lambda *_: None)(*arguments) for each in self._listeners]

    def _write_performance(self, seconds: float) -> None:
        figures: dict[str, Any] = {
            "version": PERFORMANCE_VERSION,
            "total_samples": self._samples,
            "total_time": seconds,
            "samples_per_sec": self._samples / seconds,
            "note": "total_time and samples_per_sec are the host's clock, not a wafer's speed",
        }
        names = ("est_samples_per_sec", "fabric_cores", "fabric_utilization", "delta_t")
        figures |= dict.fromkeys(names)
        if report := getattr(self._session.runner, "report", None):
            cycles_per_sample = report["cycles_per_step"] / report["batch"]
            estimates = report["samples_per_second"], report["active_pes"], report["utilization"]
            figures |= dict(zip(names, (*estimates, cycles_per_sample)))
        text = json.dumps(figures, indent=2) + "\n"
        write_atomically(self._folder / "performance.json", text.encode())
