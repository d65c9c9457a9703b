"""Choose shapes for the kernels of a state, given the room that they have."""

import numpy as np

from passes.placement.search.arrays import (
    CUT,
    HEIGHT,
    IN_CODE,
    NO_SHAPE,
    ORDER,
    OUT_CODE,
    ROW,
    SHAPE,
    STACK,
    TOO_LONG,
    WIDTH,
    Array,
    Board,
    ShapeTable,
    below,
    inner,
    mostly_small,
)
from passes.placement.search.layout import differing_keys

# A search for matching keys looks at no more shapes than this.
_LONGEST_SCAN = 192


@inner
def column_at(state: Array, position: int) -> tuple[int, int]:
    start, end = position, position + 1
    while state[CUT, start] == STACK:
        start -= 1
    while end < state.shape[1] and state[CUT, end] == STACK:
        end += 1
    return start, end


@inner
def row_at(state: Array, position: int) -> tuple[int, int]:
    start, end = position, position + 1
    while state[CUT, start] != ROW:
        start -= 1
    while end < state.shape[1] and state[CUT, end] != ROW:
        end += 1
    return start, end


@inner
def _first_code(table: ShapeTable, low: int, high: int, code: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        if table.shapes[middle, IN_CODE] < code:
            low = middle + 1
        else:
            high = middle
    return low


@inner
def thinnest_matching(
    board: Board, table: ShapeTable, kind: int, stacked: bool, room: int, code: int, shared: int
) -> int:
    """The thinnest shape within `room` whose first `shared` keys are those of `code`.

    Room is width for a stacked kernel and height for any other. Each further key that differs
    counts as a random amount of thickness.
    """
    axis = WIDTH if stacked else HEIGHT
    room = min(room, table.thinnest.shape[2] - 1)
    if shared == 0:
        return int(table.thinnest[kind, axis, room])
    free_bits = (board.keys - shared) * board.key_bits
    lowest, end = code >> free_bits << free_bits, table.starts[kind + 1]
    first = _first_code(table, table.starts[kind], end, lowest)
    best, least = NO_SHAPE, np.inf
    toll = 0.01 + 2 * np.random.random() ** 2
    for shape in range(first, min(end, first + _LONGEST_SCAN)):
        difference = table.shapes[shape, IN_CODE] ^ code
        if difference >> free_bits:
            break
        if table.shapes[shape, axis] <= room and table.times[shape] <= table.limits[kind]:
            thickness = table.shapes[shape, 1 - axis]
            if thickness < least:
                price = thickness + toll * differing_keys(board, difference)
                if price < least:
                    best, least = shape, price
    return best


@inner
def random_shape(table: ShapeTable, kind: int, height: int, width: int) -> int:
    """One of the tallest shapes within `height`, and of several tries the nearest to `width`."""
    height = min(max(height, 1), table.height_starts.shape[1] - 2)
    first = table.starts[kind]
    end = max(table.height_starts[kind, height + 1], first + 1)
    lower = table.height_starts[kind, height + 1 - mostly_small(height // 2 + 1)]
    first = max(first, min(lower, end - 2))
    best, least = NO_SHAPE, TOO_LONG
    for _ in range(mostly_small(min(end - first, 24))):
        shape = table.by_height[first + below(end - first)]
        if abs(table.shapes[shape, WIDTH] - width) < least:
            best, least = shape, abs(table.shapes[shape, WIDTH] - width)
    return best


@inner
def _column_width(
    board: Board, table: ShapeTable, state: Array, start: int, end: int, height: int
) -> int:
    """The least width at which a column is no taller than `height`."""
    if end == start + 1:
        return int(table.thickness[board.kinds[state[ORDER, start]], HEIGHT, height])
    low, high = 0, board.width + 1
    while high - low > 1:
        middle, needed = (low + high) >> 1, 0
        for position in range(start, end):
            needed += table.thickness[board.kinds[state[ORDER, position]], WIDTH, middle]
        if needed <= height:
            high = middle
        else:
            low = middle
    return high


@inner
def least_height(
    board: Board, table: ShapeTable, state: Array, start: int, end: int, width: int
) -> int:
    """The least height at which a row is no wider than `width`, or else the fabric's."""
    low, high = 0, board.height
    while high - low > 1:
        middle, needed, position = (low + high) >> 1, 0, start
        while position < end and needed <= width:
            after = position + 1
            while after < end and state[CUT, after] == STACK:
                after += 1
            needed += _column_width(board, table, state, position, after, middle)
            position = after
        if needed <= width:
            high = middle
        else:
            low = middle
    return high


@inner
def refit(
    board: Board, table: ShapeTable, state: Array, start: int, end: int, height: int, shared: int
) -> int:
    """Make the columns from `start` to `end` as narrow as `height` allows; returns the work done.

    Where it can, a kernel keeps its first `shared` keys and takes the rest from the one before.
    """
    height = min(max(height, 1), board.height)
    free = (1 << (board.keys - shared) * board.key_bits) - 1
    position = start
    while position < end:
        first, after = column_at(state, position)
        stacked = after > first + 1
        room = _column_width(board, table, state, first, after, height) if stacked else height
        for member in range(first, after):
            kernel = state[ORDER, member]
            kind = board.kinds[kernel]
            before = state[SHAPE, state[ORDER, max(member - 1, 0)]]
            code = table.shapes[state[SHAPE, kernel], IN_CODE] & ~free
            code |= table.shapes[before, OUT_CODE] & free
            shape = thinnest_matching(board, table, kind, stacked, room, code, shared)
            if shape == NO_SHAPE:
                shape = thinnest_matching(board, table, kind, stacked, room, code, 0 * shared)
            if shape != NO_SHAPE:
                state[SHAPE, kernel] = shape
        position = after
    return (end - start) * matching_work(board, shared)


@inner
def matching_work(board: Board, shared: int) -> int:
    """The work of one match, in units of laying out one kernel."""
    return 2 if shared == 0 else 10 if shared == board.keys else 25
