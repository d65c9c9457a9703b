"""Runs the model after every stage of a compile, and names the first stage that breaks it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.diagnostics import ValidationError
from dialects.kernel import ExecutionOp
from passes.analysis.validate import model_problems
from passes.manager.stages import IMPORT, PLAN, Instrument, Stage, T
from passes.partition.plan import Partition
from passes.partition.precision import MixedPrecisionPass
from wafer_model import isa
from wafer_model.artifact.contents import Port
from wafer_model.errors import Error, Fault, ShapeError
from wafer_model.loader.phase import LoadedPhase
from wafer_model.runtime.feeds import to_wafer_dtype
from wafer_model.runtime.store import CODE, OVERLAYS
from waferc.compiler.compilation import model_interface
from waferc.compiler.job import Job, Source
from waferc.compiler.reproducer import summary
from waferc.debug.arithmetic import Arithmetic, Arrays, Executable, Outcome, Tensor, Tensors, Work
from waferc.debug.blame import Trace, op_at_hand, wrong_op
from waferc.debug.comparison import Noisy, compare
from waferc.debug.meanings import HalfFlows, HalfProducts, InTiles, InXla, executable
from waferc.debug.programs import Programs, WholeStep
from waferc.debug.subject import subject_of
from waferc.debug.trials import Trial, feeds_for, holds_nan, trials_for
from waferc.program import ENGINES, Program

Kind = Literal["changes the result", "crashes", "leaves illegal IR"]
# The tiles engine takes some 10 microseconds for each instruction on each PE.
_MOST_TILES = 1_000_000
_CAVEATS = {
    "match": "its groups take effect in lower",
    "place": "its tilings take effect in lower",
    "lower": "whole tensors; single tiles run on the tiles engine",
    "route": "along the traced routes",
    "balance": "leads are proved free of deadlock; one step cannot show them",
    "allocate": "addresses are proved apart; no engine reads them",
}


@dataclass(frozen=True)
class Finding:
    """`stage` is a pass's name, and `where` says which of its runs. `op` may be empty."""

    stage: str
    where: str
    kind: Kind
    detail: str
    op: str = ""
    layer: str = ""

    def __str__(self) -> str:
        return f"{self.where} {self.kind}{f' at {self.op}' if self.op else ''}: {self.detail}"


