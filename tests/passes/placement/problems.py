"""Problems for the placer's tests, and a legality check that shares no code with it."""

import numpy as np

from passes.placement import Edge, Problem, Rect, Shapes


def shapes(*rows, keys=None):
    """From rows of (width, height, time)."""
    keys = None if keys is None else np.array(keys)
    return Shapes(*(np.array(column) for column in zip(*rows)), keys, keys)


def divisible(work, longest=200, latency=1):
    """Work that spreads over any rectangle, at a price in latency for its sides."""
    sides = np.unique(np.geomspace(1, longest, 30).astype(int))
    widths, heights = (grid.ravel() for grid in np.meshgrid(sides, sides))
    return Shapes(
        widths, heights, np.ceil(work / (widths * heights)) + latency * (widths + heights)
    )


def chain(count):
    return tuple(Edge(index, index + 1) for index in range(count - 1))


def random_problem(seed):
    random = np.random.default_rng(seed)
    width, height = random.integers(1, 60, 2).tolist()
    count = int(random.integers(1, 2 + min(width * height // 12, 40)))
    kernels = []
    for _ in range(count):
        widths, heights = random.integers(1, 12, (2, int(random.integers(1, 40))))
        if random.random() < 0.9:
            widths[0], heights[0] = random.integers(1, 3, 2)
        times = np.ceil(random.uniform(0, 500) / (widths * heights))
        keys = [random.integers(-1, 3, (len(times), 2)) for _ in range(2)]
        kernels.append(Shapes(widths, heights, times, *(keys if random.random() < 0.8 else ())))
    edges = [
        Edge(*random.integers(count, size=2).tolist(), random.uniform(0, 3))
        for _ in range(random.integers(2 * count))
    ]
    blocked = [
        Rect(*random.integers(-1, (width, height)).tolist(), *random.integers(1, 9, 2).tolist())
        for _ in range(random.choice([0, 0, 1, 3, 10]))
    ]
    return Problem(
        width,
        height,
        tuple(kernels),
        tuple(edges),
        time="max" if random.random() < 0.5 else "sum",
        time_floor=random.choice([0, 0, 50]),
        time_weight=random.choice([0, 1, 1, 1]),
        wire_weight=random.choice([0, 0.1, 5]),
        adapter_weight=random.choice([0, 3]),
        blocked=tuple(blocked),
        thrift=random.choice([0, 0.03]),
    )


def assert_legal(problem, placement):
    used = np.zeros((problem.height, problem.width), bool)
    for x, y, width, height in problem.blocked:
        used[max(y, 0) : y + height, max(x, 0) : x + width] = True
    for kernel, (shape, (x, y, width, height)) in zip(problem.kernels, placement, strict=True):
        assert (width, height) == (kernel.widths[shape], kernel.heights[shape])
        assert x >= 0 and y >= 0
        cells = used[y : y + height, x : x + width]
        assert cells.shape == (height, width) and not cells.any()
        cells[:] = True


def extent(placement):
    rects = [rect for _, rect in placement]
    return max(r.x + r.width for r in rects), max(r.y + r.height for r in rects)
