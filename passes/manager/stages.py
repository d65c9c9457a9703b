"""The one hook. Every stage of a compile runs through a Runner, inside its instruments."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

T = TypeVar("T")
# The stages that are not passes. They give a module, a Plan, a LoadedPhase and a Program.
IMPORT, PLAN, EMIT, REPORT = "import", "plan", "emit", "report"


class Stage(NamedTuple):
    """One run of a pass, or of a stage that is not one.

    `number` counts the stages before it, and `run` is 1 the first time that this name runs. `way`,
    `phase` and `attempt` tell those runs apart. A pass changes `module` in place.
    """

    number: int
    name: str
    run: int
    module: ModuleOp | None
    step: ModulePass | None
    way: str
    phase: int
    attempt: int

    @property
    def label(self) -> str:
        return self.name if self.run == 1 else f"{self.name}#{self.run}"

    def __str__(self) -> str:
        where = [self.way] * bool(self.way) + [f"phase {self.phase}"] * bool(self.phase)
        where += [f"attempt {self.attempt + 1}"] * bool(self.attempt)
        return f"{self.label} ({', '.join(where)})" if where else self.label


class Instrument:
    """Watches a compile. The first of several instruments is the outermost."""

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        """Calls `proceed`, which runs the stage, and returns what that gives."""
        return proceed()


class Runner:
    def __init__(self, instruments: Sequence[Instrument] = ()) -> None:
        self._instruments, self._runs = instruments, Counter[str]()
        self.way, self.phase, self.attempt = "", 0, 0

    def stage(
        self,
        name: str,
        module: ModuleOp | None,
        work: Callable[[], T],
        step: ModulePass | None = None,
    ) -> T:
        number = self._runs.total()
        self._runs[name] += 1
        where = self.way, self.phase, self.attempt
        stage = Stage(number, name, self._runs[name], module, step, *where)
        for instrument in reversed(self._instruments):
            work = functools.partial(instrument.around, stage, work)
        return work()

    def run(self, step: ModulePass, module: ModuleOp) -> None:
        self.stage(step.name, module, lambda: step.apply(Context(), module), step)
