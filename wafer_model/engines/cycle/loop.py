"""One clock cycle of every queue, link and core, and the jitted loop that repeats it.

All decisions of a cycle look at the queues as they stood when it began, so a wavelet moves one
queue a cycle, and a queue of two is just enough to keep a link busy.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wafer_model.engines.cycle import machine as m
from wafer_model.engines.cycle.machine import Inlets, Machine

MARKER, NOTHING = -1, -2
NEVER = 2**31 - 1
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Queues(NamedTuple):
    """Queues of two wavelets each. A wavelet is the id of a word, or MARKER."""

    head: Array
    tail: Array

    @staticmethod
    def empty(count: int) -> "Queues":
        return Queues(jnp.full(count, NOTHING, jnp.int32), jnp.full(count, NOTHING, jnp.int32))

    @property
    def has_room(self) -> Array:
        return self.tail == NOTHING

    def moved(self, pop: Array, word: Array) -> "Queues":
        """Drops the head where `pop`, and appends `word` where that is not NOTHING."""
        head, tail = jnp.where(pop, self.tail, self.head), jnp.where(pop, NOTHING, self.tail)
        first = head == NOTHING
        return Queues(
            jnp.where(first, word, head), jnp.where(first, NOTHING, jnp.maximum(tail, word))
        )


class Crossings(NamedTuple):
    """For each inlet: the input that it serves, and whether it has taken an odd number of wavelets.
    For each link: the colors that go first, when it is free, and the wavelets it has carried."""

    turn: Array
    taken_odd: Array
    favoured: Array
    free_at: Array
    load: Array


class Cores(NamedTuple):
    action: Array
    step: Array
    wake: Array
    sent: Array
    heard: Array
    starved: Array
    blocked: Array
    # The words heard so far, and the id that would continue their run.
    total: Array
    follows: Array


class State(NamedTuple):
    time: Array
    stuck: Array
    cores: Cores
    words_sent: Array
    ramps_up: tuple[Queues, ...]
    routers: Queues
    ramps_down: tuple[Queues, ...]
    into_routers: Crossings
    into_ramps: Crossings
    # For each giver: twice its head, plus one if it has given an odd number of wavelets; and how
    # many of its outputs have that head already.
    offers: Array
    copies: Array


class Log(NamedTuple):
    """One row for each cycle stepped: where a core heard an id that does not follow from its last,
    that id and the words heard before it; and where the step stood afterwards."""

    rows: Array
    new_run: Array
    total: Array
    time: Array
    steps_out: Array
    leader_action: Array


def initial_state(machine: Machine, ramp_cycles: int) -> State:
    def zeros(like: Any, dtype: Any = jnp.int32) -> Array:
        return jnp.zeros(len(like), dtype)

    def crossings(inlets: Inlets) -> Crossings:
        queues, links = inlets.fan_in, inlets.link_pace
        return Crossings(
            zeros(queues, jnp.int8),
            zeros(queues, bool),
            zeros(links, jnp.uint32),
            zeros(links),
            zeros(links),
        )

    cores, senders, receivers = machine.first_row, machine.sender_core, machine.receiver_core
    step, wake = jnp.array(machine.first_step), jnp.array(machine.first_delay)
    return State(
        time=jnp.int32(0),
        stuck=jnp.bool_(False),
        cores=Cores(*(zeros(cores) for _ in Cores._fields))._replace(
            step=step, wake=wake, follows=zeros(cores) + NOTHING
        ),
        words_sent=zeros(senders),
        ramps_up=tuple(Queues.empty(len(senders)) for _ in range(ramp_cycles)),
        routers=Queues.empty(len(machine.routers.fan_in)),
        ramps_down=tuple(Queues.empty(len(receivers)) for _ in range(ramp_cycles)),
        into_routers=crossings(machine.routers),
        into_ramps=crossings(machine.ramps),
        offers=zeros(machine.fan_out) + 2 * NOTHING,
        copies=zeros(machine.fan_out, jnp.int8),
    )


def _pick(array: Any, index: Any) -> Array:
    if not len(array):
        return jnp.zeros((*index.shape, *array.shape[1:]), array.dtype)
    return array.at[index].get(**_IN_BOUNDS)


def _shift(stages: tuple[Queues, ...], word: Array, pop: Array) -> tuple[tuple[Queues, ...], Array]:
    """Moves wavelets along a ramp's queues, and says whether any moved between two of them."""
    moves = [(a.head != NOTHING) & b.has_room for a, b in itertools.pairwise(stages)]
    words = [word, *(jnp.where(move, stage.head, NOTHING) for move, stage in zip(moves, stages))]
    moved = tuple(map(Queues.moved, stages, [*moves, pop], words))
    return moved, jnp.array([move.any() for move in moves], bool).any()


