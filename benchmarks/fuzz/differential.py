"""All that must hold of one trial's compile and its steps."""

import dataclasses
import tempfile
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

import waferc
from benchmarks.fuzz.cases import Arrays, Case
from benchmarks.fuzz.trials import Trial
from passes.manager.stages import Instrument, Stage
from passes.partition.repeats.recompute import RecomputePass
from passes.partition.repeats.roll import RollPass
from wafer_model.program.instructions import Loop, Repeat, Wait

T = TypeVar("T")
_ROUNDING = 1e-4
_NO_ROOM = {"memory": "bytes are available", "colors": "Use a target with more colors"}
# What a model itself may rule out, on any fabric, with the setting that asked for it.
_NOT_FOR_THIS_MODEL = {
    "wafers": (" wafers: ",),
    "micro_batch": ("so the batch cannot be split",),
}
_PIPELINED_STEPS = 3


class Outcome(NamedTuple):
    """`lacked` is memory or colors, if the model was refused. It ran without the `declined`
    settings, and its program and steps had these `features`."""

    lacked: str = ""
    message: str = ""
    declined: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()


class _Stages(Instrument):
    def __init__(self) -> None:
        self.names: set[str] = set()

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        self.names.add(stage.name)
        return proceed()


def _features(trial: Trial, program: waferc.Program, stages: set[str]) -> frozenset[str]:
    report, step = program.report, trial.case.steps[0]
    kernels = [kernel for loaded in program.phases for kernel in loaded.kernels]
    kinds = {type(instruction) for kernel in kernels for instruction in kernel.program}
    found = {
        "loops over chunks": Loop in kinds,
        "the model's loops": Repeat in kinds,
        "overlap": Wait in kinds,
        "several kernels": len(report["kernels"]) > 1,
        "wse3": program.target.name == "wse3",
        "damage": program.target.unusable,
        "streaming": program.streams,
        "mixed precision": report["half"],
        "replicas": report["replicas"] > 1,
        "a chain of wafers": report["wafers"] > 1 and not program.streams,
        "a shared batch": report["wafers"] > 1 and program.streams,
        "state": step.state,
        "micro-batches": report["micro_batch"],
        "chunked tensors": report["chunk"] == "on",
        "rolled blocks": RollPass.name in stages,
        "recomputation": RecomputePass.name in stages,
        "host ops": "allow_host" in trial.settings,
        "NaN or infinities": not all(np.isfinite(x).all() for x in step.feeds.values()),
    }
    engines = (f"the {engine} engine" for engine in trial.engines)
    return frozenset((*(name for name, has in found.items() if has), *engines))


def _compare(found: Arrays, expected: Arrays, case: Case, place: str) -> None:
    assert found.keys() == expected.keys(), f"{place}: has {list(found)}, not {list(expected)}"
    for name, wanted in expected.items():
        slack = _ROUNDING * np.abs(wanted).max() if name in case.rounded else 0
        np.testing.assert_allclose(
            found[name], wanted, 0, slack, err_msg=f"{place}: {name}", strict=True
        )


def _take_steps(trial: Trial, program: waferc.Program) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for engine, (feeds, outputs, state) in zip(trial.engines, trial.case.steps):
            # Only steps that follow one another closely fill a pipeline's spare buffers.
            if engine == "cycle" and not state:
                found = program.simulate(feeds, _PIPELINED_STEPS).outputs
            else:
                found = program.run(feeds, engine)
            _compare(found, outputs, trial.case, engine)
            # A state that nothing reads or changes is left out of the program.
            held = program.get_state()
            _compare(held, {name: state[name] for name in held}, trial.case, f"{engine}'s state")
            if trial.reloads and engine == trial.engines[0]:
                program.save(folder)
                program = waferc.load(folder)


def _validation(trial: Trial) -> waferc.Validation | None:
    try:
        return waferc.validate(trial.module, trial.target, **trial.settings)
    except waferc.Error:
        return None


def _refusal(trial: Trial, error: waferc.Error) -> Outcome:
    message, validation = str(error), _validation(trial)
    assert not (validation and validation.certain), f"validation said it fits, but: {error}"
    for name, causes in _NOT_FOR_THIS_MODEL.items():
        if name in trial.settings and any(cause in message for cause in causes):
            rest = {key: x for key, x in trial.settings.items() if key != name}
            outcome = check(dataclasses.replace(trial, settings=rest))
            return outcome._replace(declined=(name, *outcome.declined))
    for lacked, cause in _NO_ROOM.items():
        if cause in message and not isinstance(error, waferc.Fault):
            return Outcome(lacked, message)
    raise error


def check(trial: Trial) -> Outcome:
    """Raises if anything is amiss."""
    stages, options = _Stages(), trial.settings | trial.search
    try:
        program = waferc.compile(trial.module, trial.target, instruments=[stages], **options)
    except waferc.Error as error:
        return _refusal(trial, error)
    assert not trial.validates or _validation(trial), "validation refused a model that compiles"
    program.verify()
    _take_steps(trial, program)
    return Outcome(features=_features(trial, program, stages.names))
