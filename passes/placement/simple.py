"""The simple placer: find the tightest time limits that pack, then relax them while that pays."""

from functools import cache, cached_property

import numpy as np

from passes.placement.fronts import Front, ShapeList
from passes.placement.gaps import free_space, pack_gaps
from passes.placement.limits import Ladder
from passes.placement.objective import cost, overlaps
from passes.placement.problem import Placement, Problem
from passes.placement.rows import pack_rows

# Shapes this much larger than a kernel's smallest are used only when nothing else packs.
_LEAN = 1.25
# Up to this many kernels, rows leave enough unused that packing into gaps is worth its time.
_FEW = 24
# Limits closer than this ratio are not told apart.
_RESOLUTION = 1.004


class SimplePlacer:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.free = free_space(problem)
        distinct = {id(kernel): kernel for kernel in problem.kernels}
        shape_lists = {key: ShapeList(kernel, self.free) for key, kernel in distinct.items()}
        self.shape_lists = [shape_lists[id(kernel)] for kernel in problem.kernels]

    @cached_property
    def ladder(self) -> Ladder:
        return Ladder(self.problem, self.shape_lists)

    def place(self) -> Placement | None:
        if not all(shape_list.shapes.size for shape_list in self.shape_lists):
            return None
        problem, ladder = self.problem, self.ladder

        @cache
        def packed(rung: int) -> Placement | None:
            return self.pack(ladder.limits(rung))

        low = high = ladder.rung(problem.time_floor)
        if packed(low) is None:
            high = ladder.last
            if packed(high) is None:
                return self.pack(ladder.limits(high), thorough=True)
            while high - low > 1 and ladder.times[high] > _RESOLUTION * ladder.times[low]:
                middle = (low + high) // 2
                low, high = (middle, high) if packed(middle) is None else (low, middle)

        def total(rung: int) -> float:
            return cost(problem, found).total if (found := packed(rung)) else np.inf

        best = rung = high
        while rung < ladder.last:
            rung = max(ladder.rung(1.2 * ladder.times[rung]), rung + 1)
            if problem.time_weight * ladder.times[rung] >= total(best):
                break
            best = min(best, rung, key=total)
        allowed = total(best) * (1 + problem.thrift)
        spare = (
            problem.thrift * total(best) / problem.time_weight if problem.time_weight else np.inf
        )
        thrifty = ladder.rung(max(ladder.times[best], problem.time_floor) + spare)
        return packed(thrifty if total(thrifty) <= allowed else best)

    def fronts(self, limits: np.ndarray) -> list[Front]:
        front_of = cache(ShapeList.front)
        return [
            front_of(shape_list, limit)
            for shape_list, limit in zip(self.shape_lists, limits.tolist())
        ]

    def pack(self, limits: np.ndarray, thorough: bool = False) -> Placement | None:
        problem = self.problem
        fronts = self.fronts(limits)
        if sum(int(front.areas.min()) for front in fronts) > problem.width * problem.height:
            return None
        lean = [front.only(front.areas <= _LEAN * front.areas.min()) for front in fronts]
        for choice in (lean, fronts):
            placement = pack_rows(choice, problem.width, problem.height)
            if placement and not self._hits_damage(placement):
                return placement
        if thorough or problem.blocked or len(fronts) <= _FEW:
            return pack_gaps(fronts, self.free, thorough)
        return None

    def _hits_damage(self, placement: Placement) -> bool:
        rects = np.array([placed.rect for placed in placement])
        return any(overlaps(rects, region).any() for region in self.problem.blocked)
