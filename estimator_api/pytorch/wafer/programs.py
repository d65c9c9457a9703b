"""The programs of one executor: it finds or compiles the one for each call, and runs it."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import waferc
from estimator_api.capture.steps import Arrays, Compilable
from estimator_api.cluster.remote_wafer import RemoteWafer
from estimator_api.loop.interrupts import Interrupts
from estimator_api.loop.messages import log
from estimator_api.loop.systems import choose_wafer
from estimator_api.pytorch import amp
from estimator_api.pytorch.context import Backend
from estimator_api.pytorch.wafer import watch
from estimator_api.pytorch.wafer.arguments import Call
from estimator_api.pytorch.wafer.loaded import LoadedStep
from frontends.torch.tensors import to_numpy
from wafer_model.server.access import is_in_process

_MOST_KEPT = 16
_TRACES_BEFORE_A_WARNING = 8


class Programs:
    def __init__(self, backend: Backend, options: Mapping[str, Any]) -> None:
        """The backend's own options win over `options`."""
        self._backend, config = backend, backend.config
        self._wafer = choose_wafer(config, backend.compile_dir or backend.artifact_dir)
        self._options = {**options, **self._wafer.options}
        self._remote = None
        if backend.is_e2e_execution and not is_in_process(config.address):
            self._remote = RemoteWafer(waferc.connect(str(config.address)), self._compile)
        self._steps: list[LoadedStep] = []
        self._traces: collections.Counter[str] = collections.Counter()
        self._interrupts = Interrupts()

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = Call(function, args, kwargs)
        # An argument may be state that the wafer holds, and then reading it brings the state back.
        feeds = {name: to_numpy(x) for name, x in call.inputs.items() if not x.is_meta}
        step = self._find(call) or self._load(call)
        if not self._backend.is_e2e_execution:
            return step.recording.result(step.blanks())
        feeds |= {name: to_numpy(x) for name, x in step.recording.feeds().items()}
        with self._interrupts.active(), self._interrupts.held():
            result = step.recording.finish(call, step.run(feeds))
        if step.recording.once:
            self._drop(step)
        return result

    def _find(self, call: Call) -> LoadedStep | None:
        for step in reversed(self._steps):
            if step.call.key == call.key and step.recording.is_current():
                if not (changed := step.outdated()):
                    return step
                self._backend.varying.update(changed)
                self._drop(step)
        return None

    def _drop(self, step: LoadedStep) -> None:
        watch.end()
        self._steps.remove(step)
        if self._remote:
            step.runner.unload()

    def _load(self, call: Call) -> LoadedStep:
        watch.end()
        self._traces[call.title] += 1
        if self._traces[call.title] == _TRACES_BEFORE_A_WARNING:
            log.warning(
                "%s is traced again and again. Pass what changes from step to step as tensors of "
                "one shape.",
                call.title,
            )
        if len(self._steps) == _MOST_KEPT:
            self._drop(self._steps[0])
        step = LoadedStep(self._backend, call, amp.compile_options() | self._options)
        if self._backend.validate_only:
            self._backend.programs[step.mode] = verdict = self._wafer.validate(step, {})
            log.info("%s: %s", step.mode, verdict)
        else:
            step.runner = (self._remote.load if self._remote else self._compile)(step, {})
        self._steps.append(step)
        return step

    def _compile(self, step: Compilable, state: Arrays) -> "waferc.Program":
        program = self._backend.programs[step.mode] = self._wafer.load(step, state)
        if self._wafer.cache_dir != (folder := self._backend.artifact_dir):
            program.save(folder / f"{step.mode}_{self._traces[step.mode]}")
        return program

    def close(self) -> None:
        """Leaves the newest values in the script's tensors, and frees a system's wafer."""
        try:
            watch.end()
        finally:
            if self._remote:
                self._remote.close()
