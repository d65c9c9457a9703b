"""The routes bring each PE what its program expects, in the order that it expects."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from wafer_model.errors import Error, Fault
from wafer_model.loader.streams import Shares, send_of
from wafer_model.loader.wiring import Transfer
from wafer_model.program.descriptors import Picking, picking
from wafer_model.program.index_maps import IndexMap, Source, count_labels
from wafer_model.program.instructions import Recv, Send
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import AXES, box_at, fits_grid, is_partition, spatial
from wafer_model.program.wire import word_count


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
        and source.layout == spatial(source.layout)
        and senders.ndim == starts.ndim == 1
        and listens.shape == kernel.grid
        and len(starts) > 1
        and (starts[0], starts[-1]) == (0, len(senders))
        and (np.diff(starts) > 0).all()
        and 0 <= senders.min() <= senders.max() < source.width * source.height
        and (listens.min(), listens.max()) == (0, found.lanes.size - 1)
        and np.bincount(listens.ravel()).all()
    )
    if not sound:
        raise Fault("its index map is malformed")
    if recv.spread and (kernel.on_host or found.listens_along(recv.spread.axis) is None):
        raise Fault(f"a second leg along {recv.spread.axis} needs every lane to cross every line")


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


def check_transfer(transfer: Transfer, kernels: Sequence[Kernel], found: IndexMap) -> None:
    (source, sent_at), (sink, index) = ((kernels[k], i) for k, i in transfer[:2])
    send, recv = send_of(source.program[sent_at]), sink.program[index]
    assert send is not None and isinstance(recv, Recv)
    place, origin, sent = (
        sink.place_of(index),
        source.place_of(sent_at),
        source.by_name[send.buffer],
    )
    if sent.dtype != sink.by_name[recv.buffer].dtype or source_of(source, sent) != found.source:
        raise Fault(f"{place}: the routes bring it another tensor than it expects, from {origin}")
    if (recv.own or send is not source.program[sent_at]) and transfer.sender != transfer.receiver:
        raise Fault(f"{place}: the routes bring it words from {origin}, not its own")
    if recv.sparse != send.sparse:
        raise Fault(f"{place}: it and {origin} disagree on whether zeros are sent")
    if not transfer.bus.lanes.same_as(found.lanes):
        raise Fault(f"{place}: the routes join other PEs, or in another order, than it expects")


def check_repeats(transfer: Transfer, kernels: Sequence[Kernel]) -> None:
    """The host serves a flow as often as the kernel at its other end runs it."""
    for (k, index), (other, at) in itertools.permutations(transfer[:2]):
        kernel, partner = kernels[k], kernels[other]
        turns, place = kernel.turns_around(index), kernel.place_of(index)
        if partner.on_host:
            step = partner.program[at]
            assert isinstance(step, Send | Recv)
            buffer = partner.by_name[step.buffer]
            stacked = buffer.stacked or (0,) * len(turns)
            if buffer.ahead and isinstance(step, Send) and len(stacked) > len(turns):
                stacked = stacked[:-1]
            same = (0,) if isinstance(step, Send) else ()
            if len(stacked) != len(turns) or any(
                n not in (t, *same) for n, t in zip(stacked, turns)
            ):
                raise Fault(f"{place}: the host's tensor is not stacked as its repeats turn")
        elif turns and k != other:
            raise Fault(f"{place}: in a repeat, a kernel has flows only with itself and the host")


def check_ports(transfers: Sequence[Transfer], kernels: Sequence[Kernel]) -> None:
    """A port that serves a kernel with repeats follows that kernel alone, and in its order."""
    served: dict[int, list[tuple[int, tuple[int, int]]]] = defaultdict(list)
    for (k, index), other in (x for t in transfers for x in itertools.permutations(t[:2])):
        if kernels[k].on_host:
            served[k].append((index, other))
    for k, found in served.items():
        ends = [end for _, end in sorted(found)]
        follows = ends == sorted(ends) and ends[0][0] == ends[-1][0]
        if not follows and any(kernels[other].repeats for other, _ in ends):
            raise Fault(f"host port {kernels[k].name!r} must serve one kernel, in its order")


def check_shares(kernel: Kernel, index: int, recv: Recv, shares: Shares) -> None:
    assert recv.spread is not None
    kept = kernel.by_name[recv.spread.buffer]
    same_type = kept.dtype == kernel.by_name[recv.buffer].dtype
    room = word_count(math.prod(kept.tile) * same_type, kept.dtype)
    if (needed := int(shares.given.max())) > room:
        place = kernel.place_of(index)
        raise Fault(f"{place}: a PE keeps {needed} words, and {kept.name!r} holds {room}")


def picking_of(kernel: Kernel, recv: Recv, source: Source) -> Picking:
    """The host has no descriptors to run out of. A second leg picks everything once more."""
    if kernel.on_host:
        return Picking(1, 0)
    buffer = kernel.by_name[recv.buffer]
    runs, table = picking(source.shape, source.layout, recv.views, buffer, kernel.grid)
    return Picking(runs * (2 if recv.spread else 1), table)
