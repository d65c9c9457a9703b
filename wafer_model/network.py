"""Follows the router tables to learn who talks to whom.

One color of one router is a node. Connected nodes form a lane: senders merge, in turn, up to a
hub, and from there the stream fans out to receivers. A node with several inputs serves them in
the order of `INPUT_ORDER`, moving on at each end marker and passing on only the last.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wafer_model.errors import Fault
from wafer_model.target import Target

NORTH, EAST, SOUTH, WEST, RAMP = 1, 2, 4, 8, 16
INPUT_ORDER = (RAMP, NORTH, EAST, SOUTH, WEST)
STEPS = {NORTH: (0, -1), EAST: (1, 0), SOUTH: (0, 1), WEST: (-1, 0)}
OPPOSITE = {NORTH: SOUTH, EAST: WEST, SOUTH: NORTH, WEST: EAST}
PORT_NAMES = {NORTH: "north", EAST: "east", SOUTH: "south", WEST: "west", RAMP: "ramp"}
MOST_INPUTS = 4
NONE = -1


class Route(NamedTuple):
    """One color on a rectangle of routers. With `swap`, wavelets leave on color ^ 1."""

    x: int
    y: int
    width: int
    height: int
    color: int
    rx: int
    tx: int
    swap: int = 0


def _keys(x: np.ndarray, y: np.ndarray, color: np.ndarray | int) -> np.ndarray:
    return ((y.astype(np.int64) << 16) + x + 1 << 5) + color


@dataclass
class Ends:
    """The cores, and host channels just off an edge, that feed nodes or are fed by them."""

    x: np.ndarray
    y: np.ndarray
    color: np.ndarray
    node: np.ndarray

    def __post_init__(self) -> None:
        keys = _keys(self.x, self.y, self.color)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = np.append(keys[self._order], -1)

    def __len__(self) -> int:
        return len(self.node)

    def find(self, x: np.ndarray, y: np.ndarray, color: int) -> np.ndarray:
        """The index of the end at each place, or NONE."""
        keys = _keys(x, y, color)
        spots = np.searchsorted(self._sorted[:-1], keys)
        return np.where(self._sorted[spots] == keys, np.append(self._order, NONE)[spots], NONE)

    def place_of(self, end: int) -> str:
        return f"({self.x[end]}, {self.y[end]}) on color {self.color[end]}"


class Network:
    """The nodes of one phase, and the lanes that they form. A broken table raises a Fault."""

    def __init__(self, routes: np.ndarray, target: Target) -> None:
        self.target = target
        self._paint(routes)
        self._join()
        self._find_lanes()

    def __len__(self) -> int:
        return len(self.x)

    def _refuse(self, nodes: np.ndarray, cause: str) -> None:
        if len(nodes):
            n = nodes[0]
            raise Fault(f"router ({self.x[n]}, {self.y[n]}), color {self.color[n]}: {cause}")

    def _paint(self, routes: np.ndarray) -> None:
        target = self.target
        x, y, width, height, color, rx, tx, swap = routes.astype(np.int64).T
        outside = (x < 0) | (y < 0) | (x + width > target.width) | (y + height > target.height)
        for bad, cause in [
            (outside | (width < 1) | (height < 1), "its rectangle is not inside the fabric"),
            ((color < 0) | (color | swap >= target.colors), f"there are {target.colors} colors"),
            ((rx < 1) | (rx > 31) | (tx < 1) | (tx > 31), "rx and tx each need a mask of 1 to 31"),
            ((swap < 0) | (swap > 1), "swap is 0 or 1"),
        ]:
            if bad.any():
                row = int(bad.argmax())
                raise Fault(f"router ({x[row]}, {y[row]}), color {color[row]}: {cause}")
        areas = width * height
        if areas.sum() > target.width * target.height * target.colors:
            raise Fault("the router tables set more colors than the fabric has")
        row = np.repeat(np.arange(len(routes), dtype=np.int32), areas)
        down, right = np.divmod(np.arange(len(row)) - (np.cumsum(areas) - areas)[row], width[row])
        self.x, self.y = (x[row] + right).astype(np.int32), (y[row] + down).astype(np.int32)
        self.color, self.rx, self.tx = (column.astype(np.uint8)[row] for column in (color, rx, tx))
        self.out_color = self.color ^ swap.astype(np.uint8)[row]
        damaged = target.unusable_mask()[self.y, self.x]
        self._refuse(np.flatnonzero(damaged), "the target marks it as unusable")
        # A border of empty routers spares the look-ups a test for the edge.
        extent = (32, int(self.y.max(initial=0)) + 3, int(self.x.max(initial=0)) + 3)
        self._at = np.full(extent, NONE, np.int32)
        nodes = np.arange(len(row), dtype=np.int32)
        self._at[self.color, self.y + 1, self.x + 1] = nodes
        self._refuse(nodes[self._at[self.color, self.y + 1, self.x + 1] != nodes], "set twice")

    def _at_host(self, nodes: np.ndarray, port: int) -> np.ndarray:
        """Whether this port of each node is an I/O channel."""
        edge = {WEST: 0, EAST: self.target.width - 1}.get(port, NONE)
        at_edge = self.x[nodes] == edge
        at_edge[at_edge] = np.isin(self.y[nodes[at_edge]], self.target.channel_rows)
        return at_edge

    def _ends(self, masks: np.ndarray, colors: np.ndarray) -> tuple[Ends, np.ndarray]:
        found = []
        for port in (RAMP, WEST, EAST):
            nodes = np.flatnonzero(masks & port).astype(np.int32)
            nodes = nodes if port == RAMP else nodes[self._at_host(nodes, port)]
            shift = STEPS.get(port, (0, 0))[0]
            found.append(
                (nodes, self.x[nodes] + shift, np.full(len(nodes), INPUT_ORDER.index(port)))
            )
        nodes, x, slots = map(np.concatenate, zip(*found))
        return Ends(x, self.y[nodes], colors[nodes], nodes), slots

    def _join(self) -> None:
        """Sets `inputs[slot, node]` to a node, or to len(self) plus the index of a sender."""
        self.senders, sender_slots = self._ends(self.rx, self.color)
        self.receivers, _ = self._ends(self.tx, self.out_color)
        self.inputs = np.full((len(INPUT_ORDER), len(self)), NONE, np.int32)
        self.inputs[sender_slots, self.senders.node] = len(self) + np.arange(len(self.senders))
        self._outputs = np.full((len(STEPS), len(self)), NONE, np.int32)
        for index, (port, (right, down)) in enumerate(STEPS.items()):
            nodes = np.flatnonzero(self.tx & port)
            nodes = nodes[~self._at_host(nodes, port)]
            ahead = self._at[
                self.out_color[nodes], self.y[nodes] + 1 + down, self.x[nodes] + 1 + right
            ]
            taken = (ahead != NONE) & (self.rx[ahead] & OPPOSITE[port] != 0)
            self._refuse(nodes[~taken], f"sends {PORT_NAMES[port]}, where nothing takes that color")
            slot = INPUT_ORDER.index(OPPOSITE[port])
            self._outputs[index, nodes] = ahead
            self.inputs[slot, ahead] = nodes
            self._refuse(nodes[self.inputs[slot, ahead] != nodes], "shares a port and a color")
        for slot, port in enumerate(INPUT_ORDER):
            unfed = np.flatnonzero((self.rx & port != 0) & (self.inputs[slot] == NONE))
            self._refuse(unfed, f"waits on its {PORT_NAMES[port]} port, which nothing feeds")
        self.fan_in, self.fan_out = np.bitwise_count(self.rx), np.bitwise_count(self.tx)
        self._refuse(np.flatnonzero(self.fan_in > MOST_INPUTS), f"has over {MOST_INPUTS} inputs")
        ends = self.receivers
        twice = np.diff(ends._sorted[:-1]) == 0
        self._refuse(ends.node[ends._order[1:][twice]], "shares a port and a color")
        del self._at

    def _levels(self) -> list[np.ndarray]:
        """The nodes, in waves such that each comes after those that feed it."""
        waiting = self.fan_in.astype(np.int8)
        np.subtract.at(waiting, self.senders.node, 1)
        levels = [np.flatnonzero(waiting == 0)]
        while len(levels[-1]):
            ready = []
            # One direction at a time reaches each node at most once.
            for ahead in self._outputs[:, levels[-1]]:
                ahead = ahead[ahead != NONE]
                waiting[ahead] -= 1
                ready.append(ahead[waiting[ahead] == 0])
            levels.append(np.concatenate(ready))
        self._refuse(np.flatnonzero(waiting), "is part of a loop, or follows one")
        return levels[:-1]

    def _find_lanes(self) -> None:
        """Sets, for nodes and then senders: `lane`, `hops` to or from the hub, and the senders
        whose words pass, which are `count` of the lane's from its `first` turn."""
        size, levels = len(self), self._levels()
        # The spare last entry stands for NONE.
        total = size + len(self.senders) + 1
        self.count = np.zeros(total, np.int32)
        self.count[size:-1] = 1
        self.lane, self.hops, self.first = (np.zeros(total, np.int32) for _ in range(3))
        is_hub = self.fan_out > 1
        is_hub[self.receivers.node] = True
        fanned = np.zeros(total, bool)
        for nodes in levels:
            inputs = self.inputs[:, nodes]
            self.count[nodes] = self.count[inputs].sum(0)
            past_hub = fanned[inputs].any(0)
            later = nodes[past_hub]
            self._refuse(later[self.fan_in[later] > 1], "merges a stream that has already forked")
            parents = inputs.max(0)[past_hub]
            is_hub[later] = False
            self.lane[nodes] = nodes
            self.lane[later], self.hops[later] = self.lane[parents], self.hops[parents] + 1
            fanned[nodes] = past_hub | is_hub[nodes]
        for nodes in reversed(levels):
            nodes = nodes[is_hub[nodes] | ~fanned[nodes]]
            inputs = self.inputs[:, nodes]
            counts = self.count[inputs]
            self.first[inputs] = self.first[nodes] + np.cumsum(counts, 0) - counts
            self.lane[inputs], self.hops[inputs] = self.lane[nodes], self.hops[nodes] + 1
        self.lane = (
            (np.cumsum(is_hub, dtype=np.int32) - 1)[self.lane[:-1]] if size else self.lane[:0]
        )
        self.lane_senders = self.count[:size][is_hub]
        self.lane_receivers = np.bincount(self.lane[self.receivers.node], minlength=is_hub.sum())
        del self._outputs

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