def _cross(
    inlets: Inlets, before: Crossings, room: Array, state: State, copies: Array
) -> tuple[Crossings, Array, Array, Array]:
    """Each link carries one wavelet; the colors that want it take turns.

    Also returns the word that enters each inlet, `copies` with those counted, and whether any did.
    """
    giver, link = inlets.givers[0], inlets.links[0]
    for turn in range(1, len(inlets.givers)):
        giver = jnp.where(before.turn == turn, inlets.givers[turn], giver)
        link = jnp.where(before.turn == turn, inlets.links[turn], link)
    offer = _pick(state.offers, giver)
    word = offer >> 1
    # A multicast's head stays until every output has it, so none may take it twice.
    fresh = (inlets.fan_in > 1) | ((offer & 1) == before.taken_odd)
    wish = jnp.where((word != NOTHING) & fresh & room, inlets.color_bit, 0)
    asked = jnp.zeros_like(before.favoured).at[link].add(wish, **_IN_BOUNDS)
    asked = jnp.where(before.free_at <= state.time, asked, 0)
    asked = jnp.where(asked & before.favoured != 0, asked & before.favoured, asked)
    granted = asked & -asked
    used, crosses = granted != 0, _pick(granted, link) & wish != 0
    ends_turn, last_turn = crosses & (word == MARKER), before.turn == inlets.fan_in - 1
    after = Crossings(
        turn=jnp.where(ends_turn, jnp.where(last_turn, 0, before.turn + 1), before.turn),
        taken_odd=before.taken_odd ^ crosses,
        favoured=jnp.where(used, -(granted << 1), before.favoured),
        free_at=jnp.where(used, state.time + inlets.link_pace, before.free_at),
        load=before.load + used,
    )
    entering = jnp.where(crosses & (last_turn | ~ends_turn), word, NOTHING)
    return after, entering, copies.at[giver].add(crosses.astype(jnp.int8), **_IN_BOUNDS), used.any()


class _Issue(NamedTuple):
    cores: Cores
    # Per core: twice the end that it sends on, plus one for a marker; and the end that it hears.
    sends_on: Array
    hears_on: Array
    new_run: Array
    starved: Array
    blocked: Array
    any_progress: Array


def _run_cores(
    machine: Machine, cores: Cores, time: Array, outgoing: Queues, incoming: Queues
) -> _Issue:
    row = _pick(machine.actions, machine.first_row + cores.action * machine.row_step)
    # Before its first step a kernel only does the receives that have a lead.
    due = cores.step + row[:, m.LEAD] >= 0
    to_send, to_hear = row[:, m.SEND_COUNT] * due, row[:, m.RECV_COUNT] * due
    awake = time >= cores.wake
    sending, hearing = awake & (cores.sent < to_send), awake & (cores.heard < to_hear)
    offered = _pick(incoming.head, row[:, m.RECV_END])
    sends = sending & (_pick(outgoing.tail, row[:, m.SEND_END]) == NOTHING)
    hears = hearing & (offered != NOTHING)
    held = (row[:, m.RELAY] != 0) & ((sends != sending) | (hears != hearing))
    sends, hears = sends & ~held, hears & ~held
    sent, heard = cores.sent + sends, cores.heard + hears
    moved = sends | hears
    done = awake & (sent == to_send) & (heard == to_hear)
    wraps = done & (cores.action == machine.action_count - 1)
    step = cores.step + wraps
    delay = row[:, m.NEXT_DELAY] * (step + row[:, m.NEXT_LEAD] >= 0)
    starved = hearing & (offered == NOTHING) & ~moved
    is_word = hears & (offered != MARKER)
    return _Issue(
        cores._replace(
            action=jnp.where(wraps, 0, cores.action + done),
            step=step,
            wake=jnp.where(done, time + moved + delay, cores.wake),
            sent=jnp.where(done, 0, sent),
            heard=jnp.where(done, 0, heard),
            total=cores.total + is_word,
            follows=jnp.where(is_word, offered + 1, cores.follows),
        ),
        sends_on=jnp.where(sends, 2 * row[:, m.SEND_END] + (sent == to_send), -1),
        hears_on=jnp.where(hears, row[:, m.RECV_END], -1),
        new_run=jnp.where(is_word & (offered != cores.follows), offered, NOTHING),
        starved=starved,
        blocked=sending & ~moved & ~starved,
        any_progress=(moved | done).any(),
    )


