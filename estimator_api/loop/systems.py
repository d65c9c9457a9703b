"""Where a step runs: on the host, or on a wafer."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import waferc
from estimator_api.capture.steps import Arrays, Compilable, Runner, Step
from estimator_api.cluster.remote_wafer import RemoteWafer
from estimator_api.config import CSRunConfig
from estimator_api.loop.messages import log
from wafer_model.errors import Error
from wafer_model.server.access import is_in_process
from wafer_model.spelling import suggestion
from waferc.remote import RemoteSystem

_SET_BY_THE_ESTIMATOR = {
    "model", "example_inputs", "dims", "shapes", "bind", "weights", "state", "no_weights",
    "cache_dir", "batch",
}  # fmt: skip


class System(Protocol):
    def load(self, step: Step, state: Arrays) -> Runner: ...


@dataclass(frozen=True)
class Host:
    device: str | None

    def load(self, step: Step, state: Arrays) -> Runner:
        return step.host_runner(state, self.device)


@dataclass(frozen=True)
class LocalWafer:
    """A wafer model in this process."""

    cache_dir: Path
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        known = inspect.signature(waferc.compile).parameters.keys() - _SET_BY_THE_ESTIMATOR
        for name in self.options.keys() - known:
            raise Error(
                f"cs_config: the compiler has no option {name!r}. {suggestion(name, sorted(known))}"
            )

    def validate(self, step: Compilable, state: Arrays) -> Any:
        options = {**self.options, **step.compile_options}
        return waferc.validate(step.module(state), **options)

    def load(
        self, step: Compilable, state: Arrays, rename: Callable[[str], str] = str
    ) -> "waferc.Program":
        module, size = step.module(state, rename), step.batch.size
        options = {**self.options, **step.compile_options}
        program = waferc.compile(module, cache_dir=self.cache_dir, batch=size, **options)
        verb = "Reused the compile of" if program.cached else "Compiled"
        log.info("%s the %s step for batches of %d, in %s", verb, step.mode, size, self.cache_dir)
        return program


def choose_wafer(config: CSRunConfig, cache_dir: Path) -> LocalWafer:
    """What compiles for the fabric of the config's system."""
    if is_in_process(config.address):
        return LocalWafer(cache_dir, config.compile_options)
    return _compiler_for(waferc.connect(str(config.address)), config, cache_dir)


def choose_system(config: CSRunConfig, use_cs: bool, cache_dir: Path) -> System:
    if not (use_cs and config.address):
        return Host(config.device)
    if is_in_process(config.address):
        return LocalWafer(cache_dir, config.compile_options)
    remote = waferc.connect(str(config.address))
    return RemoteWafer(remote, _compiler_for(remote, config, cache_dir).load)


def _compiler_for(remote: RemoteSystem, config: CSRunConfig, cache_dir: Path) -> LocalWafer:
    options = config.compile_options
    return LocalWafer(cache_dir, options | {"target": remote.agreed_target(options.get("target"))})
