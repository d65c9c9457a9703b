"""Random changes to a state. Each returns the work it took, or 0 if it changed nothing."""

import numpy as np

from passes.placement.search.arrays import (
    COLUMN,
    CUT,
    HEADROOM,
    HEIGHT,
    IN_CODE,
    NO_SHAPE,
    ORDER,
    OUT_CODE,
    ROW,
    ROW_HEIGHT,
    SHAPE,
    STACK,
    WIDTH,
    Array,
    Board,
    ShapeTable,
    below,
    chance,
    inlined,
    inner,
    mostly_small,
)
from passes.placement.search.fitting import (
    least_height,
    matching_work,
    random_shape,
    refit,
    row_at,
    thinnest_matching,
)


@inlined
def move(board: Board, table: ShapeTable, before: Array, state: Array, slack: int) -> int:
    """Change `state`, a copy of the layout `before`, which leaves `slack` of the height unused."""
    position = below(state.shape[1])
    if board.keys and chance(0.45):
        return _spread_keys(board, table, before, state, position, slack)
    if chance(0.5 if board.summed else 0.15):
        return _reshape(board, table, before, state, position, slack)
    if chance(0.12):
        return _resize_row(board, table, before, state, position, slack)
    first, last = _reorder(state, position) if chance(0.6) else _recut(state, position)
    if first > last:
        return 0
    return 1 + _mend(board, table, before, state, first, last, slack)


@inner
def _keys_to_keep(board: Board) -> int:
    return 0 if board.keys == 0 or chance(0.15) else board.keys - below(2)


@inner
def _room(before: Array, position: int, slack: int) -> int:
    return before[HEADROOM, position] + (max(slack, 0) if chance(0.5) else 0)


@inner
def _reshape(
    board: Board, table: ShapeTable, before: Array, state: Array, position: int, slack: int
) -> int:
    kernel = state[ORDER, position]
    old = state[SHAPE, kernel]
    height, width = _room(before, position, slack), 0
    if chance(0.5):
        width = table.shapes[old, WIDTH] + below(5) - 2
        if chance(0.5):
            height = table.shapes[old, HEIGHT] + mostly_small(height) // 2
    state[SHAPE, kernel] = random_shape(table, board.kinds[kernel], height, width)
    return 0 if state[SHAPE, kernel] == old else 10


