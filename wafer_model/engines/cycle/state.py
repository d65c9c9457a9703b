"""The records that the cycle loop works on, as they stand before the first cycle."""

from typing import Any

import numpy as np

from wafer_model.engines.cycle.loop import BLOCK, NEVER, NONE, STEPS_APART, State
from wafer_model.engines.cycle.microcode import Microcode
from wafer_model.engines.cycle.queues import Queues

_SPARE_ENTRIES = 1 << 16


def _record(**fields: str) -> np.dtype:
    """Names, separated by spaces, for each type. An index is unsigned, which saves a test."""
    typed = [(name, kind) for kind, names in fields.items() for name in names.split()]
    return np.dtype(typed, align=True)


_COUNTERS = _record(i8="time stepped stuck crossings runs events")
# A queue listens to the input whose `turn` it is. `served` has the bits of the edges that have
# taken its head. It can give a wavelet from the cycle `head_at`, and take one from `room_at`.
# `waiter` is the core or queue that found it empty or full.
_QUEUE = _record(
    i4="head_at room_at pushed popped depth mask waiter",
    u4="first_slot first_edge first_giver",
    u1="turn served all_served fan_in fan_out",
)
# A queue's slots are a ring. `time` is when a wavelet may leave, and then when its place is free.
_SLOT = _record(i4="wavelet time")
_EDGE = _record(u4="giver taker", i4="link relay", u1="turn color bit")
# `request` is the place among this cycle's crossings of the best that has asked for the link.
_LINK = _record(i4="pace free_at last_color asked_at request rank")
_KERNEL = _record(i4="first_row end_row size steps_done")
# A core works until `wake` and then takes `row`, unless a microthread is `awaited`. A relay had
# its ramps in the cycle `relayed`. What it `waits` for is counted up to the cycle `since`.
_CORE = _record(
    i4="kernel member row step begun wake awaited running relayed waits since starved blocked"
)
_THREAD = _record(
    u4="sender receiver", i4="active sent heard to_send to_hear keep_from keep_to ahead"
)
_SENDER = _record(u4="queue", i4="first_id id_count sent")
# `expected` is the id that would go on with the present run.
_RECEIVER = _record(u4="queue", i4="heard expected")


def _table(kind: np.dtype, shape: Any, **columns: Any) -> np.ndarray:
    table = np.zeros(shape, kind)
    for name, values in columns.items():
        table[name] = values
    return table


def _routers(graph: Queues) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first, fan_out = graph.first_edge[:-1], np.diff(graph.first_edge)
    giver = np.repeat(np.arange(len(first), dtype=np.int32), fan_out)
    queues = _table(_QUEUE, len(first), first_edge=first, fan_out=fan_out, waiter=NONE)
    fan_in = queues["fan_in"] = np.bincount(graph.taker, minlength=len(first))
    queues["first_giver"] = np.cumsum(fan_in) - fan_in
    sizes = 2 << np.ceil(np.log2(graph.depth)).astype(np.int64)
    queues["depth"], queues["mask"], queues["head_at"] = graph.depth, sizes - 1, NEVER
    queues["first_slot"] = np.cumsum(sizes) - sizes
    queues["all_served"] = (1 << fan_out) - 1
    columns = {name: getattr(graph, name) for name in ("taker", "link", "relay", "turn", "color")}
    bits = 1 << np.arange(len(giver), dtype=np.int32) - first[giver]
    givers = giver[np.lexsort((graph.turn, graph.taker))].astype(np.uint32)
    return queues, _table(_EDGE, len(giver), giver=giver, bit=bits, **columns), givers


def initial_state(graph: Queues, code: Microcode) -> State:
    starts, kernel_of, count = code.first_row[:-1], code.kernel_of, len(code.kernel_of)
    kernels = _table(_KERNEL, len(starts), first_row=starts, end_row=code.first_row[1:])
    kernels["size"] = np.bincount(kernel_of)
    cores = _table(_CORE, count, kernel=kernel_of, member=code.member, awaited=NONE, relayed=NONE)
    cores["row"] = starts[kernel_of]
    cores["step"] = -np.maximum.reduceat(code.rows["lead"], starts)[kernel_of]
    (queues, edges, givers), threads = _routers(graph), int(code.rows["thread"].max()) + 1
    inlets, outlets = graph.inlet[code.senders], graph.outlet[code.receivers]
    watched = count + int(np.count_nonzero(queues["fan_out"]))
    return State(
        counters=_table(_COUNTERS, 1),
        queues=queues,
        slots=_table(_SLOT, int(queues["mask"].sum()) + len(queues)),
        edges=edges,
        givers=givers,
        links=_table(_LINK, len(graph.link_pace), pace=graph.link_pace, asked_at=NONE),
        kernels=kernels,
        cores=cores,
        due=np.append(np.zeros(watched, np.int32), np.full(BLOCK, NEVER, np.int32)),
        threads=_table(_THREAD, (count, threads)),
        senders=_table(
            _SENDER, len(inlets), queue=inlets, first_id=code.first_id, id_count=code.id_count
        ),
        receivers=_table(_RECEIVER, len(outlets), queue=outlets, expected=NONE),
        rows=code.rows,
        pool=code.pool,
        finishers=np.zeros((len(starts), STEPS_APART), np.int32),
        runs=np.zeros((2 * count + _SPARE_ENTRIES, 3), np.int32),
        events=np.zeros((2 * (len(code.rows) + len(starts)) + _SPARE_ENTRIES, 3), np.int32),
        crossings=np.zeros(len(graph.link_pace), np.uint32),
    )
