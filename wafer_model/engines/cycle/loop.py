"""One clock cycle of every queue, link and core, and the compiled loop that repeats it.

A wavelet moves one queue a cycle, and a queue of two is just enough to keep a link busy. A run of
d such queues, with no branch or arbiter within, is one FIFO here, and behaves just as they do: it
holds 2d wavelets, each may leave d cycles after it came, and its place is free d cycles after that.
A core takes in one word and sends out one in a cycle, and each word that a microthread moves costs
the main thread a cycle.

A queue or a core that cannot go on is not looked at again until what it waits for has changed.

numba keeps the compiled loop until this file or the types of its arguments change. So this file
takes no constant from another, and reads everything else from records, by the fields' names.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

# What a row does.
WORK, START, WAIT = range(3)
# What a core that is not at work waits for: words, or room for its own.
STARVED, BLOCKED = 1, 2
# A wavelet is the id of a word, or MARKER.
MARKER, NONE, NEVER = -1, -1, 2**31 - 1
# No kernel's cores are ever this many steps apart.
STEPS_APART = 4096
# So many cores or queues are found to be asleep with a few vector instructions.
BLOCK = 64


class State(NamedTuple):
    """Arrays of the records that `state` describes."""

    counters: np.ndarray
    queues: np.ndarray
    slots: np.ndarray
    edges: np.ndarray
    # For each queue, those that feed it, turn by turn.
    givers: np.ndarray
    links: np.ndarray
    kernels: np.ndarray
    cores: np.ndarray
    # The cycle in which each core, and then each queue, is next looked at. A block pads it.
    due: np.ndarray
    # For each core, its microthreads.
    threads: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray
    rows: np.ndarray
    pool: np.ndarray
    # For each kernel, its cores past each step.
    finishers: np.ndarray
    # (receiver, id, words heard before) where a run of ids begins.
    runs: np.ndarray
    # (row, step, cycle) where a kernel's first core ends a row, or (-1 - kernel, step, cycle) where
    # its last one ends a step.
    events: np.ndarray
    # The edges that have won a link in this cycle.
    crossings: np.ndarray


# Nothing here allocates, and counting references to arrays would take over half of the time.
_OPTIONS: dict[str, Any] = {"cache": True, "_nrt": False}
_compiled, _inlined = numba.njit(**_OPTIONS), numba.njit(**_OPTIONS, forceinline=True)


@_inlined
def _slot(slots: Any, queue: Any, count: int) -> Any:
    return slots[np.uint32(queue.first_slot + (count & queue.mask))]


@_inlined
def _head(slots: Any, queue: Any) -> int:
    return _slot(slots, queue, queue.popped).wavelet


@_inlined
def _wake(state: Any, queue: Any, time: int) -> None:
    if queue.waiter != NONE:
        waiter, queue.waiter = np.uint32(queue.waiter), NONE
        state.due[waiter] = min(state.due[waiter], time)


@_inlined
def _push(state: Any, number: int, wavelet: int, time: int) -> None:
    queue, slots = state.queues[number], state.slots
    pushed, held, size = queue.pushed, queue.pushed - queue.popped, 2 * queue.depth
    slot = _slot(slots, queue, pushed)
    slot.wavelet, slot.time, queue.pushed = wavelet, time + queue.depth, pushed + 1
    if held == 0:
        queue.head_at = time + queue.depth
        _wake(state, queue, queue.head_at)
    if held + 1 == size:
        queue.room_at = NEVER
    else:
        queue.room_at = max(_slot(slots, queue, pushed + 1 - size).time, time + 1)


@_inlined
def _pop(state: Any, queue: Any, time: int) -> None:
    slots, popped, held = state.slots, queue.popped, queue.pushed - queue.popped
    _slot(slots, queue, popped).time = time + queue.depth
    queue.popped, queue.served = popped + 1, 0
    if held == 2 * queue.depth:
        queue.room_at = time + queue.depth
        _wake(state, queue, queue.room_at)
    queue.head_at = max(_slot(slots, queue, popped + 1).time, time + 1) if held > 1 else NEVER


@_inlined
def _log(table: Any, count: int, first: int, second: int, third: int) -> int:
    table[count, 0], table[count, 1], table[count, 2] = first, second, third
    return count + 1


@_inlined
def _cross(state: Any, edge: Any, time: int) -> None:
    queue, taker = state.queues[edge.giver], state.queues[edge.taker]
    wavelet = _head(state.slots, queue)
    # A multicast's head stays until every output has it.
    queue.served |= edge.bit
    if queue.served == queue.all_served:
        _pop(state, queue, time)
    if wavelet == MARKER:
        taker.turn = taker.turn + 1 if taker.turn + 1 < taker.fan_in else 0
        taker.room_at = time + 1
        giver = len(state.cores) + state.givers[taker.first_giver + taker.turn]
        state.due[giver] = min(state.due[giver], time + 1)
    if wavelet != MARKER or taker.turn == 0:
        _push(state, edge.taker, wavelet, time)


@_inlined
def _request(state: Any, at: Any, time: int) -> None:
    """Colors that want a link take turns."""
    edge, counters = state.edges[at], state.counters[0]
    link = state.links[np.uint32(edge.link)]
    rank = edge.color - link.last_color - 1 & 31
    if link.asked_at != time:
        link.asked_at, link.request, link.rank = time, counters.crossings, rank
        counters.crossings += 1
    if rank <= link.rank:
        state.crossings[np.uint32(link.request)], link.rank = at, rank


@_inlined
def _run_queue(state: Any, number: int, time: int) -> int:
    """Offers its head on each edge. Returns when it is next due, unless it is woken sooner."""
    queue, soonest = state.queues[np.uint32(number - len(state.cores))], NEVER
    served = queue.served
    for way in range(queue.fan_out if queue.head_at <= time else 0):
        at = np.uint32(queue.first_edge + way)
        edge = state.edges[at]
        taker = state.queues[edge.taker]
        if taker.turn != edge.turn or served & edge.bit:
            continue
        free_at = taker.room_at
        if free_at == NEVER:
            taker.waiter = number
        if edge.link != NONE:
            free_at = max(free_at, state.links[np.uint32(edge.link)].free_at)
        soonest = min(soonest, free_at)
        if free_at > time:
            continue
        if edge.link != NONE:
            _request(state, at, time)
            continue
        if edge.relay != NONE:
            core = state.cores[edge.relay]
            if core.relayed == time:
                continue
            core.relayed = time
            if core.wake > time:
                core.wake += 1
        _cross(state, edge, time)
    if queue.head_at == NEVER:
        queue.waiter = number
    return queue.head_at if queue.head_at > time else max(soonest, time + 1)


@_compiled
def _grant_links(state: Any, time: int) -> None:
    counters = state.counters[0]
    for position in range(counters.crossings):
        edge = state.edges[state.crossings[position]]
        link = state.links[np.uint32(edge.link)]
        link.free_at, link.last_color = time + link.pace, edge.color
        _cross(state, edge, time)
    counters.crossings = 0


@_inlined
def _start(thread: Any, row: Any, pool: Any, member: int) -> None:
    thread.sender, thread.to_send = pool[row.sender + member], pool[row.to_send + member]
    thread.receiver, thread.to_hear = pool[row.receiver + member], pool[row.to_hear + member]
    thread.keep_from, thread.keep_to = pool[row.keep_from + member], pool[row.keep_to + member]
    thread.ahead, thread.sent, thread.heard = pool[row.ahead + member], 0, 0
    thread.active = thread.to_send > 0 or thread.to_hear > 0


@_compiled
def _run_main(state: Any, number: int, time: int) -> bool:
    """Takes a core's main thread as far as it can go now. Returns whether it moved."""
    core, counters, moved = state.cores[number], state.counters[0], False
    kernel, core.awaited = state.kernels[core.kernel], NONE
    while core.wake <= time:
        step = core.step
        if core.row == kernel.end_row:
            core.row, core.step = kernel.first_row, step + 1
            if step >= 0:
                slot = core.kernel, step % STEPS_APART
                state.finishers[slot] += 1
                if state.finishers[slot] == kernel.size:
                    state.finishers[slot], kernel.steps_done = 0, step + 1
                    mark = -1 - core.kernel
                    counters.events = _log(state.events, counters.events, mark, step, time)
            # A step takes a cycle at least, even if it has nothing to do.
            core.wake, core.begun, moved = max(time, core.begun + 1), time, True
            continue
        row = state.rows[core.row]
        # Before its first step a kernel only does the receives that prefetch.
        thread, due = state.threads[number, row.thread], step + row.lead >= 0
        if row.kind != WORK and thread.active and (due or row.kind == WAIT):
            core.awaited = row.thread
            break
        if due and row.kind == WORK:
            core.wake = time + row.cycles
        elif due and row.kind == START:
            _start(thread, row, state.pool, core.member)
            core.running += thread.active
        if due and core.member == 0:
            counters.events = _log(state.events, counters.events, core.row, step, time)
        core.row, moved = core.row + 1, True
    return moved


