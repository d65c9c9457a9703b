"""Collectives, word by word between the PEs of each stretch."""

from itertools import pairwise

import numpy as np

from wafer_model.engines.tiles.memory import Memory, Tiles, part
from wafer_model.engines.tiles.transport import NO_WORDS, Transport
from wafer_model.isa.operation import COMBINERS
from wafer_model.program import wire
from wafer_model.program.collectives import ABSENT, Move, group_size, stages
from wafer_model.program.instructions import (
    AllGather,
    AllReduce,
    ChainReduce,
    Collective,
    Exchange,
    Multicast,
)


def _store(words: np.ndarray, into: np.ndarray) -> None:
    into[...] = wire.from_words(words, into.dtype.name)[: into.size].reshape(into.shape)


class _Stretch:
    """Messages are words. A PE goes by its place in the stretch."""

    def __init__(
        self,
        transport: Transport,
        k: int,
        pes: list[int],
        moves: list[Move],
        step: Collective,
        dtype: str,
    ) -> None:
        self.transport, self.k, self.pes, self.moves = transport, k, pes, moves
        self.combine, self.dtype, self.length = getattr(step, "combine", "add"), dtype, len(pes)

    def put(self, move: int, p: int, words: np.ndarray) -> None:
        self.transport.put(self.k, self.pes[p], int(self.moves[move].send_colors[p]), words)

    def take(self, move: int, p: int, count: int, kept: range | None = None) -> np.ndarray:
        color = int(self.moves[move].recv_colors[p])
        return self.transport.take(self.k, self.pes[p], color, count, kept)

    def combined(self, own: np.ndarray, arrived: np.ndarray) -> np.ndarray:
        values = (wire.from_words(words, self.dtype) for words in (own, arrived))
        with np.errstate(all="ignore"):
            return wire.to_words(COMBINERS[self.combine](*values))

    def chain(self, move: int, members: range, messages: Tiles) -> None:
        """Leaves the combination of the members' messages with the first of them."""
        for sender, receiver in pairwise(reversed(members)):
            self.put(move, sender, messages[sender])
            arrived = self.take(move, receiver, len(messages[receiver]))
            messages[receiver] = self.combined(messages[receiver], arrived)

    def ring(self, pieces: list[Tiles], reduces: bool) -> None:
        """pieces[p][j] is what p has of piece j. Each round, every PE passes one westward."""
        length, filled = self.length, [j for j, own in enumerate(pieces) if len(own[j])]
        for done in range(length - 1):
            for j in filled:
                sender = (j - done - reduces) % length
                self.put(0, sender, pieces[sender][j])
                own = pieces[receiver := (sender - 1) % length]
                arrived = self.take(1, receiver, len(pieces[j][j]))
                own[j] = self.combined(own[j], arrived) if reduces else arrived

    def all_gather(self, own: Tiles, ring: bool) -> list[Tiles]:
        if ring:
            pieces = [
                [NO_WORDS] * p + [x] + [NO_WORDS] * (self.length - p - 1) for p, x in enumerate(own)
            ]
            self.ring(pieces, False)
            return pieces
        for p, words in enumerate(own):
            self.put(0, p, words)
        ends = np.cumsum([len(words) for words in own])
        return [np.split(self.take(1, p, ends[-1]), ends[:-1]) for p in range(self.length)]

    def reduce(self, pieces: list[Tiles], step: Exchange) -> Tiles:
        """What each PE ends with: its own piece, or all of them."""
        everything, everyone = isinstance(step, AllReduce), range(self.length)
        if step.algorithm == "ring":
            self.ring(pieces, True)
            own = [pieces[p][p] for p in everyone]
            return list(map(np.concatenate, self.all_gather(own, True))) if everything else own
        messages, group = list(map(np.concatenate, pieces)), 1
        if step.algorithm == "tree":
            group = int(group_size(self.length))
            for head in everyone[::group]:
                self.chain(0, everyone[head : head + group], messages)
        self.chain(-2, everyone[::group], messages)
        self.put(-2, 0, messages[0])
        ends = np.cumsum([0, *map(len, pieces[0])]).tolist()
        kept = [None if everything else range(ends[p], ends[p + 1]) for p in everyone]
        return [self.take(-1, p, ends[-1], kept[p]) for p in everyone]


def run_collective(
    transport: Transport, k: int, memory: Memory, step: Collective, chunk: int | None
) -> None:
    kernel, size = memory.kernel, memory.kernel.grid.length(step.axis)
    source, buffer = kernel.by_name[step.reads[0]], kernel.by_name[step.buffer]
    length = step.length if isinstance(step, Exchange) else size
    moves = [move for stage in stages(step, size) for move in stage]
    tiles, boxes = memory.read(source.name, chunk), memory.boxes(source, chunk)
    wanted = memory.boxes(buffer, chunk)
    if isinstance(step, AllGather):
        memory.write(buffer.name, results := memory.blank(buffer, chunk), chunk)
    else:
        results = memory.destinations(buffer.name, chunk, source.name)
    for number, pes in enumerate(memory.lines(step.axis, length)):
        span = slice(start := number * length % size, start + length)
        local = [Move(*(colors[span] for colors in move)) for move in moves]
        stretch = _Stretch(transport, k, pes, local, step, buffer.dtype)
        if isinstance(step, AllGather):
            own = [wire.to_words(part(tiles[pe], boxes[pe], wanted[pe])) for pe in pes]
            for pe, pieces in zip(pes, stretch.all_gather(own, step.algorithm == "ring")):
                for holder, words in zip(pes, pieces):
                    if len(words):
                        _store(words, part(results[pe], wanted[pe], boxes[holder]))
            continue
        messages = [wire.to_words(tiles[pe]) for pe in pes]
        if isinstance(step, ChainReduce):
            stretch.chain(0, range(length), messages)
        elif isinstance(step, Multicast):
            stretch.put(0, 0, messages[0])
            for p in np.flatnonzero(local[0].recv_colors != ABSENT).tolist():
                messages[p] = stretch.take(0, p, len(messages[p]))
        else:
            assert isinstance(step, Exchange)
            if isinstance(step, AllReduce):
                pieces = [np.array_split(words, length) for words in messages]
            else:
                cut = ((part(tiles[pe], boxes[pe], wanted[j]) for j in pes) for pe in pes)
                pieces = [list(map(wire.to_words, each)) for each in cut]
            messages = stretch.reduce(pieces, step)
        for pe, words in zip(pes, messages):
            _store(words, results[pe])
