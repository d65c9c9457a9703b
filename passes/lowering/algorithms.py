"""Turns chains into trees or rings, where that saves most and while colors last."""

from collections import Counter
from dataclasses import replace

from wafer_model import costs
from wafer_model.program.collectives import Pattern, group_size, patterns
from wafer_model.program.instructions import Exchange, Recv
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import AXES, Axis
from wafer_model.target import Target

# A tree or a ring must save this share of a chain's time, and its routes this share of a step.
_LEAST_GAIN, _LEAST_SHARE = 0.1, 0.01
# For a second bus to a partner, and for lanes that only pass by.
_COLORS_KEPT = 2
_Routes = frozenset[tuple[Axis, Pattern]]


def _routes(step: Exchange) -> _Routes:
    return frozenset((step.axis, pattern) for pattern in patterns(step))


def _colors(routes: _Routes) -> int:
    return sum(2 - pattern.second_color_only for _, pattern in routes)


def _faster(kernel: Kernel, step: Exchange, target: Target) -> tuple[float, Exchange]:
    chain = costs.collective_cost(target, kernel, step)
    turns = max(kernel.by_name[name].turns for name in (step.source, step.buffer))
    whole_line = step.length == kernel.grid.length(step.axis) and not turns
    names = [name for name in costs.algorithms(chain.kind) if name != "tree" or whole_line]
    cycles = {name: float(chain._replace(algorithm=name).cycles) for name in names}
    best = min(names, key=cycles.__getitem__)
    possible = best != "tree" or group_size(step.length) < step.length
    if possible and cycles[best] < (1 - _LEAST_GAIN) * cycles["chain"]:
        return (cycles["chain"] - cycles[best]) * (turns or 1), replace(step, algorithm=best)
    return 0, step


def with_algorithms(kernel: Kernel, target: Target, partners: int, alone: bool) -> Kernel:
    """`partners` is the number of kernels that it sends to, plus those that it hears."""
    exchanges = {i: step for i, step in enumerate(kernel.program) if isinstance(step, Exchange)}
    faster = {i: _faster(kernel, step, target) for i, step in exchanges.items() if not step.token}
    used: _Routes = frozenset().union(*map(_routes, exchanges.values()))
    gains: Counter[_Routes] = Counter()
    # A gain counts for one turn of a repeat only. Counted for all, it would buy routes with the
    # colors that a streamed kernel's shared buses need, which makes Llama-3-8B 40 times slower.
    for gain, step in faster.values():
        gains[_routes(step) - used] += round(gain)
    receives = [step for step in kernel.program if isinstance(step, Recv)]
    legs = frozenset(
        (axis, Pattern("merge", kernel.grid.length(axis))) for axis in AXES if receives
    )
    # A bus to the host or to itself turns its corners over the kernel, and so takes two colors.
    own = any(step.own for step in receives)
    buses = 2 * partners - own if alone else _COLORS_KEPT + partners + own
    room = target.colors - buses
    least = _LEAST_SHARE * costs.local_cycles(target, kernel)
    for routes, gain in gains.most_common():
        used |= routes if gain > least and _colors(used | routes | legs) <= room else frozenset()
    chosen = {i: step for i, (_, step) in faster.items() if _routes(step) <= used}
    program = (chosen.get(index, step) for index, step in enumerate(kernel.program))
    return kernel.with_contents(kernel.buffers, program)
