"""A phase as the flat arrays that the cycle loop steps: only the routers and PEs in use."""

from typing import NamedTuple

import numpy as np

from wafer_model.errors import Error
from wafer_model.loader.actions import ABSENT, Stream
from wafer_model.loader.network import NONE, Ends, Network
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.kernel import Kernel, Recv
from wafer_model.target import Target

# The columns of `Machine.actions`. A count includes the end marker, and is 0 for no part.
SEND_COUNT, SEND_END, RECV_COUNT, RECV_END, RELAY, LEAD, NEXT_DELAY, NEXT_LEAD = range(8)
MOST_IDS = 2**30 - 1


class Inlets(NamedTuple):
    """Queues that take wavelets from links. `givers[turn]` and `links[turn]` are each one's input
    in that turn; a giver is a router's queue, or after those the top of a ramp up."""

    givers: tuple[np.ndarray, ...]
    links: tuple[np.ndarray, ...]
    fan_in: np.ndarray
    color_bit: np.ndarray
    link_pace: np.ndarray


class Machine(NamedTuple):
    """Cores are PEs and the host's ends of I/O channels."""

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
    # Every router's queue for each of its colors, and the top of every ramp down.
    routers: Inlets
    ramps: Inlets
    fan_out: np.ndarray


def first_cores(kernels: tuple[Kernel, ...]) -> np.ndarray:
    return np.cumsum([0] + [kernel.width * kernel.height for kernel in kernels])


def _columns(kernel: Kernel, stream: Stream | None, ends: Ends) -> tuple[np.ndarray, np.ndarray]:
    members = np.arange(kernel.width * kernel.height)
    if stream is None:
        return np.zeros_like(members), np.zeros_like(members)
    found = ends.find(*kernel.coordinates(members), stream.color)
    words = stream.words.ravel()
    return words + 1, np.where(words != ABSENT, found, 0)


def _inlets(
    givers: np.ndarray, links: np.ndarray, paces: np.ndarray, colors: np.ndarray
) -> tuple[Inlets, np.ndarray]:
    """Numbers the links in use from 0, and also returns the network's number of each."""
    present = givers != NONE
    ids = np.unique(links[present])
    links = np.where(present, np.searchsorted(ids, links), 0).astype(np.int32)
    pace = np.ones(len(ids), np.int32)
    pace[links[present]] = paces[present]
    bits = np.uint32(1) << colors.astype(np.uint32)
    fan_in = present.sum(0).astype(np.int8)
    return Inlets(tuple(np.maximum(givers, 0)), tuple(links), fan_in, bits, pace), ids


def _pace(x: np.ndarray, target: Target) -> np.ndarray:
    return np.where((x < 0) | (x >= target.width), target.io_cycles_per_word, 1).astype(np.int32)


def _router_inlets(network: Network) -> tuple[Inlets, np.ndarray]:
    turns = int(network.fan_in.max(initial=1))
    slots = np.argsort(network.inputs == NONE, 0, kind="stable")[:turns]
    givers = np.take_along_axis(network.inputs, slots, 0)
    paces = _pace(np.append(network.x, network.senders.x), network.target)[givers]
    return _inlets(givers, network.link_ids(network.x, network.y, slots), paces, network.color)


def _ramp_inlets(network: Network) -> tuple[Inlets, np.ndarray]:
    ends = network.receivers
    columns = (ends.node, network.receiver_links(), _pace(ends.x, network.target))
    givers, links, paces = (column[None] for column in columns)
    return _inlets(givers, links, paces, ends.color)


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
    if id_count.sum() >= MOST_IDS:
        raise Error(
            "a step moves over half a billion words, too many to simulate. Use the fast engine."
        )
    counts = np.array([len(actions) for actions in loaded.actions])
    leads = [max(action.lead for action in actions) for actions in loaded.actions]
    drains = [k.on_host and any(isinstance(step, Recv) for step in k.program) for k in kernels]
    first_rows = np.cumsum(counts * sizes) - counts * sizes - starts[:-1]
    (routers, router_links), (ramps, ramp_links) = _router_inlets(network), _ramp_inlets(network)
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
        routers=routers,
        ramps=ramps,
        fan_out=np.append(network.fan_out, np.ones(len(sender_core))).astype(np.int8),
    )
    return machine, np.append(router_links, ramp_links)