@dataclass
class Bisection:
    """`stages` pairs each stage that passed with what was found there."""

    finding: Finding | None = None
    stages: list[tuple[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        return str(self.finding or f"None of {len(self.stages)} stages changes the result.")


class _Ended(BaseException):
    """Not an Exception, so that the compile's retries let it through."""

    def __init__(self, finding: Finding | None) -> None:
        self.finding = finding


class _Run(NamedTuple):
    """Something that has been executed, and its outcome on each trial."""

    step: Executable
    trials: Sequence[Trial]
    outcomes: Sequence[Outcome]
    arithmetic: Arithmetic

    @classmethod
    def of(cls, step: Executable, trials: Sequence[Trial], arithmetic: Arithmetic) -> "_Run":
        return cls(step, trials, [trial.run(step, arithmetic) for trial in trials], arithmetic)


def _end(name: str, where: object, kind: Kind, detail: str, work: Work | None) -> _Ended:
    named = re.search(r"(?:from|kernel|group) '(.*?)'", detail) if kind != "crashes" else None
    layer = work.layer if work else named[1] if named else ""
    return _Ended(Finding(name, str(where), kind, detail, str(work or ""), layer))


@contextmanager
def _crashes(name: str, where: object) -> Iterator[None]:
    """Other Errors are refusals, which the compile may recover from."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error | MemoryError) and not isinstance(error, Fault | ShapeError):
            raise
        raise _end(name, where, "crashes", summary(error), op_at_hand(error)) from None


@contextmanager
def _illegal(stage: Stage) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        detail = str(error) if isinstance(error, Error) else summary(error)
        raise _end(stage.name, stage, "leaves illegal IR", detail, None) from None


class _Judge(Instrument):
    """Compares what each stage leaves with what it was given."""

    def __init__(
        self,
        job: Job,
        feeds: Mapping[str, Any] | None,
        expected: Mapping[str, Any] | None,
        passed: Callable[[str, str], None],
        last: str,
    ) -> None:
        self._job, self._feeds, self._expected = job, feeds, expected
        self._passed, self._last = passed, last
        self.trials: list[Trial] = []
        self._phase_trials: list[list[Trial]] = []
        # The latest stage's module, and its run.
        self._latest: tuple[ModuleOp, _Run] | None = None

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        before = self._before(stage, stage.module) if stage.module else None
        with _crashes(stage.name, stage):
            result = proceed()
        if isinstance(result, ModuleOp):
            self._imported(stage, result)
        elif before and stage.module:
            with _illegal(stage):
                step = self._executable(stage, stage.module, result)
                after = _Run.of(step, before.trials, Arithmetic())
            self.judge(stage.name, stage, self._meant(stage, before, after), after)
            self._latest = (stage.module, after) if stage.step else None
        if stage.label == self._last:
            raise _Ended(None)
        return result

    def _imported(self, stage: Stage, module: ModuleOp) -> None:
        if problems := model_problems(module, self._job.allow_host):
            raise ValidationError(problems)
        with _illegal(stage):
            step = executable(module, IMPORT)
        with _crashes(IMPORT, stage):
            self.trials = trials_for(module, feeds_for(module, self._feeds, self._job.seed))
            self._latest = module, (run := _Run.of(step, self.trials, Arithmetic()))
        if self._expected is not None:
            self._check_expected(run, self._expected)
        warning = "; its NaNs can hide a fault" if holds_nan(run.outcomes[0]) else ""
        verdict = "the reference" if self._expected is None else "gives the expected outputs"
        self._passed(IMPORT, verdict + warning)

    def _check_expected(self, run: _Run, expected: Mapping[str, Any]) -> None:
        own, trial = run.outcomes[0], self.trials[0]
        given = Outcome(dict(own.outputs), own.state)
        for name, value in expected.items():
            if name not in own.outputs:
                raise Error(f"{name!r} is not an output. Expect some of {list(own.outputs)}.")
            spec, declared = isa.spec_of_array(own.outputs[name].array), np.asarray(value).dtype
            port = Port(name, spec.shape, spec.dtype, declared.name)
            given.outputs[name] = Tensor(to_wafer_dtype(np.asarray(value), port, "expected output"))

        def rerun(seed: int, sign: int) -> Outcome:
            return trial.run(run.step, Noisy(run.arithmetic, seed, sign))

        if difference := compare(own, given, trial.start, rerun).difference:
            raise _end(
                IMPORT, IMPORT, "changes the result", f"the expected {difference.text}", None
            )

    def _before(self, stage: Stage, module: ModuleOp) -> _Run:
        if self._latest and self._latest[0] is module:
            return self._latest[1]
        is_phase = any(isinstance(op, ExecutionOp) for op in module.ops)
        trials = self._phase_trials[stage.phase] if is_phase else self.trials
        return _Run.of(executable(module, ""), trials, Arithmetic())

    def _executable(self, stage: Stage, module: ModuleOp, result: object) -> Executable:
        if isinstance(result, LoadedPhase):
            return Programs.of(result)
        if not isinstance(result, Partition):
            return executable(module, stage.name)
        phases = [executable(phase, PLAN) for phase in result.modules]
        interface, self._phase_trials = model_interface(module, result), [[] for _ in phases]

        def tapped(trial: Trial, number: int) -> Executable:
            def run(arithmetic: Arithmetic, inputs: Tensors, state: Arrays) -> Outcome:
                ops = result.modules[number].ops
                names = {
                    CODE,
                    OVERLAYS,
                    *(op.record.name for op in ops if isinstance(op, nn.InputOp)),
                }
                feeds = {name: x.array for name, x in inputs.items() if name in names}
                self._phase_trials[number].append(trial._replace(feeds=feeds))
                return phases[number](arithmetic, inputs, state)

            return run

        # The later stages see one phase at a time, so they need what each is fed.
        for trial in self.trials:
            taps = [tapped(trial, number) for number in range(len(phases))]
            trial.run(WholeStep(interface, result.stored, taps), Arithmetic())
        return WholeStep(interface, result.stored, phases)

    def _meant(self, stage: Stage, before: _Run, after: _Run) -> _Run:
        """Two stages are meant to change the result, by rounding to 16 bits."""
        if isinstance(stage.step, MixedPrecisionPass):
            return _Run.of(before.step, before.trials, HalfProducts(stage.step))
        lowers = isinstance(after.step, Programs) and not isinstance(before.step, Programs)
        if lowers and self._job.mixed_format:
            return _Run.of(before.step, before.trials, HalfFlows())
        return before

    def judge(self, name: str, where: object, trusted: _Run, judged: _Run) -> None:
        gap = 0.0
        for trial, expected, found in zip(trusted.trials, trusted.outcomes, judged.outcomes):

            def rerun(seed: int, sign: int, trial: Trial = trial) -> Outcome:
                return trial.run(trusted.step, Noisy(trusted.arithmetic, seed, sign))

            difference, forgiven = compare(expected, found, trial.start, rerun)
            if difference:
                work = difference.pick and _blamed(trusted, judged, trial, difference.pick)
                later = " in the second step" if trial.state else ""
                raise _end(name, where, "changes the result", difference.text + later, work)
            gap = max(gap, forgiven)
        verdict = f"same within rounding ({gap:.0e})" if gap else "same"
        self._passed(str(where), f"{verdict}; {_CAVEATS[name]}" if name in _CAVEATS else verdict)


def _blamed(
    trusted: _Run, judged: _Run, trial: Trial, pick: Callable[[Outcome], Tensor]
) -> Work | None:
    first, second = Trace(trusted.arithmetic), Trace(judged.arithmetic)
    wanted, outcome = trial.run(trusted.step, first), trial.run(judged.step, second)
    # An engine whose ops are all right by themselves is at fault as a whole.
    if judged.step is trusted.step and not compare(wanted, outcome, {}, lambda *_: wanted)[0]:
        return None
    return wrong_op(first, second, outcome, pick)


def _on_engine(program: Program, engine: str, trial: Trial) -> Outcome:
    program.set_state(trial.start)
    held = {port.name: isa.DTYPES[port.dtype] for port in program.outputs}
    outputs = program.run(trial.feeds, engine)
    # The others are checks, and a run ends in an error unless they are all false.
    checks = {port.name: Tensor(np.array(False)) for port in program.whole_step().interface.outputs}
    return Outcome(
        checks | {name: Tensor(x.astype(held[name])) for name, x in outputs.items()},
        {name: [Tensor(x)] for name, x in program.get_state().items()},
    )


def _tile_count(program: Program) -> int:
    kernels = (kernel for loaded in program.phases for kernel in loaded.kernels)
    return sum(k.width * k.height * sum(map(k.times, range(len(k.program)))) for k in kernels)


def bisect_job(
    job: Job,
    source: Source,
    feeds: Mapping[str, Any] | None,
    *,
    expected: Mapping[str, Any] | None = None,
    engines: Sequence[str] | None = None,
    show: Callable[[str, str], None] | None = None,
    last: str = "",
) -> Bisection:
    """Looks no further than the stage whose label is `last`."""
    if unknown := [engine for engine in engines or () if engine not in ENGINES]:
        raise Error(f"engine {unknown[0]!r} is unknown. Use {', '.join(ENGINES)}.")
    bisection = Bisection()

    def passed(stage: str, verdict: str) -> None:
        bisection.stages.append((stage, verdict))
        if show:
            show(stage, verdict)

    judge = _Judge(job, feeds, expected, passed, last)
    try:
        with _crashes("driver", "the driver"):
            program = job.program(source, [judge])
        trusted = _Run.of(program.whole_step(), judge.trials, Arithmetic())
        for engine in ("fast", "tiles") if engines is None else engines:
            name = f"{engine} engine"
            if engines is None and engine == "tiles" and _tile_count(program) > _MOST_TILES:
                if show:
                    show(name, "not run, for it is slow on so many PEs; add --engine tiles")
                continue
            with _crashes(name, f"the {name}"):
                outcomes = [_on_engine(program, engine, trial) for trial in judge.trials]
            alone = InXla() if engine == "fast" else InTiles()
            judge.judge(name, name, trusted, _Run(trusted.step, judge.trials, outcomes, alone))
    except _Ended as ended:
        bisection.finding = ended.finding
    return bisection


def bisect(
    model: Any,
    feeds: Mapping[str, Any] | None = None,
    *,
    expected: Mapping[str, Any] | None = None,
    engines: Sequence[str] | None = None,
    show: Callable[[str, str], None] | None = None,
    **options: Any,
) -> Bisection:
    """Compiles with `options`, the keywords of `waferc.compile`, and tries every stage on `feeds`.

    Without feeds, a snapshot's own are used, or else random ones. `expected` outputs judge the
    import too. `show` is told of each stage that passes, as it does.
    """
    job, source, saved = subject_of(model, options, feeds)
    feeds = (saved or None) if feeds is None else feeds
    return bisect_job(job, source, feeds, expected=expected, engines=engines, show=show)
