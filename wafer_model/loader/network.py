"""Follows the router tables to learn who talks to whom.

One color of one router is a node. Connected nodes form a lane: senders merge, in turn, up to a
hub, and from there the stream fans out to receivers. A node with several inputs serves them in
the order of `INPUT_ORDER`, moving on at each end marker and passing on only the last.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wafer_model.errors import Fault
from wafer_model.ranges import joined_ranges
from wafer_model.target import Target

NORTH, EAST, SOUTH, WEST, RAMP = 1, 2, 4, 8, 16
INPUT_ORDER = (RAMP, NORTH, EAST, SOUTH, WEST)
STEPS = {NORTH: (0, -1), EAST: (1, 0), SOUTH: (0, 1), WEST: (-1, 0)}
OPPOSITE = {NORTH: SOUTH, EAST: WEST, SOUTH: NORTH, WEST: EAST}
PORT_NAMES = {NORTH: "north", EAST: "east", SOUTH: "south", WEST: "west", RAMP: "ramp"}
MOST_INPUTS = 4
NONE = -1


class Route(NamedTuple):
    """One color on a rectangle of routers. With `swap`, wavelets leave on color ^ 1.

    With `relay` as well, the core makes that change: the words go down the ramp on one color, and
    come back up on the other.
    """

    x: int
    y: int
    width: int
    height: int
    color: int
    rx: int
    tx: int
    swap: int = 0
    relay: int = 0


@dataclass
class Ends:
    """The cores, and host channels just off an edge, that feed nodes or are fed by them."""

    x: np.ndarray
    y: np.ndarray
    color: np.ndarray
    node: np.ndarray

    def __post_init__(self) -> None:
        # By color, y and x + 1, each end plus one, so that untouched pages need no filling.
        shape = (int(x.max(initial=0)) + 2 for x in (self.color, self.y, self.x + 1))
        self._table = np.zeros(tuple(shape), np.int32)
        self._table[self.color, self.y, self.x + 1] = np.arange(1, len(self) + 1, dtype=np.int32)

    def __len__(self) -> int:
        return len(self.node)

    def find(self, x: np.ndarray, y: np.ndarray, color: np.ndarray | int) -> np.ndarray:
        """The index of the end at each place, or NONE."""
        # The last plane, row and column are empty, and stand for all that lie outside.
        place = (np.minimum(at, n - 1) for at, n in zip((color, y, x + 1), self._table.shape))
        return self._table[tuple(place)] - 1

    def place_of(self, end: int) -> str:
        return f"({self.x[end]}, {self.y[end]}) on color {self.color[end]}"


class _NodeIndex:
    """Finds nodes by their cells. A border of empty routers spares a test for the edge."""

    def __init__(self, x: np.ndarray, y: np.ndarray, color: np.ndarray) -> None:
        self.pitch = int(x.max(initial=0)) + 3
        self._plane = self.pitch * (int(y.max(initial=0)) + 3)
        self._places = (y + 1) * self.pitch + x + 1
        # It holds each node plus one, so that untouched pages need no filling.
        self._table = np.zeros((int(color.max(initial=0)) + 2) * self._plane, np.int32)
        self._table[self.cells(color)] = np.arange(1, len(x) + 1, dtype=np.int32)

    def cells(self, color: np.ndarray) -> np.ndarray:
        """Each node's router, on the color given for it."""
        return color.astype(np.int32) * self._plane + self._places

    def at(self, cells: np.ndarray) -> np.ndarray:
        return self._table[cells] - 1


