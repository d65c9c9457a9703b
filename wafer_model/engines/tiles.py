"""Runs a phase with no fusion: each PE computes its own tile from words that reached it."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from wafer_model import isa
from wafer_model.errors import Fault
from wafer_model.isa.operation import COMBINERS, Tile
from wafer_model.loader.phase import BufferKey, LoadedPhase
from wafer_model.program import wire
from wafer_model.program.index_maps import PADDING, IndexMap
from wafer_model.program.kernel import Buffer, ChainReduce, Compute, Kernel, Multicast, Recv, Send
from wafer_model.program.layout import (
    Box,
    across,
    box_at,
    box_shape,
    line_boxes,
    owned_sizes,
    tile_index,
)

Tiles = list[np.ndarray]
_NO_WORDS = np.zeros(0, np.uint32)


class Post(Protocol):
    """Carries words between PEs, which are numbered row by row in their kernel."""

    def put(self, kernel: int, pe: int, color: int, words: np.ndarray) -> None: ...

    def take(self, kernel: int, pe: int, color: int, count: int) -> np.ndarray: ...


class RoutedPost:
    """Delivers along the traced lanes, without time."""

    def __init__(self, loaded: LoadedPhase) -> None:
        self._sent: dict[tuple[int, int, int], deque[np.ndarray]] = defaultdict(deque)
        self._arrived: dict[tuple[int, int, int], deque[np.ndarray]] = defaultdict(deque)
        self._lanes: dict[tuple[int, int, int], tuple[list, list]] = {}
        for (source, a), (sink, b), bus in {t.bus: t for t in loaded.transfers}.values():
            send, recv = loaded.actions[source][a].send, loaded.actions[sink][b].recv
            assert send and recv
            turns = np.split(bus.lanes.senders, bus.lanes.starts[1:-1])
            lanes = [([(source, pe, send.color) for pe in turn.tolist()], []) for turn in turns]
            for pe, lane in zip(bus.receivers.tolist(), bus.lanes.listens.ravel()[bus.receivers]):
                lanes[lane][1].append((sink, pe, recv.color))
                self._lanes[sink, pe, recv.color] = lanes[lane]

    def put(self, kernel: int, pe: int, color: int, words: np.ndarray) -> None:
        self._sent[kernel, pe, color].append(words)

    def take(self, kernel: int, pe: int, color: int, count: int) -> np.ndarray:
        if not self._arrived[kernel, pe, color]:
            senders, receivers = self._lanes[kernel, pe, color]
            stream = np.concatenate([self._sent[sender].popleft() for sender in senders])
            for receiver in receivers:
                self._arrived[receiver].append(stream)
        return self._arrived[kernel, pe, color].popleft()


def _boxes(kernel: Kernel, buffer: Buffer) -> list[Box]:
    shape, layout = buffer.shape, buffer.layout
    if not any(layout):
        return [box_at(shape, layout, 0, 0)] * (kernel.width * kernel.height)
    return [box_at(shape, layout, x, y) for y, x in np.ndindex(kernel.grid)]


def _lines(kernel: Kernel, axis: str) -> list[list[int]]:
    members = np.arange(kernel.width * kernel.height).reshape(kernel.grid)
    return (members if axis == "x" else members.T).tolist()


def _padding(recv: Recv, found: IndexMap, dtype: str) -> np.ndarray:
    """The received tensor before any word has come: its padding is in place."""
    array = np.zeros(found.source.shape, isa.DTYPES[dtype])
    for view in recv.views:
        array = isa.evaluate(view, [array], view.infer(isa.spec_of_array(array)))
    return array


class TileEngine:
    def __init__(
        self, loaded: LoadedPhase, state: Mapping[BufferKey, np.ndarray], post: Post
    ) -> None:
        self._loaded, self._post = loaded, post
        self._memory: dict[BufferKey, Tiles] = {}
        self._known_boxes: dict[tuple, list[Box]] = {}
        self._actions = {
            (k, action.instruction): action
            for k, actions in enumerate(loaded.actions)
            for action in actions
            if not action.second_leg
        }
        for key, buffer in loaded.phase.buffers("constant"):
            stored, kernel = loaded.phase.tiles[key], loaded.kernels[key[0]]
            distinct: dict[int, np.ndarray] = {}
            self._memory[key] = [
                distinct.setdefault(index, stored[(index, *map(slice, box_shape(box)), ...)])
                for (y, x), box in zip(np.ndindex(kernel.grid), self._boxes(key[0], buffer))
                for index in [tile_index(buffer.layout, x, y)]
            ]
        for key, buffer in loaded.phase.buffers("state"):
            self._fill(key, buffer, state[key])

    def _boxes(self, k: int, buffer: Buffer) -> list[Box]:
        key = (k, buffer.shape, buffer.layout)
        if key not in self._known_boxes:
            self._known_boxes[key] = _boxes(self._loaded.kernels[k], buffer)
        return self._known_boxes[key]

    def _fill(self, key: BufferKey, buffer: Buffer, array: np.ndarray) -> None:
        array, boxes = np.asarray(array), self._boxes(key[0], buffer)
        whole = not any(buffer.layout)
        self._memory[key] = [array if whole else array[box] for box in boxes]

    def state(self) -> dict[BufferKey, np.ndarray]:
        arrays = {}
        for key, buffer in self._loaded.phase.buffers("state"):
            arrays[key] = np.zeros(buffer.shape, isa.DTYPES[buffer.dtype])
            for box, tile in zip(self._boxes(key[0], buffer), self._memory[key]):
                arrays[key][box] = tile
        return arrays

    def step(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        loaded = self._loaded
        for key, buffer in loaded.phase.host_buffers(Send):
            self._fill(key, buffer, inputs[buffer.source])
        for k, index in loaded.order:
            step = loaded.kernels[k].program[index]
            if isinstance(step, Compute):
                self._compute(k, step)
            elif isinstance(step, Send):
                self._send(k, index, step)
            elif isinstance(step, Recv):
                self._recv(k, index, step)
            elif isinstance(step, ChainReduce):
                self._reduce(k, step)
            elif isinstance(step, Multicast):
                self._multicast(k, step)
        return {b.source: self._memory[key][0] for key, b in loaded.phase.host_buffers(Recv)}

    def _compute(self, k: int, step: Compute) -> None:
        buffers = self._loaded.kernels[k].by_name
        output = buffers[step.output]
        boxes = self._boxes(k, output)
        first = self._boxes(k, buffers[step.inputs[0]]) if step.inputs else boxes
        results: Tiles = []
        # PEs that hold the very same operands would repeat the very same sum.
        done: dict[tuple, np.ndarray] = {}
        for pe, box in enumerate(boxes):
            operands = [self._memory[k, name][pe] for name in step.inputs]
            origins = tuple(s.start for s in box), tuple(s.start for s in first[pe])
            key = (origins, *map(id, operands))
            if key not in done:
                tile = Tile(box_shape(box), *origins)
                if 0 in tile.shape:
                    done[key] = np.zeros(tile.shape, isa.DTYPES[output.dtype])
                else:
                    done[key] = isa.evaluate(step.operation, operands, output.spec, tile)
            results.append(done[key])
        self._memory[k, step.output] = results

    def _send(self, k: int, index: int, send: Send) -> None:
        kernel, stream = self._loaded.kernels[k], self._actions[k, index].send
        assert stream is not None
        buffer = kernel.by_name[send.buffer]
        owned = owned_sizes(buffer.shape, buffer.layout, kernel.grid).ravel()
        for pe in stream.members.tolist():
            tile = self._memory[k, send.buffer][pe]
            pack = wire.to_sparse_words if send.sparse else wire.to_words
            self._post.put(k, pe, send.color, pack(tile) if owned[pe] or send.sparse else _NO_WORDS)

    def _take(self, k: int, pe: int, color: int, count: int) -> np.ndarray:
        words = self._post.take(k, pe, color, count)
        if len(words) != count:
            name = self._loaded.kernels[k].name
            raise Fault(f"kernel {name!r}: {len(words)} words came on color {color}, not {count}")
        return words

    def _recv(self, k: int, index: int, recv: Recv) -> None:
        if recv.own:
            self._send(k, index, recv.own)
        kernel, found = self._loaded.kernels[k], self._loaded.phase.maps[k, index]
        buffer, stream = kernel.by_name[recv.buffer], self._actions[k, index].recv
        assert stream is not None
        counts, listens = stream.words.ravel().tolist(), found.lanes.listens.ravel()
        dtype, per_word = buffer.dtype, wire.per_word(buffer.dtype)
        lanes, positions = (
            found.lane_labels(recv.views),
            found.stream_positions(recv.views, per_word),
        )
        blank, sizes = _padding(recv, found, dtype), found.lanes.totals(found.source.words())

        def heard(pe: int) -> np.ndarray:
            words = self._take(k, pe, recv.color, counts[pe])
            if recv.sparse:
                return wire.from_sparse_words(words, dtype, int(sizes[listens[pe]]))
            return wire.from_words(words, dtype)

        def filled(box: Box, elements: np.ndarray, positions: np.ndarray) -> np.ndarray:
            tile, wanted = blank[(*box, ...)].copy(), positions[(*box, ...)]
            tile[wanted != PADDING] = elements[wanted[wanted != PADDING]]
            return tile

        boxes = self._boxes(k, buffer)
        if kernel.on_host:
            whole = blank.copy()
            for pe, lane in enumerate(listens):
                whole[lanes == lane] = heard(pe)[positions[lanes == lane]]
            self._memory[k, recv.buffer] = [whole]
        elif recv.spread is None:
            tiles = [filled(box, heard(pe), positions) for pe, box in enumerate(boxes)]
            self._memory[k, recv.buffer] = tiles
        else:
            spread, tiles = recv.spread, [_NO_WORDS] * len(boxes)
            shares = found.shares(buffer, recv.views, spread.axis).ravel()
            regions = line_boxes(buffer.shape, buffer.layout, kernel.grid, across(spread.axis))
            # Where each element comes in the stream of the line at hand.
            turn = np.full(buffer.shape, PADDING, np.int32)
            for line, region in zip(_lines(kernel, spread.axis), regions):
                lane_of, wanted = np.ravel(lanes[region]), np.ravel(positions[region])
                by_lane = np.argsort(lane_of, kind="stable")
                dealt = np.searchsorted(lane_of[by_lane], np.arange(found.lanes.size))
                order, total = np.full(len(by_lane), PADDING, np.int32), 0
                for pe in line:
                    start, share = dealt[listens[pe]], int(shares[pe])
                    kept = by_lane[start : start + share]
                    self._post.put(k, pe, spread.send_color, wire.to_words(heard(pe)[wanted[kept]]))
                    order[kept] = np.arange(total, total + share)
                    dealt[listens[pe]], total = start + share, total + share + -share % per_word
                turn[region] = order.reshape(box_shape(region))
                for pe in line:
                    words = self._take(k, pe, spread.recv_color, total // per_word)
                    tiles[pe] = filled(boxes[pe], wire.from_words(words, dtype), turn)
            self._memory[k, recv.buffer] = tiles

    def _like(self, tile: np.ndarray, k: int, pe: int, color: int) -> np.ndarray:
        words = self._take(k, pe, color, wire.word_count(tile.size, tile.dtype.name))
        return wire.from_words(words, tile.dtype.name)[: tile.size].reshape(tile.shape)

    def _reduce(self, k: int, step: ChainReduce) -> None:
        tiles = self._memory[k, step.buffer]
        for line in _lines(self._loaded.kernels[k], step.axis):
            for sender, receiver in zip(line[:0:-1], line[-2::-1]):
                self._post.put(k, sender, step.send_color, wire.to_words(tiles[sender]))
                arrived = self._like(tiles[receiver], k, receiver, step.recv_color)
                with np.errstate(all="ignore"):
                    tiles[receiver] = np.asarray(COMBINERS[step.combine](tiles[receiver], arrived))

    def _multicast(self, k: int, step: Multicast) -> None:
        tiles = self._memory[k, step.buffer]
        for root, *rest in _lines(self._loaded.kernels[k], step.axis):
            self._post.put(k, root, step.color, wire.to_words(tiles[root]))
            for pe in rest:
                tiles[pe] = self._like(tiles[pe], k, pe, step.color)
