"""One clock cycle of every queue, link and core, and the compiled loop that repeats it.

All decisions of a cycle look at the queues as they stood when it began, so a wavelet moves one
queue a cycle, and a queue of two is just enough to keep a link busy. A core takes in one word and
sends out one in a cycle, and each word that a microthread moves costs the main thread a cycle.

numba keeps the compiled loop until this file or the types of its arguments change. So this file
takes no constant from another, and reads everything else from records, by the fields' names.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

# What a row does.
WORK, START, WAIT = range(3)
# A wavelet is the id of a word, or MARKER.
MARKER, NONE, NEVER = -1, -1, 2**31 - 1
# No kernel's cores are ever this many steps apart.
STEPS_APART = 4096


class State(NamedTuple):
    """Arrays of the records that `state` describes."""

    counters: np.ndarray
    queues: np.ndarray
    edges: np.ndarray
    links: np.ndarray
    kernels: np.ndarray
    cores: np.ndarray
    # For each core, its microthreads.
    threads: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray
    rows: np.ndarray
    pool: np.ndarray
    # The queues that may hold a wavelet.
    busy: np.ndarray
    # For each kernel, its cores past each step.
    finishers: np.ndarray
    # (receiver, id, words heard before) where a run of ids begins.
    runs: np.ndarray
    # (row, step, cycle) where a kernel's first core ends a row, or (-1 - kernel, step, cycle) where
    # its last one ends a step.
    events: np.ndarray
    # This cycle's moves: over edges, and by cores.
    crossings: np.ndarray
    changes: np.ndarray


# Nothing here allocates, and counting references to arrays would take over half of the time.
_OPTIONS: dict[str, Any] = {"cache": True, "_nrt": False}
_compiled, _inlined = numba.njit(**_OPTIONS), numba.njit(**_OPTIONS, inline="always")


@_inlined
def _push(queues: Any, busy: Any, listed: int, number: int, wavelet: int) -> int:
    """Returns how many queues are now listed as busy."""
    queue = queues[number]
    if queue.held:
        queue.tail = wavelet
    else:
        queue.head = wavelet
    queue.held += 1
    if queue.listed:
        return listed
    queue.listed, busy[listed] = 1, number
    return listed + 1


@_inlined
def _pop(queue: Any) -> None:
    queue.head, queue.served = queue.tail, 0
    queue.held -= 1


@_inlined
def _log(table: Any, count: int, first: int, second: int, third: int) -> int:
    table[count, 0], table[count, 1], table[count, 2] = first, second, third
    return count + 1


@_compiled
def _request_links(state: Any, time: int) -> tuple[int, int]:
    """Lists the edges that a wavelet crosses in this cycle. Colors that want a link take turns.

    Returns their number, and when the first slow link that held one back is free.
    """
    queues, edges, busy, crossings = state.queues, state.edges, state.busy, state.crossings
    count, kept, free_at = 0, 0, NEVER
    for position in range(state.counters[0].busy):
        number = busy[position]
        queue = queues[number]
        if queue.held == 0:
            queue.listed = 0
            continue
        busy[kept], kept = number, kept + 1
        for way in range(queue.fan_out):
            at = np.uint32(queue.first_edge + way)
            edge = edges[at]
            taker = queues[edge.taker]
            if taker.held == 2 or taker.turn != edge.turn or queue.served & edge.bit:
                continue
            place = count
            if edge.link != NONE:
                link = state.links[edge.link]
                rank = edge.color - link.last_color - 1 & 31
                if link.free_at > time:
                    free_at = min(free_at, link.free_at)
                    continue
                if link.asked_at == time:
                    if rank >= link.rank:
                        continue
                    place = link.request
                link.asked_at, link.request, link.rank = time, place, rank
            elif edge.relay != NONE:
                core = state.cores[edge.relay]
                if core.relayed == time:
                    continue
                core.relayed = time
                if core.wake > time:
                    core.wake += 1
            crossings[place] = at
            count += place == count
    state.counters[0].busy = kept
    return count, free_at


@_compiled
def _move(state: Any, crossings: int, changes: int, time: int) -> None:
    queues, edges, busy, listed = state.queues, state.edges, state.busy, state.counters[0].busy
    for position in range(crossings):
        edge = edges[state.crossings[position]]
        queue, taker = queues[edge.giver], queues[edge.taker]
        wavelet = queue.head
        edge.load += 1
        if edge.link != NONE:
            link = state.links[edge.link]
            link.free_at, link.last_color = time + link.pace, edge.color
        # A multicast's head stays until every output has it.
        queue.served |= edge.bit
        if queue.served == queue.all_served:
            _pop(queue)
        if wavelet == MARKER:
            taker.turn = taker.turn + 1 if taker.turn + 1 < taker.fan_in else 0
            if taker.turn:
                continue
        listed = _push(queues, busy, listed, edge.taker, wavelet)
    for position in range(changes):
        change = state.changes[position]
        if change.wavelet == NEVER:
            _pop(queues[change.queue])
        else:
            listed = _push(queues, busy, listed, change.queue, change.wavelet)
    state.counters[0].busy = listed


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


@_compiled
def _run_cores(state: Any, time: int) -> tuple[int, bool, int]:
    """Returns the changes to queues, whether anything happened, and when the next core wakes."""
    cores, threads, queues, changes = state.cores, state.threads, state.queues, state.changes
    counters, count, progress, wake = state.counters[0], 0, False, NEVER
    for number in range(len(cores)):
        core = cores[number]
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
            sent, heard, to_send, to_hear = (
                thread.sent,
                thread.heard,
                thread.to_send,
                thread.to_hear,
            )
            sender, receiver = state.senders[thread.sender], state.receivers[thread.receiver]
            ready, dropped = True, False
            if to_hear:
                dropped = heard < thread.keep_from or heard >= thread.keep_to
                empty = queues[receiver.queue].held == 0
                starved |= empty
                ready = not empty and (can_hear or dropped)
            if to_send:
                ready = ready and can_send and queues[sender.queue].held < 2
                if thread.ahead != NONE and sent + 1 < to_send:
                    ready = ready and sent < thread.ahead + threads[number, t + 1].heard
            if not ready:
                continue
            if to_hear:
                wavelet = queues[receiver.queue].head
                if wavelet != MARKER and not dropped:
                    if wavelet != receiver.expected:
                        counters.runs = _log(
                            state.runs, counters.runs, thread.receiver, wavelet, receiver.heard
                        )
                    receiver.heard, receiver.expected = receiver.heard + 1, wavelet + 1
                changes[count].queue, changes[count].wavelet = receiver.queue, NEVER
                thread.heard, can_hear, count = heard + 1, can_hear and dropped, count + 1
            if to_send:
                wavelet = MARKER
                if sent + 1 < to_send:
                    wavelet = sender.first_id + sender.sent
                    sender.sent = sender.sent + 1 if sender.sent + 1 < sender.id_count else 0
                changes[count].queue, changes[count].wavelet = sender.queue, wavelet
                thread.sent, can_send, count = sent + 1, False, count + 1
            if thread.sent == to_send and thread.heard == to_hear:
                thread.active, core.running, core.awaited = 0, core.running - 1, NONE
            words += not dropped
        if core.wake > time:
            core.wake += words
            wake = min(wake, core.wake)
        elif words == 0 and running:
            core.starved += starved
            core.blocked += not starved
    return count, progress or count > 0, wake


@_compiled
def _skip(state: Any, time: int, cycles: int) -> None:
    """Counts cycles in which nothing moves to the cores that wait."""
    for number in range(len(state.cores)):
        core, starved = state.cores[number], False
        if core.wake <= time:
            for t in range(state.threads.shape[1]):
                thread = state.threads[number, t]
                if thread.active and thread.to_hear:
                    starved |= state.queues[state.receivers[thread.receiver].queue].held == 0
            core.starved += cycles * starved
            core.blocked += cycles * (not starved)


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
        crossings, free_at = _request_links(state, time)
        changes, progress, wake = _run_cores(state, time)
        _move(state, crossings, changes, time)
        counters.stepped += 1
        if progress or crossings:
            counters.time += 1
        elif min(wake, free_at) == NEVER:
            counters.stuck = 1
            return
        else:
            later = min(wake, free_at)
            _skip(state, time, later - time - 1)
            counters.time = later
