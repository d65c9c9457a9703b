"""The training loop: steps, checkpoints, summaries and performance.json."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from estimator_api.capture.steps import Arrays
from estimator_api.config import RunConfig
from estimator_api.hooks import (
    CheckpointSaverHook,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from estimator_api.loop.inputs import Batch, InputSource, Position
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
    def __init__(self, step: int, finding: str, batch: Batch | None = None) -> None:
        self.step = step
        remedy = _suspect(batch) or "Lower the learning rate, or check this batch for bad values."
        super().__init__(f"step {step}: {finding}. Nothing from this step is saved. {remedy}")


def _suspect(batch: Batch | None) -> str | None:
    for name, array in batch.feeds.items() if batch else ():
        if array.dtype.kind == "f" and np.isnan(array).any():
            return f"The batch's {name} holds NaN. Mend it in input_fn."
        if array.dtype.kind == "i" and array.size and array.min() < 0:
            return (
                f"The batch's {name} holds {array.min()}: as a class or an index, that gives NaN. "
                "Replace such padding by 0 and mask its loss, or else lower the learning rate."
            )
    return None


@dataclass
class _Saver:
    """A folder, how often a checkpoint goes there, and who is told."""

    folder: Path
    steps: int | None
    secs: float | None
    listeners: Sequence[Any]
    saved_step: int
    saved_at: float = field(default_factory=time.monotonic)

    def due(self, step: int) -> bool:
        if step == self.saved_step:
            return False
        if self.steps is not None:
            return bool(self.steps) and step % self.steps == 0
        return time.monotonic() - self.saved_at >= (self.secs or math.inf)

    def tell(self, event: str, *arguments: Any) -> list[Any]:
        return [getattr(each, event, lambda *_: None)(*arguments) for each in self.listeners]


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
        self._first_step = step = session.global_step
        steps, secs = config.save_checkpoints_steps, config.save_checkpoints_secs
        self._savers = [own := _Saver(model_dir, steps, secs, listeners, step)]
        for hook in session.hooks:
            if not isinstance(hook, CheckpointSaverHook):
                continue
            folder = Path(hook.checkpoint_dir).expanduser()
            saver = _Saver(folder, hook.save_steps, hook.save_secs, hook.listeners, step)
            if folder.resolve() == model_dir.resolve():
                self._savers[0] = own = replace(saver, listeners=[*own.listeners, *hook.listeners])
            else:
                self._savers.append(saver)
        self._samples = 0
        # Where the input stands after each count of batches: the last one, and the one under way.
        self._positions: dict[int, Position] = {}

    def run(self, source: InputSource, batches: Iterator[Batch], last_step: float) -> None:
        session, started = self._session, time.monotonic()
        for saver in self._savers:
            saver.tell("begin")
        with session.interrupts.active():
            try:
                self._take_steps(source, batches, last_step)
                seconds = time.monotonic() - started
                if session.batches_run and not self._every(self._config.log_step_count_steps):
                    self._log_loss()
                for saver in self._savers if session.batches_run else ():
                    self._save(saver, final=True)
            except NanLossError:
                raise
            except BaseException:
                self._rescue()
                raise
        if session.batches_run:
            self._write_performance(seconds)
        for saver in self._savers:
            saver.tell("end", session, session.global_step)
        session.close()

    def _take_steps(self, source: InputSource, batches: Iterator[Batch], last_step: float) -> None:
        session, events = self._session, EventWriter(self._folder)
        events.restart_at(session.global_step + 1)
        while session.global_step < last_step and not session.stop_requested:
            if due := [saver for saver in self._savers if saver.due(session.global_step)]:
                self._save(due[0])
                continue
            batch = next(batches, None)
            if batch is None:
                log.info("The input ended after step %d", session.global_step)
                break
            self._positions.pop(session.batches_run - 1, None)
            self._positions[session.batches_run + 1] = source.position
            self._step(batch, events)

    def _step(self, batch: Batch, events: EventWriter) -> None:
        before = self._session.global_step
        outputs = self._session.step(batch)
        step = self._session.global_step
        self._checked_loss()
        self._samples += batch.size
        if step > before and self._every(self._config.save_summary_steps):
            events.scalars(step, named_scalars(outputs))
        if step > before and self._every(self._config.log_step_count_steps):
            self._log_loss()

    def _log_loss(self) -> None:
        log.info("step %d: loss %.5g", self._session.global_step, self._checked_loss())

    def _checked_loss(self) -> float:
        session = self._session
        if not math.isfinite(loss := float(session.last_outputs["loss"])):
            finding = f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}"
            raise NanLossError(session.global_step, finding, session.last_batch)
        return loss

    def _every(self, interval: int | None) -> bool:
        step = self._session.global_step
        return bool(interval and (step % interval == 0 or step == self._first_step + 1))

    def _rescue(self) -> None:
        """Keeps the steps taken before a failure or an interrupt, which stays the error to show."""
        session, saver = self._session, self._savers[0]
        if session.global_step == saver.saved_step or not session.batches_run:
            return
        try:
            if not session.sound:
                raise Error("the step under way was cut short")
            with session.interrupts.held():
                self._checked_loss()
                path = self._write(saver, final=False)
            log.warning("Stopped after step %d, which is saved as %s", session.global_step, path)
        except Error as error:
            log.warning("The steps after %d are not saved: %s", saver.saved_step, error)

    def _save(self, saver: _Saver, final: bool = False) -> None:
        session, step = self._session, self._session.global_step
        # A checkpoint that turns out to be the last is written again to say so.
        news = step != saver.saved_step
        if news:
            saver.tell("before_save", session, step)
        with session.interrupts.held():
            path = self._write(saver, final)
        if news:
            log.info("Saved %s", path)
            session.stop_requested |= any(saver.tell("after_save", session, step))

    def _write(self, saver: _Saver, final: bool) -> Path:
        session, step = self._session, self._session.global_step
        position = self._positions.get(session.batches_run, Position())
        checkpoint = Checkpoint(session.saved_state(), position, final)
        # A bad gradient shows in the loss only a step later, when a sound checkpoint may be gone.
        for name, value in checkpoint.variables.items():
            if np.isnan(value).any():
                raise NanLossError(step, f"{name!r} holds NaN")
        kept = self._config.keep_checkpoint_max, self._config.keep_checkpoint_every_n_hours
        path = checkpoints.save(saver.folder, checkpoint, *kept)
        saver.saved_step, saver.saved_at = step, time.monotonic()
        return path

    def _write_performance(self, seconds: float) -> None:
        figures: dict[str, Any] = {
            "version": PERFORMANCE_VERSION,
            "total_samples": self._samples,
            "total_time": seconds,
            "samples_per_sec": self._samples / seconds,
            "note": "total_time and samples_per_sec are the host's clock, not a wafer's speed",
        }
        names = ("est_samples_per_sec", "fabric_cores", "fabric_utilization", "delta_t")
        names += ("efficiency", "latency_cycles")
        figures |= dict.fromkeys(names)
        if report := getattr(self._session.runner, "report", None):
            cycles_per_sample = report["cycles_per_step"] / report["batch"]
            estimates = report["samples_per_second"], report["active_pes"], report["utilization"]
            added = report.get("efficiency"), report["first_step_cycles"]
            figures |= dict(zip(names, (*estimates, cycles_per_sample, *added)))
        text = json.dumps(figures, indent=2) + "\n"
        write_atomically(self._folder / "performance.json", text.encode())
