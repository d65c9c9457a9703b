"""One clock cycle of every queue, link and core, and the compiled loop that repeats it.

All decisions of a cycle look at the queues as they stood when it began, so a wavelet moves one
queue a cycle, and a queue of two is just enough to keep a link busy. A core takes in one word and
sends out one in a cycle, and each word that a microthread moves costs the main thread a cycle.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from wafer_model.engines.cycle import microcode as m
from wafer_model.engines.cycle.microcode import Microcode
from wafer_model.engines.cycle.queues import Queues

# A wavelet is the id of a word, or MARKER.
MARKER, NONE, NEVER = -1, -1, 2**31 - 1
# The fields of a queue: its wavelets, the input that it serves, its edges that have the head.
HEAD, TAIL, HELD, TURN, SERVED, LISTED = range(6)
# Of a core. It works until WAKE and then takes ROW. A relay had its ramps in the cycle RELAYED.
ROW, STEP, BEGUN, WAKE, RUNNING, RELAYED, STARVED, BLOCKED = range(8)
# Of a microthread, after the row's own columns.
ACTIVE, SENT, HEARD = m.KIND, m.CYCLES, m.THREAD
# Of a link: when it is free, the color that had it last, and this cycle's best request.
FREE_AT, LAST_COLOR, ASKED_AT, REQUEST, RANK = range(5)
# Of the counters.
TIME, STEPPED, STUCK, BUSY_QUEUES, RUNS, EVENTS = range(6)


class State(NamedTuple):
    counters: np.ndarray
    queues: np.ndarray
    busy: np.ndarray
    links: np.ndarray
    loads: np.ndarray
    cores: np.ndarray
    threads: np.ndarray
    # For each sender, its words so far. For each receiver, those, and the id that would be next.
    words_sent: np.ndarray
    heard: np.ndarray
    # For each kernel: the steps that all its cores have ended, and its cores past each step.
    steps_done: np.ndarray
    finishers: np.ndarray
    # (receiver, id, words heard before) where a run of ids begins.
    runs: np.ndarray
    # (row, step, cycle) where a kernel's first core ends a row, or (-1 - kernel, step, cycle) where
    # its last one ends a step.
    events: np.ndarray
    # This cycle's moves: (edge, queue) over links, and (queue, wavelet or NEVER to pop) by cores.
    crossings: np.ndarray
    changes: np.ndarray


_STEPS_APART = 4096


def initial_state(queues: Queues, code: Microcode) -> State:
    def zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.int32)

    count, kernels = len(code.kernel_of), len(code.first_row) - 1
    cores, links = zeros(count, 8), zeros(len(queues.link_pace), 5)
    cores[:, ROW], cores[:, RELAYED], links[:, ASKED_AT] = (
        code.first_row[code.kernel_of],
        NONE,
        NONE,
    )
    cores[:, STEP] = -np.maximum.reduceat(code.rows[:, m.LEAD], code.first_row[:-1])[code.kernel_of]
    heard = zeros(len(queues.outlet), 2)
    heard[:, 1] = NONE
    return State(
        np.zeros(6, np.int64),
        zeros(len(queues.fan_in), 6),
        zeros(len(queues.fan_in)),
        links,
        zeros(len(queues.taker)),
        cores,
        zeros(count, int(code.rows[:, m.THREAD].max()) + 2, m.COLUMNS),
        zeros(len(queues.inlet)),
        heard,
        zeros(kernels),
        zeros(kernels, _STEPS_APART),
        zeros(2 * count + (1 << 16), 3),
        zeros(2 * (len(code.rows) + kernels) + (1 << 16), 3),
        zeros(len(queues.taker), 2),
        zeros(count * (int(code.rows[:, m.THREAD].max()) + 3), 2),
    )


@numba.njit(cache=True, inline="always")
def _push(queues: Any, busy: Any, counters: Any, queue: int, wavelet: int) -> None:
    queues[queue, HEAD + queues[queue, HELD]] = wavelet
    queues[queue, HELD] += 1
    if not queues[queue, LISTED]:
        queues[queue, LISTED], busy[counters[BUSY_QUEUES]] = 1, queue
        counters[BUSY_QUEUES] += 1


@numba.njit(cache=True, inline="always")
def _pop(queues: Any, queue: int) -> None:
    queues[queue, HEAD], queues[queue, SERVED] = queues[queue, TAIL], 0
    queues[queue, HELD] -= 1


@numba.njit(cache=True, inline="always")
def _log(events: Any, counters: Any, row: int, step: int, time: int) -> None:
    events[counters[EVENTS], 0], events[counters[EVENTS], 1] = row, step
    events[counters[EVENTS], 2] = time
    counters[EVENTS] += 1


@numba.njit(cache=True)
def _request_links(graph: Any, state: Any, time: int) -> tuple[int, int]:
    """Lists the edges that a wavelet crosses in this cycle. Colors that want a link take turns.

    Returns their number, and when the first slow link that held one back is free.
    """
    queues, busy, links, crossings = state.queues, state.busy, state.links, state.crossings
    first_edge, takers, turns, edge_links, relays = (
        graph.first_edge,
        graph.taker,
        graph.turn,
        graph.link,
        graph.relay,
    )
    cores, count, kept, free_at = state.cores, 0, 0, NEVER
    for position in range(state.counters[BUSY_QUEUES]):
        queue = busy[position]
        # A core empties the queue at the foot of a ramp, which has no edges.
        if queues[queue, HELD] == 0 or first_edge[queue] == first_edge[queue + 1]:
            queues[queue, LISTED] = 0
            continue
        busy[kept], kept = queue, kept + 1
        for edge in range(first_edge[queue], first_edge[queue + 1]):
            taker, link = takers[edge], edge_links[edge]
            if queues[taker, HELD] == 2 or queues[taker, TURN] != turns[edge]:
                continue
            if queues[queue, SERVED] >> edge - first_edge[queue] & 1:
                continue
            place = count
            if link != NONE:
                rank = graph.color[edge] - links[link, LAST_COLOR] - 1 & 31
                if links[link, FREE_AT] > time:
                    free_at = min(free_at, links[link, FREE_AT])
                    continue
                if links[link, ASKED_AT] == time:
                    if rank >= links[link, RANK]:
                        continue
                    place = links[link, REQUEST]
                links[link, ASKED_AT], links[link, REQUEST], links[link, RANK] = time, place, rank
            elif relays[edge] != NONE:
                core = relays[edge]
                if cores[core, RELAYED] == time:
                    continue
                cores[core, RELAYED] = time
                if cores[core, WAKE] > time:
                    cores[core, WAKE] += 1
            crossings[place, 0], crossings[place, 1] = edge, queue
            count += place == count
    state.counters[BUSY_QUEUES] = kept
    return count, free_at


@numba.njit(cache=True)
def _cross(graph: Any, state: Any, count: int, time: int) -> None:
    queues, crossings, links, busy, counters = (
        state.queues,
        state.crossings,
        state.links,
        state.busy,
        state.counters,
    )
    first_edge, takers, fan_in, edge_links, loads = (
        graph.first_edge,
        graph.taker,
        graph.fan_in,
        graph.link,
        state.loads,
    )
    for position in range(count):
        edge, queue = crossings[position, 0], crossings[position, 1]
        taker, link, wavelet = takers[edge], edge_links[edge], queues[queue, HEAD]
        loads[edge] += 1
        if link != NONE:
            links[link, FREE_AT], links[link, LAST_COLOR] = (
                time + graph.link_pace[link],
                graph.color[edge],
            )
        # A multicast's head stays until every output has it.
        queues[queue, SERVED] |= 1 << edge - first_edge[queue]
        if queues[queue, SERVED] + 1 == 1 << first_edge[queue + 1] - first_edge[queue]:
            _pop(queues, queue)
        if wavelet == MARKER:
            queues[taker, TURN] = (queues[taker, TURN] + 1) % fan_in[taker]
            if queues[taker, TURN]:
                continue
        _push(queues, busy, counters, taker, wavelet)


@numba.njit(cache=True)
def _run_main(code: Any, state: Any, core: int, time: int) -> bool:
    """Takes a core's main thread as far as it can go now. Returns whether it moved."""
    cores, rows, kernel, member = state.cores, code.rows, code.kernel_of[core], code.member[core]
    threads, counters, moved = state.threads, state.counters, False
    while cores[core, WAKE] <= time:
        row, step = cores[core, ROW], cores[core, STEP]
        if row == code.first_row[kernel + 1]:
            cores[core, ROW], cores[core, STEP] = code.first_row[kernel], step + 1
            if step >= 0:
                slot = step % _STEPS_APART
                state.finishers[kernel, slot] += 1
                size = np.searchsorted(code.kernel_of, kernel + 1) - (core - member)
                if state.finishers[kernel, slot] == size:
                    state.finishers[kernel, slot], state.steps_done[kernel] = 0, step + 1
                    _log(state.events, counters, -1 - kernel, step, time)
            # A step takes a cycle at least, even if it has nothing to do.
            cores[core, WAKE], cores[core, BEGUN] = max(time, cores[core, BEGUN] + 1), time
            moved = True
            continue
        # Before its first step a kernel only does the receives that prefetch.
        kind, thread, due = rows[row, m.KIND], rows[row, m.THREAD], step + rows[row, m.LEAD] >= 0
        if kind != m.WORK and threads[core, thread, ACTIVE] and (due or kind == m.WAIT):
            break
        if due and kind == m.WORK:
            cores[core, WAKE] = time + rows[row, m.CYCLES]
        elif due and kind == m.START:
            for column in range(m.SEND_END, m.COLUMNS):
                threads[core, thread, column] = code.pool[rows[row, column] + member]
            threads[core, thread, SENT] = threads[core, thread, HEARD] = 0
            if threads[core, thread, m.SEND_COUNT] or threads[core, thread, m.RECV_COUNT]:
                threads[core, thread, ACTIVE] = 1
                cores[core, RUNNING] += 1
        if due and member == 0:
            _log(state.events, counters, row, step, time)
        cores[core, ROW], moved = row + 1, True
    return moved


