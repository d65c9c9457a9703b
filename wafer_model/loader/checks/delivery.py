"""The routes bring each PE what its program expects, in the order that it expects."""

import numpy as np

from wafer_model.errors import Error, Fault
from wafer_model.loader.actions import ABSENT, Action
from wafer_model.loader.wiring import Transfer
from wafer_model.program.index_maps import IndexMap, Lanes, Source, count_labels
from wafer_model.program.kernel import Buffer, ChainReduce, Collective, Kernel, Recv, Send
from wafer_model.program.layout import AXES, Axis, Grid, box_at, fits_grid, is_partition
from wafer_model.program.wire import word_count


def sent_buffer(kernel: Kernel, action: Action) -> Buffer | None:
    """The buffer that an action sends to a receive; None if it is part of a collective."""
    step = kernel.program[action.instruction]
    send = step.own if isinstance(step, Recv) and not action.second_leg else step
    return kernel.by_name[send.buffer] if isinstance(send, Send) else None


def source_of(kernel: Kernel, buffer: Buffer) -> Source:
    return Source(buffer.shape, buffer.layout, kernel.width, kernel.height)


def check_index_map(kernel: Kernel, index: int, found: IndexMap | None) -> None:
    """What the map says is possible. `check_transfer` compares it with the routes."""
    recv = kernel.program[index]
    assert isinstance(recv, Recv)
    try:
        if found is None:
            raise Fault("it has no index map")
        _check_form(kernel, recv, found)
        if not (recv.spread or kernel.on_host):
            _check_direct(kernel, recv, found)
    except Error as error:
        raise Fault(f"{kernel.place_of(index)}: {error}") from None


def _check_form(kernel: Kernel, recv: Recv, found: IndexMap) -> None:
    source, (senders, starts, listens) = found
    buffer = kernel.by_name[recv.buffer]
    spec = type(buffer.spec)(source.shape, buffer.dtype)
    for view in recv.views:
        spec = view.infer(spec)
    if spec != buffer.spec:
        raise Fault(f"its index map gives {spec}, but {buffer.name!r} is {buffer.spec}")
    sound = (
        len(source.layout) == len(source.shape)
        and fits_grid(source.layout, source.grid)
        and is_partition(source.shape, source.layout)
        and senders.ndim == starts.ndim == 1
        and listens.shape == kernel.grid
        and len(starts) > 1
        and (starts[0], starts[-1]) == (0, len(senders))
        and (np.diff(starts) > 0).all()
        and 0 <= senders.min() <= senders.max() < source.width * source.height
        and np.array_equal(np.unique(listens), np.arange(found.lanes.size))
    )
    if not sound:
        raise Fault("its index map is malformed")
    if recv.spread and (kernel.on_host or found.listens_along(recv.spread.axis) is None):
        raise Fault(f"a spread along {recv.spread.axis} needs every lane to cross every line")


def _check_direct(kernel: Kernel, recv: Recv, found: IndexMap) -> None:
    if found.lanes.size == 1:
        return
    buffer = kernel.by_name[recv.buffer]
    for axis in AXES:
        if (listens := found.listens_along(axis)) is not None:
            counts = found.line_counts(buffer, recv.views, axis)
            break
    else:
        listens = found.lanes.listens.ravel()
        boxes = [box_at(buffer.shape, buffer.layout, x, y) for y, x in np.ndindex(kernel.grid)]
        counts = count_labels(found.lane_labels(recv.views), boxes, found.lanes.size)
    if (counts.sum(1) != counts[np.arange(len(listens)), listens]).any():
        raise Fault(f"a PE needs elements of {buffer.name!r} from a lane that it does not hear")


def _line_lanes(grid: Grid, axis: Axis, step: Collective | Recv) -> Lanes:
    members = np.arange(grid.height * grid.width).reshape(grid)
    position, line = grid.positions(axis), grid.positions("y" if axis == "x" else "x")
    if isinstance(step, ChainReduce):
        senders = members[position > 0]
        listens = np.full(grid, ABSENT)
        listens[position < position.max()] = np.arange(len(senders))
        return Lanes(senders, np.arange(len(senders) + 1), listens)
    lines = members if axis == "x" else members.T
    if isinstance(step, Recv):
        return Lanes(lines.ravel(), np.arange(len(lines) + 1) * lines.shape[1], line)
    return Lanes(lines[:, 0], np.arange(len(lines) + 1), np.where(position > 0, line, ABSENT))


def check_transfer(
    transfer: Transfer,
    sender: tuple[Kernel, Action],
    receiver: tuple[Kernel, Action],
    found: IndexMap | None,
) -> None:
    kernel, action = receiver
    step, place = kernel.program[action.instruction], kernel.place_of(action.instruction)
    origin = sender[0].place_of(sender[1].instruction)
    if isinstance(step, Recv) and not action.second_leg:
        assert found is not None
        buffer = sent_buffer(*sender)
        same_type = buffer is not None and buffer.dtype == kernel.by_name[step.buffer].dtype
        if buffer is None or not same_type or source_of(sender[0], buffer) != found.source:
            raise Fault(
                f"{place}: the routes bring it another tensor than it expects, from {origin}"
            )
        if step.own and transfer.sender != transfer.receiver:
            raise Fault(f"{place}: the routes bring it words from {origin}, not its own")
        if step.sparse != getattr(sender[0].program[sender[1].instruction], "sparse", False):
            raise Fault(f"{place}: it and {origin} disagree on whether zeros are sent")
        expected = found.lanes
    else:
        if transfer.sender != transfer.receiver:
            raise Fault(f"{place}: the routes bring it words from {origin}, not its own")
        assert isinstance(step, Collective | Recv)
        axis = step.axis if isinstance(step, Collective) else step.spread and step.spread.axis
        assert axis is not None
        expected = _line_lanes(kernel.grid, axis, step)
    if not transfer.bus.lanes.same_as(expected):
        raise Fault(f"{place}: the routes join other PEs, or in another order, than it expects")
    if isinstance(step, Recv) and step.spread and action.second_leg and action.send:
        shares = kernel.by_name[step.spread.buffer]
        room = int(np.prod(shares.tile)) if shares.dtype == kernel.by_name[step.buffer].dtype else 0
        room = word_count(room, shares.dtype)
        if (needed := int(action.send.words.max())) > room:
            raise Fault(f"{place}: a PE keeps {needed} words, and {shares.name!r} holds {room}")
