"""All that decides a compile besides the model, and the compile itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from passes.manager.stages import EMIT, IMPORT, REPORT, Instrument, Runner, Stage, T
from passes.partition.plan import Plan
from passes.pipeline import BACKEND
from passes.placement.place import PlacePass
from passes.sizing.verdict import Verdict
from wafer_model.target import Target
from waferc.compiler.compilation import Compilation
from waferc.compiler.settings import Settings, checked_settings
from waferc.program import Program
from waferc.tools.progress import Update, progress_bar

# Gives a new module each time, which the compile may change.
Source = Callable[[], ModuleOp]
_MILESTONES = (IMPORT, *(step.name for step in BACKEND), EMIT, REPORT)


class _Progress(Instrument):
    def __init__(self, show: Update) -> None:
        self._show, self._done = show, 0

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        if stage.name in _MILESTONES:
            self._done = _MILESTONES.index(stage.name)
        self._show(stage.name, self._done)
        return proceed()


@dataclass(frozen=True)
class Job:
    """The keywords of `waferc.compile`."""

    target: Target
    mode: str = "auto"
    precision: str = "fp32"
    half: str = "fp16"
    replicas: int | str = 1
    allow_host: bool = False
    batch: int | None = None
    effort: int = PlacePass.effort
    seed: int = 0

    @property
    def settings(self) -> Settings:
        return checked_settings(
            self.mode, self.precision, self.half, self.replicas, self.allow_host, self.batch
        )

    @contextmanager
    def _simplified(
        self, source: Source, instruments: Sequence[Instrument], milestones: int | None
    ) -> Iterator[Compilation]:
        settings = self.settings
        with progress_bar(milestones) as show:
            runner = Runner([_Progress(show), *instruments])
            yield Compilation(runner.stage(IMPORT, None, source), self.target, settings, runner)

    def verdicts(
        self, source: Source, instruments: Sequence[Instrument] = ()
    ) -> tuple[Plan, list[Verdict]]:
        with self._simplified(source, instruments, None) as compilation:
            return compilation.verdicts()

    def program(
        self, source: Source, instruments: Sequence[Instrument] = (), cache_dir: Path | None = None
    ) -> Program:
        with self._simplified(source, instruments, len(_MILESTONES)) as compilation:
            return compilation.program(PlacePass(effort=self.effort, seed=self.seed), cache_dir)
