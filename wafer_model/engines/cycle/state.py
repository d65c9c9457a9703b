"""The records that the cycle loop works on, as they stand before the first cycle."""

from typing import Any

import numpy as np

from wafer_model.engines.cycle.loop import NONE, STEPS_APART, State
from wafer_model.engines.cycle.microcode import Microcode
from wafer_model.engines.cycle.queues import Queues

_SPARE_ENTRIES = 1 << 16


def _record(**fields: str) -> np.dtype:
    """Names, separated by spaces, for each type. An index is unsigned, which saves a test."""
    typed = [(name, kind) for kind, names in fields.items() for name in names.split()]
    return np.dtype(typed, align=True)


_COUNTERS = _record(i8="time stepped stuck busy runs events")
# A queue listens to the input whose `turn` it is. `served` has the bits of the edges that have
# taken its head.
_QUEUE = _record(
    i4="head tail", u4="first_edge", u1="held turn served all_served listed fan_in fan_out"
)
_EDGE = _record(u4="giver taker", i4="link relay load", u1="turn color bit")
# `request` is the place among this cycle's crossings of the best that has asked for the link.
_LINK = _record(i4="pace free_at last_color asked_at request rank")
_KERNEL = _record(i4="first_row end_row size steps_done")
# A core works until `wake` and then takes `row`, unless a microthread is `awaited`. A relay had
# its ramps in the cycle `relayed`.
_CORE = _record(i4="kernel member row step begun wake awaited running relayed starved blocked")
_THREAD = _record(
    u4="sender receiver", i4="active sent heard to_send to_hear keep_from keep_to ahead"
)
_SENDER = _record(u4="queue", i4="first_id id_count sent")
# `expected` is the id that would go on with the present run.
_RECEIVER = _record(u4="queue", i4="heard expected")
# A core pushes a wavelet, or pops one if that is NEVER.
_CHANGE = _record(u4="queue", i4="wavelet")


def _table(kind: np.dtype, shape: Any, **columns: Any) -> np.ndarray:
    table = np.zeros(shape, kind)
    for name, values in columns.items():
        table[name] = values
    return table


def _routers(graph: Queues) -> tuple[np.ndarray, np.ndarray]:
    first, fan_out = graph.first_edge[:-1], np.diff(graph.first_edge)
    giver = np.repeat(np.arange(len(first), dtype=np.int32), fan_out)
    queues = _table(_QUEUE, len(first), first_edge=first, fan_in=graph.fan_in, fan_out=fan_out)
    # A core empties the queue at the foot of a ramp, so that one need never join the busy ones.
    queues["all_served"], queues["listed"] = (1 << fan_out) - 1, fan_out == 0
    columns = {name: getattr(graph, name) for name in ("taker", "link", "relay", "turn", "color")}
    bits = 1 << np.arange(len(giver), dtype=np.int32) - first[giver]
    return queues, _table(_EDGE, len(giver), giver=giver, bit=bits, **columns)


def initial_state(graph: Queues, code: Microcode) -> State:
    starts, kernel_of, count = code.first_row[:-1], code.kernel_of, len(code.kernel_of)
    kernels = _table(_KERNEL, len(starts), first_row=starts, end_row=code.first_row[1:])
    kernels["size"] = np.bincount(kernel_of)
    cores = _table(_CORE, count, kernel=kernel_of, member=code.member, awaited=NONE, relayed=NONE)
    cores["row"] = starts[kernel_of]
    cores["step"] = -np.maximum.reduceat(code.rows["lead"], starts)[kernel_of]
    (queues, edges), threads = _routers(graph), int(code.rows["thread"].max()) + 1
    inlets, outlets = graph.inlet[code.senders], graph.outlet[code.receivers]
    return State(
        counters=_table(_COUNTERS, 1),
        queues=queues,
        edges=edges,
        links=_table(_LINK, len(graph.link_pace), pace=graph.link_pace, asked_at=NONE),
        kernels=kernels,
        cores=cores,
        threads=_table(_THREAD, (count, threads)),
        senders=_table(
            _SENDER, len(inlets), queue=inlets, first_id=code.first_id, id_count=code.id_count
        ),
        receivers=_table(_RECEIVER, len(outlets), queue=outlets, expected=NONE),
        rows=code.rows,
        pool=code.pool,
        busy=np.zeros(len(queues), np.uint32),
        finishers=np.zeros((len(starts), STEPS_APART), np.int32),
        runs=np.zeros((2 * count + _SPARE_ENTRIES, 3), np.int32),
        events=np.zeros((2 * (len(code.rows) + len(starts)) + _SPARE_ENTRIES, 3), np.int32),
        crossings=np.zeros(len(edges), np.uint32),
        changes=_table(_CHANGE, count * (threads + 2)),
    )
