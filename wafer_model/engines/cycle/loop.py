"""One clock cycle of every queue, link and core, and the jitted loop that repeats it.

All decisions of a cycle look at the queues as they stood when it began, so a wavelet moves one
queue a cycle, and a queue of two is just enough to keep a link busy.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wafer_model.engines.cycle import machine as m
from wafer_model.engines.cycle.machine import Machine

QUEUE_DEPTH = 2
MARKER, NOTHING = -1, -2
NEVER = 2**31 - 1
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Queues(NamedTuple):
    count: Any
    head: Any
    tail: Any

    @staticmethod
    def empty(*shape: int) -> "Queues":
        return Queues(
            jnp.zeros(shape, jnp.int8), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32)
        )

    def moved(self, pop: Array, push: Array, word: Array) -> "Queues":
        left = self.count - pop
        head = jnp.where(push & (left == 0), word, jnp.where(pop, self.tail, self.head))
        return Queues(left + push, head, jnp.where(push & (left == 1), word, self.tail))


class Cores(NamedTuple):
    action: Array
    step: Array
    wake: Array
    sent: Array
    heard: Array
    starved: Array
    blocked: Array


class State(NamedTuple):
    time: Array
    stuck: Array
    cores: Cores
    words_sent: Array
    ramps_up: tuple[Queues, ...]
    takers: Queues
    ramps_down: tuple[Queues, ...]
    # Which input each taker serves, and whether it has taken an odd number of wavelets.
    turn: Array
    taken_odd: Array
    # How many takers have copied each giver's head, and whether it has given an odd number.
    copies: Array
    given_odd: Array
    # For each link: the colors that go first, when it is free, and the wavelets it has carried.
    favoured: Array
    free_at: Array
    load: Array


class Log(NamedTuple):
    """One row for each cycle stepped: what each core heard, and where the step stood after it."""

    rows: Array
    heard: Array
    time: Array
    steps_out: Array
    leader_action: Array


def initial_state(machine: Machine, ramp_cycles: int) -> State:
    def zeros(like: Any, dtype: Any = jnp.int32) -> Array:
        return jnp.zeros(len(like), dtype)

    cores, senders, receivers = machine.first_row, machine.sender_core, machine.receiver_core
    step, wake = jnp.array(machine.first_step), jnp.array(machine.first_delay)
    return State(
        time=jnp.int32(0),
        stuck=jnp.bool_(False),
        cores=Cores(zeros(cores), step, wake, *(zeros(cores) for _ in range(4))),
        words_sent=zeros(senders),
        ramps_up=tuple(Queues.empty(len(senders)) for _ in range(ramp_cycles)),
        takers=Queues.empty(len(machine.fan_in)),
        ramps_down=tuple(Queues.empty(len(receivers)) for _ in range(ramp_cycles - 1)),
        turn=zeros(machine.fan_in, jnp.int8),
        taken_odd=zeros(machine.fan_in, bool),
        copies=zeros(machine.fan_out),
        given_odd=zeros(machine.fan_out, bool),
        favoured=zeros(machine.link_pace, jnp.uint32),
        free_at=zeros(machine.link_pace),
        load=zeros(machine.link_pace),
    )


def _pick(array: Any, index: Array) -> Array:
    if not len(array):
        return jnp.zeros((*index.shape, *array.shape[1:]), array.dtype)
    return array.at[index].get(**_IN_BOUNDS)


def _shift(
    stages: tuple[Queues, ...], push: Array, word: Array, pop: Array
) -> tuple[tuple[Queues, ...], Array]:
    """Moves wavelets down a ramp's queues, and says whether any moved between two of them."""
    moves = [(a.count > 0) & (b.count < QUEUE_DEPTH) for a, b in zip(stages, stages[1:])]
    words = [word, *(stage.head for stage in stages)]
    moved = tuple(q.moved(*move) for q, *move in zip(stages, [*moves, pop], [push, *moves], words))
    return moved, jnp.array([move.any() for move in moves], bool).any()


class _Crossing(NamedTuple):
    state: State
    given: Array
    push: Array
    word: Array
    any_crossed: Array