@inner
def _spread_keys(
    board: Board, table: ShapeTable, before: Array, state: Array, position: int, slack: int
) -> int:
    """Give a run of kernels one tiling: a neighbour's, or a new one that suits one of them."""
    count = state.shape[1]
    first, last = position, position
    shared = board.keys if chance(0.6) else max(board.keys - 1, 1)
    if chance(0.5):
        length = mostly_small(count)
        first = max(position - below(length), 0)
        last = min(first + length, count) - 1
    else:
        # The kernels that agree already must change together, or to one side of this one.
        free_bits = (board.keys - shared) * board.key_bits
        own, sides = _code_at(table, state, position) >> free_bits, below(3)
        while sides != 0 and first > 0 and _code_at(table, state, first - 1) >> free_bits == own:
            first -= 1
        while (
            sides != 1 and last + 1 < count and _code_at(table, state, last + 1) >> free_bits == own
        ):
            last += 1
    extra = max(slack, 0) if chance(0.5) else 0
    if chance(0.15):
        extra += mostly_small(before[ROW_HEIGHT, position] // 4 + 1)
    kind = board.kinds[state[ORDER, position]]
    source = np.random.random()
    if source < 0.2 and first > 0:
        code = table.shapes[state[SHAPE, state[ORDER, first - 1]], OUT_CODE]
    elif source < 0.4 and last + 1 < count:
        code = _code_at(table, state, last + 1)
    elif source < 0.5:
        code = _code_at(table, state, below(count))
    else:
        model = random_shape(table, kind, before[HEADROOM, position] + extra, 0 * extra)
        code = table.shapes[model, IN_CODE]
    changed = False
    for member in range(first, last + 1):
        kernel = state[ORDER, member]
        room = before[HEADROOM, member] + extra
        shape = thinnest_matching(board, table, board.kinds[kernel], room < 0, room, code, shared)
        if shape != NO_SHAPE:
            changed |= shape != state[SHAPE, kernel]
            state[SHAPE, kernel] = shape
            if shared < board.keys:
                code = table.shapes[shape, OUT_CODE]
    return (last + 1 - first) * matching_work(board, shared) if changed else 0


@inner
def _code_at(table: ShapeTable, state: Array, position: int) -> int:
    return table.shapes[state[SHAPE, state[ORDER, position]], IN_CODE]


@inner
def _resize_row(
    board: Board, table: ShapeTable, before: Array, state: Array, position: int, slack: int
) -> int:
    """Give a row the unused height, or trade height between two rows."""
    start, end = row_at(state, position)
    other, other_end = row_at(state, below(state.shape[1]))
    height, shared = before[ROW_HEIGHT, position], _keys_to_keep(board)
    if other == start:
        change = slack if chance(0.5) else (2 * below(2) - 1) * mostly_small(height // 2 + 1)
        return refit(board, table, state, start, end, height + change, shared)
    if chance(0.3):
        lower = least_height(board, table, state, start, end, board.width)
    else:
        lower = max(height - mostly_small(height // 2 + 1), 1)
    higher = before[ROW_HEIGHT, other] + height - lower + (slack if chance(0.7) else 0)
    work = refit(board, table, state, start, end, lower, shared)
    return work + refit(board, table, state, other, other_end, higher, shared)


@inner
def _reorder(state: Array, position: int) -> tuple[int, int]:
    """Swap two kernels, or reverse or rotate a run. Returns the first and last position changed."""
    count = state.shape[1]
    other = position + (2 * below(2) - 1) * mostly_small(count)
    other = min(max(other, 0), count - 1)
    first, last = min(position, other), max(position, other)
    if first == last:
        return 1, 0
    if chance(0.3):
        state[ORDER, first], state[ORDER, last] = state[ORDER, last], state[ORDER, first]
    elif chance(0.4):
        _reverse(state, first, last)
    else:
        length = mostly_small(last - first)
        split = first + length if chance(0.5) else last + 1 - length
        if chance(0.7):
            _reverse(state, first, split - 1)
        if chance(0.7):
            _reverse(state, split, last)
        _reverse(state, first, last)
    return first, last


@inner
def _reverse(state: Array, first: int, last: int) -> None:
    """Reverse a run together with the cuts inside it."""
    while first < last:
        state[ORDER, first], state[ORDER, last] = state[ORDER, last], state[ORDER, first]
        state[CUT, first + 1], state[CUT, last] = state[CUT, last], state[CUT, first + 1]
        first, last = first + 1, last - 1


@inner
def _recut(state: Array, position: int) -> tuple[int, int]:
    """Stack or unstack kernels, or start, end or shift a row."""
    count = state.shape[1]
    if position == 0:
        return 1, 0
    if chance(0.25):
        start, _ = row_at(state, position)
        other = start + (2 * below(2) - 1) * mostly_small(count // 8 + 2)
        if start == 0 or not 0 < other < count:
            return 1, 0
        state[CUT, start], state[CUT, other] = COLUMN, ROW
        return min(start, other) - 1, max(start, other)
    if chance(0.15):
        state[CUT, position] = COLUMN if state[CUT, position] == ROW else ROW
        return position - 1, position
    cut = COLUMN if state[CUT, position] == STACK else STACK
    last = min(position + (mostly_small(count // 4 + 1) - 1 if chance(0.3) else 0), count - 1)
    for member in range(position, last + 1):
        state[CUT, member] = cut
    return position - 1, last


@inner
def _mend(
    board: Board,
    table: ShapeTable,
    before: Array,
    state: Array,
    first: int,
    last: int,
    slack: int,
) -> int:
    """After positions `first` to `last` have changed, fit shapes to the new rows and columns."""
    rows = stacks = False
    for position in range(first, min(last + 2, state.shape[1])):
        stacks |= state[CUT, position] == STACK or before[CUT, position] == STACK
        if first < position <= last:
            rows |= state[CUT, position] == ROW or before[CUT, position] == ROW
    if not (rows or stacks) or chance(0.15):
        return 0
    shared, work = _keys_to_keep(board), 0
    if chance(0.6 if rows else 0.15):
        width = board.width - (mostly_small(board.width // 2 + 1) if chance(0.15) else 0)
        position = first
        while position <= last:
            start, position = row_at(state, position)
            height = least_height(board, table, state, start, position, width)
            work += 6 * (position - start)
            work += refit(board, table, state, start, position, height, shared)
        return work
    extra, position = max(slack, 0) if not rows and chance(0.5) else 0, first
    while position <= last:
        start, end = row_at(state, position)
        height = before[ROW_HEIGHT, (start + end) // 2] + extra
        work += refit(board, table, state, position, min(end, last + 1), height, shared)
        position = end
    return work
