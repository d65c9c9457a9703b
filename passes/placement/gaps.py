"""Pack kernels into whatever space is free: for damaged fabrics, and where rows do not fit."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from passes.placement.fronts import Front
from passes.placement.objective import overlaps
from passes.placement.problem import Placed, Placement, Problem, Rect

# A thorough packing may undo this many steps. The jigsaw is hopeless beyond this many kernels.
_RETRIES = 400
_JIGSAW = 40

_Step = tuple[int, Placed]
_Chooser = Callable[[dict[int, Placed], np.ndarray], Iterator[_Step]]


def free_space(problem: Problem) -> np.ndarray:
    """The fabric's largest free rectangles, as rows (x, y, width, height). They may overlap."""
    free = np.array([[0, 0, problem.width, problem.height]], np.int64)
    for region in problem.blocked:
        free = _carve(free, region)
    return free


def _carve(free: np.ndarray, used: Rect) -> np.ndarray:
    hit = overlaps(free, used)
    right, bottom = used.x + used.width, used.y + used.height
    pieces = {
        piece
        for x, y, width, height in free[hit].tolist()
        for piece in (
            (x, y, used.x - x, height),
            (right, y, x + width - right, height),
            (x, y, width, used.y - y),
            (x, bottom, width, y + height - bottom),
        )
        if piece[2] > 0 and piece[3] > 0
    }
    new = np.array(sorted(pieces), np.int64).reshape(-1, 4)
    both = np.concatenate((free[~hit], new))
    starts_inside = both[:, :2] <= new[:, None, :2]
    ends_inside = both[:, :2] + both[:, 2:] >= (new[:, :2] + new[:, 2:])[:, None]
    holders = (starts_inside & ends_inside).all(axis=2).sum(axis=1)
    return np.concatenate((free[~hit], new[holders == 1]))


def pack_gaps(fronts: list[Front], free: np.ndarray, thorough: bool = False) -> Placement | None:
    """Fill the fabric outward from the north-west in dependency order, or else largest first.

    To be thorough, also undo steps, and try every kernel in each corner as one does in a jigsaw.
    """
    by_size = np.argsort([-front.areas.min() for front in fronts], kind="stable").tolist()

    def in_order(order: Sequence[int]) -> _Chooser:
        return lambda placed, free: _anywhere(order[len(placed)], fronts, free)

    def jigsaw(placed: dict[int, Placed], free: np.ndarray) -> Iterator[_Step]:
        return _in_first_corner([k for k in by_size if k not in placed], fronts, free)

    count = len(fronts)
    return (
        _fill(count, in_order(range(count)), free, 0)
        or _fill(count, in_order(by_size), free, _RETRIES if thorough else 0)
        or (_fill(count, jigsaw, free, _RETRIES) if thorough and count <= _JIGSAW else None)
    )


def _fill(count: int, choose: _Chooser, free: np.ndarray, retries: int) -> Placement | None:
    placed: dict[int, Placed] = {}
    levels = [(free, choose(placed, free))]
    while True:
        free, steps = levels[-1]
        if (step := next(steps, None)) is None:
            if not placed or (retries := retries - 1) < 0:
                return None
            levels.pop()
            placed.popitem()
            continue
        placed[step[0]] = step[1]
        if len(placed) == count:
            return [placed[kernel] for kernel in range(count)]
        free = _carve(free, step[1].rect)
        levels.append((free, choose(placed, free)))


def _fitting(front: Front, free: np.ndarray) -> np.ndarray:
    """Which shapes (columns) fit which gaps (rows)."""
    return (front.widths <= free[:, 2:3]) & (front.heights <= free[:, 3:4])


def _anywhere(kernel: int, fronts: list[Front], free: np.ndarray) -> Iterator[_Step]:
    """Every shape in the corner of every gap: nearly smallest shapes first, then nearest home."""
    front = fronts[kernel]
    gaps, picks = np.nonzero(_fitting(front, free))
    x, y, widths, heights = free[gaps, 0], free[gaps, 1], front.widths[picks], front.heights[picks]
    waste = (8 * widths * heights) // front.areas.min()
    reach = np.maximum(x + widths, y + heights)
    for option in np.lexsort((x, y, reach, waste)):
        rect = Rect(int(x[option]), int(y[option]), int(widths[option]), int(heights[option]))
        yield kernel, Placed(int(front.shapes[picks[option]]), rect)


def _in_first_corner(kernels: list[int], fronts: list[Front], free: np.ndarray) -> Iterator[_Step]:
    """Each size that fits the first corner, in reading order, that any of them fits."""
    fits = [_fitting(fronts[kernel], free) for kernel in kernels]
    if not all(fit.any() for fit in fits):
        return
    usable = np.any([fit.any(axis=1) for fit in fits], axis=0)
    if sum(fronts[kernel].areas.min() for kernel in kernels) > _covered(free[usable]):
        return
    y, x = min(free[usable][:, 1::-1].tolist())
    here = (free[:, 0] == x) & (free[:, 1] == y)
    tried = set()
    for kernel, fit in zip(kernels, fits):
        front = fronts[kernel]
        if (sizes := front.widths.tobytes() + front.heights.tobytes()) not in tried:
            tried.add(sizes)
            front = front.only(np.flatnonzero(fit[here].any(axis=0)))
            for pick in np.argsort(front.areas, kind="stable"):
                rect = Rect(x, y, int(front.widths[pick]), int(front.heights[pick]))
                yield kernel, Placed(int(front.shapes[pick]), rect)


def _covered(rects: np.ndarray) -> int:
    """The area of a union of rectangles."""
    starts, ends = rects[:, :2], rects[:, :2] + rects[:, 2:]
    inside, lengths = [], []
    for axis in (0, 1):
        lines = np.sort(np.concatenate((starts[:, axis], ends[:, axis])))
        inside.append((starts[:, axis, None] <= lines[:-1]) & (lines[:-1] < ends[:, axis, None]))
        lengths.append(np.diff(lines))
    return int(lengths[0] @ (inside[0].T @ inside[1]) @ lengths[1])
