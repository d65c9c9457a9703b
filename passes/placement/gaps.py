"""Pack kernels into whatever space is free: for damaged fabrics, and where rows do not fit."""

from collections.abc import Iterator

import numpy as np

from passes.placement.fronts import Front
from passes.placement.objective import overlaps
from passes.placement.problem import Placed, Placement, Problem, Rect

# Each step of packing may be undone this many times in all before a packing is given up.
THOROUGH = 1500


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


def pack_gaps(fronts: list[Front], free: np.ndarray, retries: int = 0) -> Placement | None:
    """Fill the fabric outward from the north-west in dependency order, or else largest first."""
    by_size = np.argsort([-front.areas.min() for front in fronts], kind="stable").tolist()
    return _fill(fronts, list(range(len(fronts))), free, 0) or _fill(fronts, by_size, free, retries)


def _fill(
    fronts: list[Front], order: list[int], free: np.ndarray, retries: int
) -> Placement | None:
    placed: list[Placed] = []
    levels = [(free, _options(fronts[order[0]], free))]
    while levels:
        free, options = levels[-1]
        del placed[len(levels) - 1 :]
        option = next(options, None)
        if option is None:
            levels.pop()
            retries -= 1
            if retries < 0:
                return None
            continue
        placed.append(option)
        if len(placed) == len(order):
            return [placed[position] for position in np.argsort(order)]
        free = _carve(free, option.rect)
        levels.append((free, _options(fronts[order[len(placed)]], free)))
    return None


def _options(front: Front, free: np.ndarray) -> Iterator[Placed]:
    """Every shape in the corner of every gap: nearly smallest shapes first, then nearest home."""
    gaps, picks = np.nonzero((front.widths <= free[:, 2:3]) & (front.heights <= free[:, 3:4]))
    x, y, widths, heights = free[gaps, 0], free[gaps, 1], front.widths[picks], front.heights[picks]
    waste = (8 * widths * heights) // front.areas.min()
    reach = np.maximum(x + widths, y + heights)
    for option in np.lexsort((x, y, reach, waste)):
        rect = Rect(int(x[option]), int(y[option]), int(widths[option]), int(heights[option]))
        yield Placed(int(front.shapes[picks[option]]), rect)
