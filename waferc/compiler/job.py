"""All that decides a compile besides the model, and the compile itself."""

import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from passes.manager.stages import EMIT, IMPORT, REPORT, Instrument, Runner, Stage, T
from passes.options import CompileOptions
from passes.partition.plan import Partition
from passes.pipeline import BACKEND
from passes.sizing.verdict import Verdict
from wafer_model.errors import Error
from wafer_model.spelling import suggestion
from wafer_model.target import Target, resolve_target
from waferc.compiler.compilation import Compilation
from waferc.program import Program
from waferc.tools.progress import Update, progress_bar

# Gives a new module each time, which the compile may change.
Source = Callable[[], ModuleOp]
_OBJECTS_A_COLLECTION = 50_000
_MILESTONES = (IMPORT, *(step.name for step in BACKEND), EMIT, REPORT)
_log = logging.getLogger("waferc")


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Each full collection walks all objects of the frameworks, and a compile would cause many."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _OBJECTS_A_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(*before)


class _Progress(Instrument):
    def __init__(self, show: Update, title: str) -> None:
        self._show, self._title, self._done = show, title, 0

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        if stage.name in _MILESTONES:
            self._done = _MILESTONES.index(stage.name)
        self._show(f"{self._title}: {stage}", self._done)
        return proceed()


@dataclass(frozen=True)
class Job(CompileOptions):
    target: Target

    def updated(self, given: Mapping[str, Any]) -> "Job":
        """With the options that a user gave, and perhaps another `target`."""
        for name in sorted(given.keys() - vars(self)):
            raise Error(f"the compiler has no option {name!r}. {suggestion(name, vars(self))}")
        target = resolve_target(given.get("target", self.target))
        job = dataclasses.replace(self, **{**given, "target": target})
        if "half" in given and not job.mixed_format:
            _log.warning(
                "half %s has no effect, because the precision is fp32. Add --precision mixed.",
                job.half,
            )
        return job

    @contextmanager
    def _simplified(
        self, source: Source, instruments: Sequence[Instrument], milestones: int | None, title: str
    ) -> Iterator[Compilation]:
        with progress_bar(milestones) as show, _seldom_collecting():
            runner = Runner([_Progress(show, title), *instruments])
            yield Compilation(runner.stage(IMPORT, None, source), self.target, self, runner)

    def verdicts(
        self, source: Source, instruments: Sequence[Instrument] = ()
    ) -> tuple[Partition, list[Verdict]]:
        with self._simplified(source, instruments, None, "Validating") as compilation:
            return compilation.verdicts()

    def program(
        self,
        source: Source,
        instruments: Sequence[Instrument] = (),
        cache_dir: Path | None = None,
        title: str = "Compiling",
    ) -> Program:
        """`title` heads the progress that a terminal shows."""
        with self._simplified(source, instruments, len(_MILESTONES), title) as compilation:
            return compilation.program(cache_dir)
