"""The one list of passes. The driver, `waferc-opt` and the tests all take it from here."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from passes.analysis.validate import ValidatePass
from passes.lowering.allocate import AllocatePass
from passes.lowering.balance import BalancePass
from passes.lowering.lower import LowerPass
from passes.manager import plugins
from passes.manager.stages import Runner
from passes.match import MatchPass
from passes.partition.flat_stacks import FlattenStacksPass
from passes.partition.heads import SeparateHeadsPass
from passes.partition.large_tensors import ChunkLargePass
from passes.partition.long_axes import BlockAxesPass
from passes.partition.micro_batches import MicroBatchPass
from passes.partition.precision import MixedPrecisionPass
from passes.partition.repeats.recompute import RecomputePass
from passes.partition.repeats.roll import RollPass
from passes.partition.replicas import ReplicatePass
from passes.partition.streaming.chunks import ChunkPass
from passes.partition.unroll import UnrollPass
from passes.placement.place import PlacePass
from passes.routing import RoutePass
from passes.simplify import DECODING, SIMPLIFY
from passes.simplify.cache_writes import WriteCachesInPlace
from passes.simplify.caches import NarrowCaches
from passes.simplify.positions import RecomputePositions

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
# These come between SIMPLIFY and BACKEND, where the settings or a decoding step ask for them.
OPTIONAL: tuple[ModulePass, ...] = (
    *dict.fromkeys(step for step in DECODING if step not in SIMPLIFY),
    NarrowCaches(),
    RollPass(),
    RecomputePass(),
    UnrollPass(),
    WriteCachesInPlace(),
    RecomputePositions(),
    SeparateHeadsPass(),
    FlattenStacksPass(),
    MicroBatchPass(),
    ChunkLargePass(),
    MixedPrecisionPass(),
    ReplicatePass(),
    BlockAxesPass(),
    ChunkPass(),
)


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