@numba.njit(cache=True)
def _run_cores(graph: Any, code: Any, state: Any, time: int) -> tuple[int, bool, int]:
    """Returns the changes to queues, whether anything happened, and when the next core wakes."""
    cores, threads, queues, changes = state.cores, state.threads, state.queues, state.changes
    heard, words_sent, runs, counters = state.heard, state.words_sent, state.runs, state.counters
    inlets, outlets, first_id, id_count = graph.inlet, graph.outlet, code.first_id, code.id_count
    rows, count, progress, wake = code.rows, 0, False, NEVER
    for core in range(len(cores)):
        if cores[core, WAKE] <= time:
            row = min(cores[core, ROW], len(rows) - 1)
            if not (rows[row, m.KIND] == m.WAIT and threads[core, rows[row, m.THREAD], ACTIVE]):
                progress |= _run_main(code, state, core, time)
        words, starved, left = 0, False, cores[core, RUNNING]
        can_hear = can_send = cores[core, RELAYED] != time
        for t in range(threads.shape[1] if left else 0):
            if not threads[core, t, ACTIVE]:
                continue
            sent, got = threads[core, t, SENT], threads[core, t, HEARD]
            to_send, to_hear = threads[core, t, m.SEND_COUNT], threads[core, t, m.RECV_COUNT]
            sender, receiver = threads[core, t, m.SEND_END], threads[core, t, m.RECV_END]
            ready, dropped = True, False
            if to_hear:
                dropped = got < threads[core, t, m.KEEP_FROM] or got >= threads[core, t, m.KEEP_TO]
                starved |= queues[outlets[receiver], HELD] == 0
                ready = queues[outlets[receiver], HELD] > 0 and (can_hear or dropped)
            if to_send:
                ready = ready and can_send and queues[inlets[sender], HELD] < 2
                ahead = threads[core, t, m.AHEAD]
                if ahead != NONE and sent + 1 < to_send:
                    ready = ready and sent < ahead + threads[core, t + 1, HEARD]
            if not ready:
                continue
            if to_hear:
                wavelet = queues[outlets[receiver], HEAD]
                if wavelet != MARKER and not dropped:
                    if wavelet != heard[receiver, 1]:
                        run = counters[RUNS]
                        runs[run, 0], runs[run, 1], runs[run, 2] = (
                            receiver,
                            wavelet,
                            heard[receiver, 0],
                        )
                        counters[RUNS] += 1
                    heard[receiver, 0], heard[receiver, 1] = heard[receiver, 0] + 1, wavelet + 1
                changes[count, 0], changes[count, 1], count = outlets[receiver], NEVER, count + 1
                threads[core, t, HEARD], can_hear = got + 1, can_hear and dropped
            if to_send:
                wavelet = MARKER
                if sent + 1 < to_send:
                    wavelet = first_id[sender] + words_sent[sender]
                    words_sent[sender] += 1 - id_count[sender] * (
                        words_sent[sender] + 1 == id_count[sender]
                    )
                changes[count, 0], changes[count, 1], count = inlets[sender], wavelet, count + 1
                threads[core, t, SENT], can_send = sent + 1, False
            if threads[core, t, SENT] == to_send and threads[core, t, HEARD] == to_hear:
                threads[core, t, ACTIVE] = 0
                cores[core, RUNNING] -= 1
            words += not dropped
        if cores[core, WAKE] > time:
            cores[core, WAKE] += words
            wake = min(wake, cores[core, WAKE])
        elif words == 0 and left:
            cores[core, STARVED if starved else BLOCKED] += 1
    return count, progress or count > 0, wake