@_inlined
def _run_core(state: Any, number: int, time: int) -> int:
    """Returns the next cycle in which it may do anything, unless a queue wakes it sooner."""
    number = np.uint32(number)  # pyright: ignore[reportAssignmentType]
    core, counters = state.cores[number], state.counters[0]
    threads, queues = state.threads, state.queues
    if core.waits == STARVED:
        core.starved += time - core.since
    elif core.waits == BLOCKED:
        core.blocked += time - core.since
    core.waits, core.since, progress, wake = 0, time, False, NEVER
    if core.wake <= time and core.awaited == NONE:
        progress |= _run_main(state, number, time)
    words, starved, running = 0, False, core.running
    can_hear = can_send = core.relayed != time
    left = running
    for t in range(threads.shape[1]):
        if left == 0:
            break
        thread = threads[number, t]
        if not thread.active:
            continue
        left -= 1
        sent, to_send = thread.sent, thread.to_send
        heard, to_hear = thread.heard, thread.to_hear
        sender, receiver = state.senders[thread.sender], state.receivers[thread.receiver]
        ready, dropped = True, False
        if to_hear:
            dropped = heard < thread.keep_from or heard >= thread.keep_to
            head_at = queues[receiver.queue].head_at
            if head_at > time:
                starved, wake = True, min(wake, head_at)
                if head_at == NEVER:
                    queues[receiver.queue].waiter = number
            ready = head_at <= time and (can_hear or dropped)
        if to_send:
            room_at = queues[sender.queue].room_at
            if room_at > time:
                wake = min(wake, room_at)
                if room_at == NEVER:
                    queues[sender.queue].waiter = number
            ready = ready and can_send and room_at <= time
            if thread.ahead != NONE and sent + 1 < to_send:
                ready = ready and sent < thread.ahead + threads[number, t + 1].heard
        if not ready:
            continue
        if to_hear:
            wavelet = _head(state.slots, queues[receiver.queue])
            if wavelet != MARKER and not dropped:
                if wavelet != receiver.expected:
                    counters.runs = _log(
                        state.runs, counters.runs, thread.receiver, wavelet, receiver.heard
                    )
                receiver.heard, receiver.expected = receiver.heard + 1, wavelet + 1
            _pop(state, queues[receiver.queue], time)
            thread.heard, can_hear = heard + 1, can_hear and dropped
        if to_send:
            wavelet = MARKER
            if sent + 1 < to_send:
                wavelet = sender.first_id + sender.sent
                sender.sent = sender.sent + 1 if sender.sent + 1 < sender.id_count else 0
            _push(state, sender.queue, wavelet, time)
            thread.sent, can_send = sent + 1, False
        if thread.sent == to_send and thread.heard == to_hear:
            thread.active, core.running, core.awaited = 0, core.running - 1, NONE
        words, progress = words + (not dropped), True
    if core.wake > time:
        core.wake += words
        wake = min(wake, core.wake)
    elif words == 0 and running:
        core.waits = STARVED if starved else BLOCKED
    return time + 1 if progress or core.relayed == time else wake


