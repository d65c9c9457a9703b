"""The one list of passes. The driver, `waferc-opt` and the tests all take it from here."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.diagnostics import ValidationError
from dialects.fabric import RectangleOp
from passes.allocate import AllocatePass, OutOfMemory
from passes.balance import BalancePass
from passes.lower import LowerPass
from passes.match import MatchPass
from passes.place import PlacePass
from passes.precision import MixedPrecisionPass
from passes.replicate import ReplicatePass
from passes.routing import RoutePass
from passes.routing.router import OutOfColors
from passes.simplify import SIMPLIFY
from passes.streaming.chunks import ChunkPass
from passes.validate import ValidatePass
from wafer_model.program import HOST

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

Observer = Callable[[ModulePass], None]
_MEMORY_STEP, _LEAST_MEMORY = 15, 40


def run_passes(
    passes: Sequence[ModulePass], module: ModuleOp, observer: Observer | None = None
) -> None:
    context = Context()
    for step in passes:
        if observer:
            observer(step)
        step.apply(context, module)


def run_backend(
    passes: Sequence[ModulePass], phase: ModuleOp, observer: Observer | None = None
) -> ModuleOp:
    """A compiled copy of a phase. If colors or memory run out, it is placed again knowing that."""
    place = next(step for step in passes if isinstance(step, PlacePass))
    failure: Exception | None = None
    while True:
        module = phase.clone()
        try:
            run_passes([place if isinstance(p, PlacePass) else p for p in passes], module, observer)
            return module
        except OutOfColors as error:
            failure = error
            kernels = sum(
                isinstance(op, RectangleOp) and op.record.kind != HOST for op in module.ops
            )
            place = replace(place, most_kernels=kernels * 2 // 3)
            if kernels == 1:
                raise
        except OutOfMemory as error:
            failure = error
            place = replace(place, memory_percent=place.memory_percent - _MEMORY_STEP)
            if place.memory_percent < _LEAST_MEMORY:
                raise
        except ValidationError as error:
            raise failure or error from None