@numba.njit(cache=True)
def _skip(graph: Any, state: Any, time: int, cycles: int) -> None:
    """Counts cycles in which nothing moves to the cores that wait."""
    cores, threads = state.cores, state.threads
    for core in range(len(cores)):
        if cores[core, WAKE] <= time:
            starved = False
            for t in range(threads.shape[1]):
                if threads[core, t, ACTIVE] and threads[core, t, m.RECV_COUNT]:
                    starved |= state.queues[graph.outlet[threads[core, t, m.RECV_END]], HELD] == 0
            cores[core, STARVED if starved else BLOCKED] += cycles


@numba.njit(cache=True)
def advance(graph: Any, code: Any, state: Any, steps: int, limit: int, most: int) -> None:
    """Up to `most` cycles; fewer once every core has done `steps`, all are stuck, time is up or a
    log is nearly full."""
    counters = state.counters
    counters[RUNS] = counters[EVENTS] = 0
    for _ in range(most):
        time = counters[TIME]
        full = 2 * counters[RUNS] > len(state.runs) or 2 * counters[EVENTS] > len(state.events)
        if full or time >= limit or state.steps_done.min() >= steps:
            return
        crossings, free_at = _request_links(graph, state, time)
        changes, progress, wake = _run_cores(graph, code, state, time)
        _cross(graph, state, crossings, time)
        queues, changed, busy = state.queues, state.changes, state.busy
        for position in range(changes):
            if changed[position, 1] == NEVER:
                _pop(queues, changed[position, 0])
            else:
                _push(queues, busy, counters, changed[position, 0], changed[position, 1])
        counters[STEPPED] += 1
        if progress or crossings:
            counters[TIME] += 1
        elif min(wake, free_at) == NEVER:
            counters[STUCK] = 1
            return
        else:
            later = min(wake, free_at)
            _skip(graph, state, time, later - time - 1)
            counters[TIME] = later
