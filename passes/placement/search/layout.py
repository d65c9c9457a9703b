"""Work out where a state puts each kernel, and what that costs."""

from passes.placement.search.arrays import (
    CENTRE_X,
    CENTRE_Y,
    COLUMN_HEIGHT,
    COLUMN_WIDTH,
    CUT,
    HEADROOM,
    HEIGHT,
    IN_CODE,
    ORDER,
    OUT_CODE,
    ROW,
    ROW_HEIGHT,
    ROW_WIDTH,
    SHAPE,
    STACK,
    WIDTH,
    Array,
    Board,
    ShapeTable,
    inner,
)


@inner
def lay_out(board: Board, table: ShapeTable, state: Array) -> tuple[float, float, int]:
    """The cost, the overflow as a share of the fabric, and the height left unused."""
    cost, strip, height = _measure(board, table, state)
    overflow = _position(board, table, state, strip) + max(height - board.height, 0) / board.height
    wirelength, adapters = 0.0, 0
    for edge in range(len(board.weights)):
        source, sink = board.ends[edge, 0], board.ends[edge, 1]
        across = abs(state[CENTRE_X, source] - state[CENTRE_X, sink])
        down = abs(state[CENTRE_Y, source] - state[CENTRE_Y, sink])
        wirelength += board.weights[edge] * (across + down)
        if board.keys and board.ends[edge, 2]:
            given = table.shapes[state[SHAPE, source], OUT_CODE]
            adapters += differing_keys(board, given ^ table.shapes[state[SHAPE, sink], IN_CODE])
    cost += board.wire_weight * wirelength / 2 + board.adapter_weight * adapters
    return cost, overflow, board.height - height


@inner
def differing_keys(board: Board, difference: int) -> int:
    count = 0
    while difference:
        count += (difference & (1 << board.key_bits) - 1) != 0
        difference >>= board.key_bits
    return count


@inner
def _measure(board: Board, table: ShapeTable, state: Array) -> tuple[float, int, int]:
    """Size the columns and rows. Returns the cost of time and area, and the layout's size."""
    slowest = total = 0.0
    area = strip = height = row_width = row_height = column_width = column_height = 0
    for position in range(state.shape[1] - 1, -1, -1):
        shape = state[SHAPE, state[ORDER, position]]
        slowest = max(slowest, table.times[shape])
        total += table.times[shape]
        area += table.shapes[shape, WIDTH] * table.shapes[shape, HEIGHT]
        column_width = max(column_width, table.shapes[shape, WIDTH])
        column_height += table.shapes[shape, HEIGHT]
        if state[CUT, position] != STACK:
            state[COLUMN_WIDTH, position] = column_width
            state[COLUMN_HEIGHT, position] = column_height
            row_width += column_width
            row_height = max(row_height, column_height)
            column_width = column_height = 0
        if state[CUT, position] == ROW:
            state[ROW_WIDTH, position] = row_width
            state[ROW_HEIGHT, position] = row_height
            strip = max(strip, row_width)
            height += row_height
            row_width = row_height = 0
    time = max(total if board.summed else slowest, board.time_floor)
    return board.time_weight * time + board.area_weight * area, strip, height


@inner
def _position(board: Board, table: ShapeTable, state: Array, strip: int) -> float:
    """Set the centres, and return the share of the fabric that sticks out at the sides.

    `along` measures from the side at which the current row starts. A row starts under the end of
    the row before, so that the turn is short.
    """
    damaged = len(board.blocked) > 0
    if damaged:
        strip = board.width
    eastward = False
    along = top = y = row_height = column_width = column_height = middle = excess = 0
    outside = 0
    for position in range(state.shape[1]):
        if state[CUT, position] == ROW:
            outside += excess * row_height
            top += row_height
            row_height = state[ROW_HEIGHT, position]
            latest = strip - state[ROW_WIDTH, position]
            turn = strip - along + (column_width - state[COLUMN_WIDTH, position]) // 2
            along = 0 if damaged else max(min(turn, latest), 0)
            eastward = not eastward
            excess = state[ROW_WIDTH, position] - board.width
        if state[CUT, position] != STACK:
            column_width = state[COLUMN_WIDTH, position]
            column_height = state[COLUMN_HEIGHT, position]
            y = top + row_height // 2 - column_height // 2
            if damaged:
                along = _skip_damage(board, along, eastward, y, column_width, column_height)
                excess = along + column_width - board.width
            excess = max(excess, 0)
            middle = 2 * along + column_width
            along += column_width
        kernel = state[ORDER, position]
        shape = state[SHAPE, kernel]
        height = table.shapes[shape, HEIGHT]
        x = middle - (column_width - table.shapes[shape, WIDTH]) % 2
        state[CENTRE_X, kernel] = x if eastward else 2 * strip - x
        state[CENTRE_Y, kernel] = 2 * y + height
        state[ROW_HEIGHT, position] = row_height
        state[HEADROOM, position] = height + row_height - column_height
        y += height
    return (outside + excess * row_height) / (board.width * board.height)


@inner
def _skip_damage(board: Board, along: int, eastward: bool, y: int, width: int, height: int) -> int:
    """The first place from `along` at which a column meets no blocked region."""
    blocked, moved = board.blocked, True
    while moved:
        moved = False
        for region in range(len(blocked)):
            if blocked[region, 1] < y + height and y < blocked[region, 1] + blocked[region, 3]:
                x, length = blocked[region, 0], blocked[region, 2]
                start = x if eastward else board.width - x - length
                if start < along + width and along < start + length:
                    along, moved = start + length, True
    return along
