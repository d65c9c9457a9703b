"""The one list of passes. The driver, `waferc-opt` and the tests all take it from here."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from passes import plugins
from passes.allocate import AllocatePass
from passes.balance import BalancePass
from passes.lower import LowerPass
from passes.match import MatchPass
from passes.place import PlacePass
from passes.precision import MixedPrecisionPass
from passes.replicate import ReplicatePass
from passes.routing import RoutePass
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
