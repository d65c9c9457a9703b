"""Runs the backend on a phase, and places it again while colors or memory run out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.diagnostics import ValidationError
from dialects.kernel import Price, PriceAttr, group_ops
from passes.analysis.graph import read_graph, steps_overlap
from passes.lowering.allocate import OutOfMemory
from passes.lowering.lower import LowerPass
from passes.manager.stages import Runner
from passes.pipeline import run_passes
from passes.placement.place import PlacePass
from passes.routing.crowding import best_joins, first_groups
from passes.routing.router import OutOfColors

_MEMORY_STEP, _LEAST_MEMORY = 10, 40
_GENTLE_RETRIES = 3


def _fewer_buses(
    place: PlacePass, kernels: dict[str, int], error: OutOfColors, gently: bool
) -> PlacePass:
    """Joins a few kernels where the colors ran out, or else a third of them all."""
    joins = best_joins(list(kernels), error.crowded)
    most = len(kernels) - len(joins) if gently and joins else len(kernels) * 2 // 3
    joined = (*place.joined, *(kernels[name] for name in joins))
    return replace(place, most_kernels=most, joined=joined)


class Compiled(NamedTuple):
    """A phase's final IR, and for each of its groups the kernel's name and the planner's price."""

    module: ModuleOp
    prices: list[tuple[str, Price]]


def _prices(placed: ModuleOp) -> list[tuple[str, Price]]:
    found: list[tuple[str, Price]] = []
    for group in group_ops(placed).values():
        found.append(
            (group.kernel or "", PriceAttr.of(group) or (found[-1][1] if found else Price(0, 0)))
        )
    return found


def run_backend(
    passes: Sequence[ModulePass], phase: ModuleOp, runner: Runner | None = None
) -> Compiled:
    """A compiled copy of a phase. If colors or memory run out, it is placed again knowing that."""
    at, place = next((n, step) for n, step in enumerate(passes) if isinstance(step, PlacePass))
    failure: Exception | None = None
    gentle_retries, runner = _GENTLE_RETRIES, runner or Runner()
    runner.attempt, serial = 0, not steps_overlap(read_graph(phase))
    while True:
        module, kernels = phase.clone(), {}
        try:
            run_passes([*passes[:at], place], module, runner)
            kernels, prices = first_groups(module), _prices(module)
            rest = [
                LowerPass(place.saves_colors) if isinstance(x, LowerPass) else x
                for x in passes[at + 1 :]
            ]
            run_passes(rest, module, runner)
            return Compiled(module, prices)
        except OutOfColors as error:
            failure = error
            if len(kernels) == 1 and place.saves_colors:
                raise
            # Kernels that take turns are as large as their code allows, so joins come last there.
            if len(kernels) == 1 or (not place.saves_colors and (serial or gentle_retries < 1)):
                place = replace(place, saves_colors=True)
            else:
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
