"""The placer's entry point."""

from passes.placement.problem import Placed, Placement, Problem
from passes.placement.simple import SimplePlacer

DEFAULT_EFFORT = 1
# Loading the search takes longer than a whole compile of a model with this few kernels.
_SMALL = 24


def solve(problem: Problem, effort: int = DEFAULT_EFFORT, seed: int = 0) -> Placement | None:
    """A shape and a rectangle for every kernel, or None if they do not fit.

    Effort 0 is the simple placer. Each further unit buys the same amount of search, except that
    effort 1 leaves small problems to the simple placer.
    """
    if not problem.kernels:
        return []
    simple = SimplePlacer(problem)
    placement = simple.place()
    if placement is None:
        return None
    if effort > 1 or (effort == 1 and len(problem.kernels) > _SMALL):
        from passes.placement.search.race import improve

        placement = improve(simple, placement, effort, seed)
    return placement if problem.blocked else _towards_home(placement)


def _towards_home(placement: Placement) -> Placement:
    """Shift the block into the north-west corner, mirrored so that it starts nearest to there."""
    rects = [rect for _, rect in placement]
    xs = _from_zero([rect.x for rect in rects], [rect.width for rect in rects])
    ys = _from_zero([rect.y for rect in rects], [rect.height for rect in rects])
    return [Placed(p.shape, p.rect._replace(x=x, y=y)) for p, x, y in zip(placement, xs, ys)]


def _from_zero(starts: list[int], sizes: list[int]) -> list[int]:
    ends = [start + size for start, size in zip(starts, sizes)]
    low, high = min(starts), max(ends)
    if starts[0] - low <= high - ends[0]:
        return [start - low for start in starts]
    return [high - end for end in ends]