@_compiled
def _run_due(state: Any, start: int, stop: int, time: int) -> Any:
    """Runs the cores or queues that are due. Returns a cycle before which none of them is again."""
    due, soonest = state.due, NEVER
    for first in range(start, stop, BLOCK):
        least, ready = np.int32(NEVER), np.uint64(0)
        for place in range(BLOCK):
            at = due[np.uint64(first + place)]
            least = min(least, at if at > time else np.int32(NEVER))
            ready |= np.uint64(at <= time) << np.uint64(place)
        while ready:
            number = first + np.int64(trailing_zeros(ready))  # pyright: ignore[reportCallIssue]
            ready &= ready - np.uint64(1)
            if not start <= number < stop:
                continue
            if start:
                due[np.uint64(number)] = _run_queue(state, number, time)
                # It may have woken a queue that this pass has left behind.
                soonest = time + 1
            else:
                due[np.uint64(number)] = _run_core(state, number, time)
                soonest = min(soonest, due[np.uint64(number)])
        soonest = min(soonest, least)
    return soonest


@_compiled
def advance(state: Any, steps: int, limit: int, most: int) -> None:
    """Up to `most` cycles; fewer once every core has done `steps`, all are stuck, time is up or a
    log is nearly full."""
    counters = state.counters[0]
    counters.runs = counters.events = 0
    for _ in range(most):
        time, done = counters.time, True
        for k in range(len(state.kernels)):
            done &= state.kernels[k].steps_done >= steps
        full = 2 * counters.runs > len(state.runs) or 2 * counters.events > len(state.events)
        if full or done or time >= limit:
            return
        later = _run_due(state, len(state.cores), len(state.due) - BLOCK, time)
        _grant_links(state, time)
        later = min(later, _run_due(state, 0, len(state.cores), time))
        counters.stepped += 1
        if later == NEVER:
            counters.stuck = 1
            return
        counters.time = max(later, time + 1)
