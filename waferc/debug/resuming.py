"""Stops a compile after a stage, and takes it up again.

The compile's own control flow runs again on resuming, so later retries and fallbacks go as they
would have. Only the passes that led to the saved IR are skipped.
"""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from passes.manager.stages import IMPORT, PLAN, Instrument, Stage, T
from passes.placement.place import PlacePass
from wafer_model.errors import Error
from wafer_model.target import WSE2
from waferc.compiler.advice import Wanted, add_advice, parse_advice
from waferc.compiler.job import Job, Source
from waferc.compiler.reproducer import leaving_reproducer
from waferc.compiler.snapshot import (
    IR,
    PLACED,
    SIMPLIFIED,
    Done,
    Snapshot,
    check_writable,
    read_snapshot,
    write_snapshot,
)
from waferc.debug.dumps import modules_after
from waferc.debug.selection import Selection
from waferc.debug.subject import subject_of
from waferc.program import Program

_log = logging.getLogger("waferc")


class _Stopped(BaseException):
    """Not an Exception, so that no handler on the way out takes it for a failure."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot


class _Stop(Instrument):
    def __init__(self, wanted: str, job: Job, earliest: int) -> None:
        self._wanted, self._job, self._earliest = Selection(wanted), job, earliest
        # Each stage so far, and the module that it made or changed.
        self._history: list[tuple[str, ModuleOp | None]] = []
        self._placed: ModuleOp | None = None

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        self._history.append((stage.name, None))
        result = proceed()
        module = next(iter(modules_after(stage, result)), None)
        self._history[-1] = (stage.name, module)
        if module and stage in self._wanted and stage.number >= self._earliest:
            raise _Stopped(self._snapshot(module))
        if module and isinstance(stage.step, PlacePass):
            self._placed = module.clone()
        return result

    def _snapshot(self, module: ModuleOp) -> Snapshot:
        model, last = self._history[0][1], len(self._history) - 1
        assert model is not None
        modules, stages = {IR: module}, []
        simplified = max(n for n, (_, made) in enumerate(self._history) if made is model)
        for number, (name, made) in enumerate(self._history):
            file = IR if number == last else SIMPLIFIED if number == simplified else ""
            # A retry after a failed routing reads the placement.
            if not file and made is module and name == PlacePass.name and self._placed:
                file, modules[PLACED] = PLACED, self._placed
            stages.append(Done(name, name != PLAN and (made is model or made is module), file))
        if module is not model:
            modules[SIMPLIFIED] = model
        return Snapshot(self._job, modules, tuple(stages))


class _Resume(Instrument):
    def __init__(self, snapshot: Snapshot, path: Path) -> None:
        self._snapshot, self._path = snapshot, path
        self._restored: ModuleOp | None = None

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        stages = self._snapshot.stages
        if stage.number >= len(stages):
            return self._go_on(stage, proceed)
        if (done := stages[stage.number]).name != stage.name:
            raise Error(
                f"{self._path}: stage {stage.number} was {done.name} and is now {stage.name}, so "
                "the passes, plugins or settings have changed. Make the snapshot again."
            )
        # The import's result is the saved model, but it is news only if no pass has changed it.
        if stage.name == IMPORT:
            return proceed() if len(stages) == 1 else cast(T, self._snapshot.model().clone())
        result = cast(T, None) if done.skipped else proceed()
        if done.ir:
            self._restored = module = modules_after(stage, result)[0]
            module.body.erase_block(0, safe_erase=False)
            self._snapshot.modules[done.ir].clone().body.move_blocks(module.body)
        return result

    def _go_on(self, stage: Stage, proceed: Callable[[], T]) -> T:
        try:
            return proceed()
        except Error:
            if stage.module is self._restored and SIMPLIFIED in self._snapshot.modules:
                _log.warning("%s gave up on %s. A retry starts without its edits.", stage, IR)
            raise


class SaveModel(Instrument):
    """Saves the first model that is imported, such as an estimator's training step.

    An instrument does not see the compile's settings, so the snapshot has the default ones.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._saved = Path(path), False

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        result = proceed()
        if isinstance(result, ModuleOp) and not self._saved:
            write_snapshot(Snapshot(Job(WSE2), {IR: result}), self._path)
            self._saved = True
        return result


def _run_until(
    stage: str, path: Path, job: Job, source: Source, others: Sequence[Instrument], earliest: int
) -> None:
    stop = _Stop(stage, job, earliest)
    check_writable(path)
    try:
        job.program(source, [stop, *others])
    except _Stopped as stopped:
        write_snapshot(stopped.snapshot, path)
        return
    raise Error(
        f"the compile ended without running {stage}. --time-passes lists the stages that it runs."
    )


def stop_after(
    stage: str,
    model: Any,
    output: str | os.PathLike[str],
    *,
    instruments: Sequence[Instrument] = (),
    **options: Any,
) -> None:
    """Compiles until `stage` is through, and saves a snapshot. `options` are as for `compile`."""
    job, source, _ = subject_of(model, options)
    with leaving_reproducer(job, source):
        _run_until(stage, Path(output), job, source, instruments, 0)


def resume(
    snapshot: str | os.PathLike[str], instruments: Sequence[Instrument] = (), advice: Wanted = False
) -> Program:
    """Finishes the compile. An internal error is raised as it is, for this is its replay."""
    found = read_snapshot(Path(snapshot))
    resuming = [_Resume(found, Path(snapshot)), *instruments]
    program = found.job.program(found.model().clone, resuming)
    add_advice(program, found.job, found.model().clone, parse_advice(advice))
    return program


def advance(
    snapshot: str | os.PathLike[str],
    stage: str,
    output: str | os.PathLike[str],
    instruments: Sequence[Instrument] = (),
) -> None:
    """Resumes, and stops again after a later stage."""
    found = read_snapshot(Path(snapshot))
    resuming = [_Resume(found, Path(snapshot)), *instruments]
    _run_until(stage, Path(output), found.job, found.model().clone, resuming, len(found.stages))
