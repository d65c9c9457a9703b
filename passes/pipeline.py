"""The one list of passes. The driver, `waferc-opt` and the tests all take it from here."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.diagnostics import ValidationError
from passes import plugins
from passes.allocate import AllocatePass, OutOfMemory
from passes.balance import BalancePass
from passes.crowding import best_joins, first_groups
from passes.lower import LowerPass
from passes.match import MatchPass
from passes.place import PlacePass
from passes.precision import MixedPrecisionPass
from passes.replicate import ReplicatePass
from passes.routing import RoutePass
from passes.routing.router import OutOfColors
from passes.simplify import SIMPLIFY
from passes.stages import Runner
from passes.streaming.chunks import ChunkPass
from passes.validate import ValidatePass

# These run on each phase of the simplified model.
BACKEND: tuple[ModulePass, ...] = (
    MatchPass(),
    PlacePass(),
    LowerPass(),
    RoutePass(),
    BalancePass(),
    AllocatePass(),
)
PIPELINE: tuple[ModulePass, ...] = (ValidatePass(), *SIMPLIFY, *BACKEND)
# These go between SIMPLIFY and BACKEND where the settings ask for them: see `passes.plan`.
OPTIONAL: tuple[ModulePass, ...] = (MixedPrecisionPass(), ReplicatePass(), ChunkPass())

_MEMORY_STEP, _LEAST_MEMORY = 15, 40
_GENTLE_RETRIES = 3


def installed_plugins() -> tuple[plugins.Plugin, ...]:
    return plugins.discover(dict.fromkeys(step.name for step in (*PIPELINE, *OPTIONAL)))


def with_plugins(passes: Sequence[ModulePass]) -> list[ModulePass]:
    return plugins.inserted(installed_plugins(), passes)


def every_pass() -> list[ModulePass]:
    """All that a compile may run, in order."""
    return with_plugins((ValidatePass(), *SIMPLIFY, *OPTIONAL, *BACKEND))


def run_passes(
    passes: Sequence[ModulePass], module: ModuleOp, runner: Runner | None = None
) -> None:
    runner = runner or Runner()
    for step in passes:
        runner.run(step, module)


def _fewer_buses(
    place: PlacePass, kernels: dict[str, int], error: OutOfColors, gently: bool
) -> PlacePass:
    """Joins a few kernels where the colors ran out, or else a third of them all."""
    joins = best_joins(list(kernels), error.crowded)
    most = len(kernels) - len(joins) if gently and joins else len(kernels) * 2 // 3
    joined = (*place.joined, *(kernels[name] for name in joins))
    return replace(place, most_kernels=most, joined=joined)


def run_backend(
    passes: Sequence[ModulePass], phase: ModuleOp, runner: Runner | None = None
) -> ModuleOp:
    """A compiled copy of a phase. If colors or memory run out, it is placed again knowing that."""
    at, place = next((n, step) for n, step in enumerate(passes) if isinstance(step, PlacePass))
    failure: Exception | None = None
    gentle_retries, runner = _GENTLE_RETRIES, runner or Runner()
    runner.attempt = 0
    while True:
        module, kernels = phase.clone(), {}
        try:
            run_passes([*passes[:at], place], module, runner)
            kernels = first_groups(module)
            run_passes(passes[at + 1 :], module, runner)
            return module
        except OutOfColors as error:
            failure = error
            if len(kernels) == 1:
                raise
            place = _fewer_buses(place, kernels, error, gently=gentle_retries > 0)
            gentle_retries -= 1
        except OutOfMemory as error:
            failure = error
            place = replace(place, memory_percent=place.memory_percent - _MEMORY_STEP)
            if place.memory_percent < _LEAST_MEMORY:
                raise
        except ValidationError as error:
            raise failure or error from None
        runner.attempt += 1