def _cross_links(machine: Machine, state: State, givers: Queues) -> _Crossing:
    """Each link carries one wavelet; the colors that want it take turns."""
    chosen = machine.inputs[:, 0]
    for turn in range(1, machine.inputs.shape[1]):
        chosen = jnp.where((state.turn == turn)[:, None], machine.inputs[:, turn], chosen)
    giver, link = chosen[:, 0], chosen[:, 1]
    offer = _pick(jnp.where(givers.count > 0, state.given_odd.astype(jnp.int8), 2), giver)
    # A multicast's head stays until every taker has it, so each must not take it twice.
    fresh = jnp.where(machine.fan_in > 1, offer != 2, offer == state.taken_odd)
    wants = fresh & (state.takers.count < QUEUE_DEPTH)
    asked = jnp.zeros_like(state.favoured).at[link].add(wants * machine.color_bit, **_IN_BOUNDS)
    asked = jnp.where(state.free_at <= state.time, asked, 0)
    asked = jnp.where(asked & state.favoured != 0, asked & state.favoured, asked)
    granted = asked & -asked
    used = granted != 0
    crosses = wants & (_pick(granted, link) == machine.color_bit)
    word = _pick(givers.head, giver)
    ends_turn = crosses & (word == MARKER)
    last_turn = state.turn == machine.fan_in - 1
    copies = state.copies.at[giver].add(crosses.astype(jnp.int32), **_IN_BOUNDS)
    given = copies == machine.fan_out
    state = state._replace(
        turn=jnp.where(ends_turn, jnp.where(last_turn, 0, state.turn + 1), state.turn),
        taken_odd=state.taken_odd ^ crosses,
        copies=jnp.where(given, 0, copies),
        given_odd=state.given_odd ^ given,
        favoured=jnp.where(used, -(granted << 1), state.favoured),
        free_at=jnp.where(used, state.time + machine.link_pace, state.free_at),
        load=state.load + used,
    )
    return _Crossing(state, given, crosses & ~(ends_turn & ~last_turn), word, used.any())


class _Issue(NamedTuple):
    cores: Cores
    # Per core: twice the end that it sends on, plus one for a marker; and the end that it hears.
    sends_on: Array
    hears_on: Array
    heard: Array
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
    offered = _pick(jnp.where(incoming.count > 0, incoming.head, NOTHING), row[:, m.RECV_END])
    sends = sending & (_pick(outgoing.count, row[:, m.SEND_END]) < QUEUE_DEPTH)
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
    return _Issue(
        cores._replace(
            action=jnp.where(wraps, 0, cores.action + done),
            step=step,
            wake=jnp.where(done, time + moved + delay, cores.wake),
            sent=jnp.where(done, 0, sent),
            heard=jnp.where(done, 0, heard),
        ),
        sends_on=jnp.where(sends, 2 * row[:, m.SEND_END] + (sent == to_send), -1),
        hears_on=jnp.where(hears, row[:, m.RECV_END], -1),
        heard=jnp.where(hears, offered, NOTHING),
        starved=starved,
        blocked=sending & ~moved & ~starved,
        any_progress=(moved | done).any(),
    )


def _cycle(machine: Machine, state: State) -> tuple[State, Array]:
    routers = len(machine.fan_in) - len(machine.receiver_core)
    ramp_top = Queues(*(part[routers:] for part in state.takers))
    down = (ramp_top, *state.ramps_down)
    issue = _run_cores(machine, state.cores, state.time, state.ramps_up[0], down[-1])
    givers = Queues(
        *(jnp.concatenate([a[:routers], b]) for a, b in zip(state.takers, state.ramps_up[-1]))
    )
    state, given, push, word, any_crossed = _cross_links(machine, state, givers)

    sends_on = _pick(issue.sends_on, machine.sender_core)
    pushed, is_word = sends_on >> 1 == jnp.arange(len(sends_on)), sends_on & 1 == 0
    new_word = jnp.where(is_word, machine.first_id + state.words_sent, MARKER)
    words_sent = state.words_sent + (pushed & is_word)
    ramps_up, went_up = _shift(state.ramps_up, pushed, new_word, given[routers:])
    popped = _pick(issue.hears_on, machine.receiver_core) == jnp.arange(len(machine.receiver_core))
    down, went_down = _shift(down, push[routers:], word[routers:], popped)
    in_routers = Queues(*(part[:routers] for part in state.takers))
    in_routers = in_routers.moved(given[:routers], push[:routers], word[:routers])

    def skip() -> Array:
        times = (issue.cores.wake, state.free_at)
        return jnp.minimum(*(jnp.where(t > state.time, t, NEVER).min(initial=NEVER) for t in times))

    active = issue.any_progress | any_crossed | went_up | went_down
    time = lax.cond(active, lambda: state.time + 1, skip)
    elapsed = jnp.where(time == NEVER, 0, time - state.time)
    cores = issue.cores
    state = state._replace(
        time=state.time + elapsed,
        stuck=time == NEVER,
        cores=cores._replace(
            starved=cores.starved + elapsed * issue.starved,
            blocked=cores.blocked + elapsed * issue.blocked,
        ),
        words_sent=jnp.where(words_sent == machine.id_count, 0, words_sent),
        ramps_up=ramps_up,
        takers=Queues(*map(jnp.concatenate, zip(in_routers, down[0]))),
        ramps_down=down[1:],
    )
    return state, issue.heard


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
        state, heard = _cycle(machine, before)
        steps_out = jnp.where(machine.watched, state.cores.step, NEVER).min()
        entries = (heard, before.time, steps_out, _pick(state.cores.action, machine.leaders))
        columns = (
            lax.dynamic_update_index_in_dim(c, e, log.rows, 0) for c, e in zip(log[1:], entries)
        )
        return state, Log(log.rows + 1, *columns)

    shapes = ((rows, len(machine.first_row)), (rows,), (rows,), (rows, len(machine.leaders)))
    log = Log(jnp.int32(0), *(jnp.zeros(shape, jnp.int32) for shape in shapes))
    return lax.while_loop(running, cycle, (state, log))
