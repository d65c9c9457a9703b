"""A phase as the flat arrays that the cycle loop steps: only the routers and PEs in use."""

from typing import NamedTuple

import numpy as np

from wafer_model.actions import ABSENT, Stream
from wafer_model.errors import Error
from wafer_model.network import NONE, Ends
from wafer_model.phase import LoadedPhase
from wafer_model.program import Kernel, Recv

# The columns of `Machine.actions`. A count includes the end marker, and is 0 for no part.
SEND_COUNT, SEND_END, RECV_COUNT, RECV_END, RELAY, LEAD, NEXT_DELAY, NEXT_LEAD = range(8)


class Machine(NamedTuple):
    """Cores are PEs and the host's channel ends. Takers are the queues that take from a link:
    every router's queue for a color, then the top of each ramp down. Givers are the routers'
    queues, then the top of each ramp up."""

    # One row for each action of each core; a core's next action is `row_step` rows on.
    actions: np.ndarray
    first_row: np.ndarray
    row_step: np.ndarray
    action_count: np.ndarray
    first_delay: np.ndarray
    first_step: np.ndarray
    watched: np.ndarray
    leaders: np.ndarray
    # A sender's wavelets carry first_id + (words sent so far) % id_count.
    sender_core: np.ndarray
    first_id: np.ndarray
    id_count: np.ndarray
    receiver_core: np.ndarray
    # For each taker: (giver, link) of each input in turn, their number, and its color's bit.
    inputs: np.ndarray
    fan_in: np.ndarray
    color_bit: np.ndarray
    fan_out: np.ndarray
    link_pace: np.ndarray


def first_cores(kernels: tuple[Kernel, ...]) -> np.ndarray:
    return np.cumsum([0] + [kernel.width * kernel.height for kernel in kernels])


def _columns(kernel: Kernel, stream: Stream | None, ends: Ends) -> tuple[np.ndarray, np.ndarray]:
    members = np.arange(kernel.width * kernel.height)
    if stream is None:
        return np.zeros_like(members), np.zeros_like(members)
    found = ends.find(*kernel.coordinates(members), stream.color)
    words = stream.words.ravel()
    return words + 1, np.where(words != ABSENT, found, 0)


def _takers(loaded: LoadedPhase) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each taker's inputs, and the pace and the network's number of each link in use."""
    network, target = loaded.network, loaded.target
    turns = max(int(network.fan_in.max(initial=1)), 1)
    slots = np.argsort(network.inputs == NONE, 0, kind="stable")[:turns].astype(np.int8)
    givers = np.take_along_axis(network.inputs, slots, 0)
    links = np.where(givers == NONE, NONE, network.link_ids(network.x, network.y, slots))
    ramp_givers = np.full((turns, len(network.receivers)), NONE, np.int32)
    ramp_links = ramp_givers.astype(np.int64)
    ramp_givers[0], ramp_links[0] = network.receivers.node, network.receiver_links()
    givers, links = np.hstack([givers, ramp_givers]), np.hstack([links, ramp_links])
    ids = np.unique(links[links != NONE])
    links = np.searchsorted(ids, links).astype(np.int32)
    ends_x = np.concatenate([np.zeros_like(network.x), network.senders.x])
    paced = (givers != NONE) & ((ends_x[givers] < 0) | (ends_x[givers] >= target.width))
    paced[0, len(network) :] = (network.receivers.x < 0) | (network.receivers.x >= target.width)
    pace = np.ones(len(ids), np.int32)
    pace[links[paced]] = target.io_cycles_per_word
    return np.stack([np.maximum(givers, 0).T, links.T], -1), pace, ids


def build_machine(loaded: LoadedPhase) -> tuple[Machine, np.ndarray]:
    """The machine, and the network's number of each of its links."""
    network, kernels = loaded.network, loaded.kernels
    starts = first_cores(kernels)
    sizes = np.diff(starts)
    sender_core = np.zeros(len(network.senders), np.int32)
    receiver_core = np.zeros(len(network.receivers), np.int32)
    words = np.zeros(len(network.senders), np.int64)
    blocks = []
    for k, (kernel, actions) in enumerate(zip(kernels, loaded.actions)):
        for action, following in zip(actions, [*actions[1:], actions[0]]):
            block = np.empty((sizes[k], 8), np.int32)
            block[:, SEND_COUNT], block[:, SEND_END] = _columns(
                kernel, action.send, network.senders
            )
            block[:, RECV_COUNT], block[:, RECV_END] = _columns(
                kernel, action.recv, network.receivers
            )
            block[:, RELAY:] = action.relay, action.lead, following.delay, following.lead
            sending, hearing = (np.flatnonzero(block[:, c]) for c in (SEND_COUNT, RECV_COUNT))
            sender_core[block[sending, SEND_END]] = starts[k] + sending
            receiver_core[block[hearing, RECV_END]] = starts[k] + hearing
            words[block[sending, SEND_END]] += block[sending, SEND_COUNT] - 1
            blocks.append(block)
    # Two steps' worth of ids, so that a word of the wrong step cannot pass for the right one.
    id_count = np.maximum(2 * words, 1)
    if id_count.sum() >= 2**31:
        raise Error("a step moves over a billion words, too many to simulate. Use the fast engine.")
    counts = np.array([len(actions) for actions in loaded.actions])
    leads = [max(action.lead for action in actions) for actions in loaded.actions]
    drains = [k.on_host and any(isinstance(step, Recv) for step in k.program) for k in kernels]
    first_rows = np.cumsum(counts * sizes) - counts * sizes - starts[:-1]
    inputs, pace, link_ids = _takers(loaded)
    machine = Machine(
        actions=np.concatenate(blocks),
        first_row=np.repeat(first_rows, sizes) + np.arange(starts[-1]),
        row_step=np.repeat(sizes, sizes),
        action_count=np.repeat(counts, sizes),
        first_delay=np.repeat([actions[0].delay for actions in loaded.actions], sizes),
        first_step=-np.repeat(leads, sizes),
        watched=np.repeat(drains if any(drains) else [True] * len(kernels), sizes),
        leaders=starts[:-1],
        sender_core=sender_core,
        first_id=np.cumsum(id_count) - id_count,
        id_count=id_count,
        receiver_core=receiver_core,
        inputs=inputs,
        fan_in=np.append(network.fan_in, np.ones(len(receiver_core))).astype(np.int8),
        color_bit=np.uint32(1)
        << np.append(network.color, network.receivers.color).astype(np.uint32),
        fan_out=np.append(network.fan_out, np.ones(len(sender_core))).astype(np.int32),
        link_pace=pace,
    )
    return Machine(*(x.astype(np.int32) if x.dtype == np.int64 else x for x in machine)), link_ids
