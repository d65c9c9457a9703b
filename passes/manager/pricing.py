"""Orders partitions by the planner's price, since the largest micro-batch that fits may leave so
little memory that a smaller one is faster."""

import itertools
import math
from collections.abc import Iterator, Sequence

from xdsl.passes import ModulePass

from dialects.diagnostics import ValidationError
from dialects.kernel import PriceAttr, group_ops
from passes.partition.plan import Partition
from passes.pipeline import run_passes
from passes.placement.place import PlacePass

# A smaller micro-batch has to save this share for a still smaller one to be tried.
_LEAST_SAVING = 0.03


def _price(parts: Partition, passes: Sequence[ModulePass]) -> float:
    placing = 1 + next(n for n, step in enumerate(passes) if isinstance(step, PlacePass))
    cycles = 0
    for module in (phase.clone() for phase in parts.modules):
        try:
            run_passes(passes[:placing], module)
        except ValidationError:
            return math.inf
        prices = filter(None, map(PriceAttr.of, group_ops(module).values()))
        cycles += max((price.step for price in prices), default=0)
    return cycles


def cheapest_first(
    offered: Iterator[Partition], passes: Sequence[ModulePass]
) -> Iterator[Partition]:
    """A partition that takes its batch whole is tried as it comes."""
    priced: list[tuple[float, Partition]] = []
    for parts in offered:
        if parts.options.micro_batch == "off" and not priced:
            yield parts
            continue
        best = min((price for price, _ in priced), default=math.inf)
        priced.append((price := _price(parts, passes), parts))
        if price > best * (1 - _LEAST_SAVING):
            break
    fitting = [entry for entry in priced if entry[0] < math.inf] or priced[-1:]
    yield from itertools.chain((x for _, x in sorted(fitting, key=lambda x: x[0])), offered)
