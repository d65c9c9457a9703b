"""Where a step runs: on the host, or on a wafer."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import waferc
from estimator_api.config import CSRunConfig
from estimator_api.messages import log, suggestion
from estimator_api.steps import Arrays, Runner, Step
from wafer_model.errors import Error

_LOCAL_ADDRESSES = ("local", "0.0.0.0")
_SET_BY_THE_ESTIMATOR = {"model", "example_inputs", "dims", "shapes", "cache_dir", "batch"}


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

    def validate(self, step: Step, state: Arrays) -> Any:
        known = inspect.signature(waferc.validate).parameters
        given = {**self.options, **step.compile_options}
        options = {name: value for name, value in given.items() if name in known}
        return waferc.validate(step.module(state), **options)

    def load(
        self, step: Step, state: Arrays, rename: Callable[[str], str] = str
    ) -> "waferc.Program":
        module, size = step.module(state, rename), step.batch.size
        options = {**self.options, **step.compile_options}
        program = waferc.compile(module, cache_dir=self.cache_dir, batch=size, **options)
        verb = "Reused the compile of" if program.cached else "Compiled"
        log.info("%s the %s step for batches of %d, in %s", verb, step.mode, size, self.cache_dir)
        return program


def choose_wafer(config: CSRunConfig, cache_dir: Path) -> LocalWafer:
    address = config.address
    if address and str(address).strip().lower().partition(":")[0] not in _LOCAL_ADDRESSES:
        raise Error(
            f"cs_ip: {address!r} is a remote system, and only the wafer model in this process can "
            'run steps. Give cs_ip "local", or none to run on the host.'
        )
    return LocalWafer(cache_dir, config.compile_options)


def choose_system(config: CSRunConfig, use_cs: bool, cache_dir: Path) -> System:
    return choose_wafer(config, cache_dir) if use_cs and config.address else Host(config.device)