def _cycle(machine: Machine, state: State) -> tuple[State, Array]:
    up, routers, down = state.ramps_up, state.routers, state.ramps_down
    issue = _run_cores(machine, state.cores, state.time, up[0], down[-1])
    into_routers, to_routers, copies, crossed = _cross(
        machine.routers, state.into_routers, routers.has_room, state, state.copies
    )
    into_ramps, to_ramps, copies, delivered = _cross(
        machine.ramps, state.into_ramps, down[0].has_room, state, copies
    )
    given, count = copies == machine.fan_out, len(routers.head)

    sends_on = _pick(issue.sends_on, machine.sender_core)
    pushed, is_word = sends_on >> 1 == jnp.arange(len(sends_on)), sends_on & 1 == 0
    sent = jnp.where(
        pushed, jnp.where(is_word, machine.first_id + state.words_sent, MARKER), NOTHING
    )
    words_sent = state.words_sent + (pushed & is_word)
    popped = _pick(issue.hears_on, machine.receiver_core) == jnp.arange(len(machine.receiver_core))
    up, went_up = _shift(up, sent, given[count:])
    down, went_down = _shift(down, to_ramps, popped)
    routers = routers.moved(given[:count], to_routers)
    heads = jnp.concatenate([routers.head, up[-1].head])

    def skip() -> Array:
        times = (issue.cores.wake, into_routers.free_at, into_ramps.free_at)
        return jnp.array(
            [jnp.where(t > state.time, t, NEVER).min(initial=NEVER) for t in times]
        ).min()

    active = issue.any_progress | crossed | delivered | went_up | went_down
    time = lax.cond(active, lambda: state.time + 1, skip)
    elapsed = jnp.where(time == NEVER, 0, time - state.time)
    cores = issue.cores
    state = State(
        time=state.time + elapsed,
        stuck=time == NEVER,
        cores=cores._replace(
            starved=cores.starved + elapsed * issue.starved,
            blocked=cores.blocked + elapsed * issue.blocked,
        ),
        words_sent=jnp.where(words_sent == machine.id_count, 0, words_sent),
        ramps_up=up,
        routers=routers,
        ramps_down=down,
        into_routers=into_routers,
        into_ramps=into_ramps,
        offers=2 * heads + ((state.offers & 1) ^ given),
        copies=jnp.where(given, 0, copies),
    )
    return state, issue.new_run


@functools.partial(jax.jit, static_argnames="rows", donate_argnames="state")
def advance(machine: Machine, state: State, steps: int, limit: int, rows: int) -> tuple[State, Log]:
    """Up to `rows` cycles; fewer once every core has done `steps`, all are stuck, or time is up."""

    def running(carry: tuple[State, Log]) -> Array:
        state, log = carry
        return (
            (log.rows < rows)
            & ~state.stuck
            & (state.time < limit)
            & (state.cores.step.min() < steps)
        )

    def cycle(carry: tuple[State, Log]) -> tuple[State, Log]:
        before, log = carry
        state, new_run = _cycle(machine, before)
        steps_out = jnp.where(machine.watched, state.cores.step, NEVER).min()
        entries = (
            new_run,
            before.cores.total,
            before.time,
            steps_out,
            _pick(state.cores.action, machine.leaders),
        )
        columns = (
            lax.dynamic_update_index_in_dim(c, e, log.rows, 0) for c, e in zip(log[1:], entries)
        )
        return state, Log(log.rows + 1, *columns)

    per_core = (rows, len(machine.first_row))
    shapes = (per_core, per_core, (rows,), (rows,), (rows, len(machine.leaders)))
    log = Log(jnp.int32(0), *(jnp.zeros(shape, jnp.int32) for shape in shapes))
    return lax.while_loop(running, cycle, (state, log))