class Network:
    """The nodes of one phase, and the lanes that they form. A broken table raises a Fault."""

    def __init__(self, routes: np.ndarray, target: Target) -> None:
        self.target = target
        self._paint(routes)
        self._find_lanes(self._join())

    def __len__(self) -> int:
        return len(self.x)

    def refuse(self, nodes: np.ndarray, cause: str) -> None:
        if len(nodes):
            n = nodes[0]
            raise Fault(f"router ({self.x[n]}, {self.y[n]}), color {self.color[n]}: {cause}")

    def _paint(self, routes: np.ndarray) -> None:
        target = self.target
        x, y, width, height, color, rx, tx, swap, relay = routes.astype(np.int64).T
        outside = (x < 0) | (y < 0) | (x + width > target.width) | (y + height > target.height)
        for bad, cause in [
            (outside | (width < 1) | (height < 1), "its rectangle is not inside the fabric"),
            ((color < 0) | (color | swap >= target.colors), f"there are {target.colors} colors"),
            ((rx < 1) | (rx > 31) | (tx < 1) | (tx > 31), "rx and tx each need a mask of 1 to 31"),
            ((swap < 0) | (swap > 1), "swap is 0 or 1"),
            ((relay < 0) | (relay > swap), "relay is 0, or 1 with a swap"),
        ]:
            if bad.any():
                row = int(bad.argmax())
                raise Fault(f"router ({x[row]}, {y[row]}), color {color[row]}: {cause}")
        areas = width * height
        if areas.sum() > target.width * target.height * target.colors:
            raise Fault("the router tables set more colors than the fabric has")
        line_y, lengths = joined_ranges(y, height, np.int32), np.repeat(width, height)
        self.x = joined_ranges(np.repeat(x, height), lengths, np.int32)
        self.y = np.repeat(line_y, lengths)
        self.color, self.rx, self.tx, self.out_color = (
            np.repeat(column.astype(np.uint8), areas) for column in (color, rx, tx, color ^ swap)
        )
        self.relay = np.repeat(relay > 0, areas)
        if target.unusable:
            damaged = target.unusable_mask()[self.y, self.x]
            self.refuse(np.flatnonzero(damaged), "the target marks it as unusable")

    def _index(self) -> _NodeIndex:
        index = _NodeIndex(self.x, self.y, self.color)
        found = index.at(index.cells(self.color))
        self.refuse(np.flatnonzero(found != np.arange(len(self), dtype=np.int32)), "set twice")
        if self.relay.any():
            taken = index.at(index.cells(self.out_color)) != NONE
            self.refuse(np.flatnonzero(self.relay & taken), "relays to a color that is set already")
        return index

    def _at_host(self, nodes: np.ndarray, port: int) -> np.ndarray:
        """Whether this port of each node is an I/O channel."""
        edge = {WEST: 0, EAST: self.target.width - 1}.get(port, NONE)
        at_edge = self.x[nodes] == edge
        at_edge[at_edge] = np.isin(self.y[nodes[at_edge]], self.target.channel_rows)
        return at_edge

    def _ends(self, masks: np.ndarray, colors: np.ndarray) -> tuple[Ends, np.ndarray]:
        found = []
        for port in (RAMP, WEST, EAST):
            nodes = np.flatnonzero(masks & port != 0).astype(np.int32)
            nodes = nodes if port == RAMP else nodes[self._at_host(nodes, port)]
            shift = STEPS.get(port, (0, 0))[0]
            found.append(
                (
                    nodes,
                    self.x[nodes] + shift,
                    np.full(len(nodes), INPUT_ORDER.index(port), np.int8),
                )
            )
        nodes, x, slots = map(np.concatenate, zip(*found))
        return Ends(x, self.y[nodes], colors[nodes], nodes), slots

    def _join(self) -> np.ndarray:
        """Sets `inputs[slot, node]` to a node, or to len(self) plus the index of a sender.

        Gives the nodes that each node feeds, one for each direction.
        """
        index = self._index()
        self.senders, sender_slots = self._ends(self.rx, self.color)
        self.receivers, _ = self._ends(self.tx, self.out_color)
        self.inputs = np.full((len(INPUT_ORDER), len(self)), NONE, np.int32)
        self.inputs[sender_slots, self.senders.node] = len(self) + np.arange(len(self.senders))
        outputs, cells = (
            np.full((len(self), len(STEPS)), NONE, np.int32),
            index.cells(self.out_color),
        )
        for direction, (port, (right, down)) in enumerate(STEPS.items()):
            nodes = np.flatnonzero(self.tx & port != 0)
            nodes = nodes[~self._at_host(nodes, port)] if right else nodes
            ahead = index.at(cells[nodes] + (down * index.pitch + right)).astype(np.intp)
            taken = (ahead != NONE) & (self.rx[ahead] & OPPOSITE[port] != 0)
            self.refuse(nodes[~taken], f"sends {PORT_NAMES[port]}, where nothing takes that color")
            givers = self.inputs[INPUT_ORDER.index(OPPOSITE[port])]
            outputs[nodes, direction], givers[ahead] = ahead, nodes
            self.refuse(nodes[givers[ahead] != nodes], "shares a port and a color")
        for slot, port in enumerate(INPUT_ORDER):
            unfed = np.flatnonzero((self.rx & port != 0) & (self.inputs[slot] == NONE))
            self.refuse(unfed, f"waits on its {PORT_NAMES[port]} port, which nothing feeds")
        self.fan_in, self.fan_out = np.bitwise_count(self.rx), np.bitwise_count(self.tx)
        self.refuse(np.flatnonzero(self.fan_in > MOST_INPUTS), f"has over {MOST_INPUTS} inputs")
        ends = self.receivers
        twice = ends.find(ends.x, ends.y, ends.color) != np.arange(len(ends), dtype=np.int32)
        self.refuse(ends.node[twice], "shares a port and a color")
        return outputs

    def _gather(self, outputs: np.ndarray) -> tuple[np.ndarray, list[tuple[np.ndarray, ...]]]:
        """Follows the senders' words to the hubs, and sets `count` on the way.

        Gives the hubs, and waves of (givers, the nodes that they feed), each after its own givers.
        """
        ends = self.fan_out > 1
        ends[self.receivers.node] = True
        waiting, is_hub = self.fan_in.astype(np.int32), np.zeros(len(self), bool)
        waves = []
        givers = len(self) + np.arange(len(self.senders))
        nodes = self.senders.node.astype(np.intp)
        while len(nodes):
            waves.append((givers, nodes))
            np.add.at(self.count, nodes, self.count[givers])
            np.subtract.at(waiting, nodes, np.int32(1))
            ready = nodes[waiting[nodes] == 0]
            # Two givers of one wave may feed the same node; only one of them leaves its mark.
            marks = -np.arange(1, len(ready) + 1, dtype=np.int32)
            waiting[ready] = marks
            ready = ready[waiting[ready] == marks]
            is_hub[ready] = at_end = ends[ready]
            givers = ready[~at_end]
            nodes = outputs.take(givers, 0).ravel()
            nodes = nodes[nodes != NONE].astype(np.intp)
        return np.flatnonzero(is_hub), waves

    def _fan_out(self, hubs: np.ndarray, outputs: np.ndarray) -> None:
        """Hands each hub's lane and count down to the nodes after it."""
        nodes, lanes, counts, hops = hubs, self.lane[hubs], self.count[hubs], 0
        while len(nodes):
            ahead = outputs.take(nodes, 0).ravel()
            fed = np.flatnonzero(ahead != NONE)
            nodes, lanes, hops = ahead[fed].astype(np.intp), lanes[fed // len(STEPS)], hops + 1
            self.refuse(nodes[self.fan_in[nodes] > 1], "merges a stream that has already forked")
            self.lane[nodes], self.hops[nodes], self.count[nodes] = lanes, hops, counts[lanes]

    def _find_lanes(self, outputs: np.ndarray) -> None:
        """Sets, for nodes and then senders: `lane`, `hops` to or from the hub, and the senders
        whose words pass, which are `count` of the lane's from its `first` turn."""
        size = len(self)
        # The spare last entry stands for NONE.
        total = size + len(self.senders) + 1
        self.count, self.hops, self.first = (np.zeros(total, np.int32) for _ in range(3))
        self.count[size:-1] = 1
        hubs, waves = self._gather(outputs)
        self.lane = np.full(total - 1, NONE, np.int32)
        self.lane[hubs] = np.arange(len(hubs))
        self._fan_out(hubs, outputs)
        merges, before = np.flatnonzero(self.fan_in > 1), 0
        for givers in self.inputs.take(merges, 1):
            self.first[givers] = before
            before = before + self.count[givers]
        for givers, nodes in reversed(waves):
            self.lane[givers], self.hops[givers] = self.lane[nodes], self.hops[nodes] + 1
            self.first[givers] += self.first[nodes]
        self.refuse(np.flatnonzero(self.lane[:size] == NONE), "is part of a loop, or follows one")
        self.lane_senders = self.count[hubs]
        self.lane_receivers = np.bincount(self.lane[self.receivers.node], minlength=len(hubs))

    def link_ids(self, x: np.ndarray, y: np.ndarray, slot: np.ndarray | int) -> np.ndarray:
        """A number for the link that enters (x, y) by an input slot; slot 5 is the ramp down."""
        return (y.astype(np.int64) * (self.target.width + 2) + x + 1) * 6 + slot

    def receiver_links(self) -> np.ndarray:
        return self.link_ids(self.receivers.x, self.receivers.y, len(INPUT_ORDER))

    def describe_link(self, link: int) -> tuple[int, int, str]:
        """The x and y that a link leads to, and the side that it comes from."""
        place, slot = divmod(link, 6)
        y, x = divmod(place, self.target.width + 2)
        return x - 1, y, [*(PORT_NAMES[port] for port in INPUT_ORDER), "router"][slot]
