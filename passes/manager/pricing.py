"""Orders partitions by the planner's price, since the largest micro-batch that fits may leave so
little memory that a smaller one is faster."""

import itertools
import math
from collections.abc import Iterator, Sequence

from xdsl.passes import ModulePass

from dialects.diagnostics import ValidationError
from dialects.kernel import PriceAttr, group_ops
from passes.options import CompileOptions
from passes.partition.fitting import is_roomy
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


class Pricer:
    """Places each partition of one model at most once."""

    def __init__(self, passes: Sequence[ModulePass]) -> None:
        self._passes, self._prices = passes, dict[CompileOptions, float]()

    def price(self, parts: Partition) -> float:
        if parts.options not in self._prices:
            self._prices[parts.options] = _price(parts, self._passes)
        return self._prices[parts.options]

    def cheapest_first(self, offered: Iterator[Partition]) -> Iterator[Partition]:
        """A partition that takes its batch whole, or has memory to spare, is tried as it comes."""
        priced: list[Partition] = []
        for parts in offered:
            if not priced and (parts.options.micro_batch == "off" or is_roomy(parts)):
                yield parts
                continue
            best = min(map(self.price, priced), default=math.inf)
            priced.append(parts)
            price = self.price(parts)
            if price > best * (1 - _LEAST_SAVING) or (price < math.inf and is_roomy(parts)):
                break
        fitting = [parts for parts in priced if self.price(parts) < math.inf] or priced[-1:]
        yield from itertools.chain(sorted(fitting, key=self.price), offered)
