"""How the zeros of streamed weights shorten a phase's transfers and products."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wafer_model import isa
from wafer_model.loader.wiring import Transfer
from wafer_model.program.instructions import AllGather, Compute, Recv, Send
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import all_levels, box_at, box_shape
from wafer_model.program.tiles import to_tiles
from wafer_model.program.wire import nonzero, sparse_word_count, words_for_entries


class Zeros(NamedTuple):
    """For one kernel, by instruction: the words of each sparse send.
    And by buffer: the non-zeros on the PE that has the most."""

    words: dict[int, np.ndarray]
    most_nonzeros: dict[str, int]


class _Weight(NamedTuple):
    """The host's buffer that a weight came from, and the views of it since."""

    sent: Buffer
    views: tuple[isa.Operation, ...] = ()


def _likely_most(size: int, density: float, draws: int) -> int:
    """Of non-zeros in the fullest of so many pieces, if the zeros fall at random."""
    spread = math.sqrt(2 * math.log(draws) * size * density * (1 - density))
    return min(math.ceil(size * density + spread), size)


class _Counter:
    """In a repeat, every turn takes as long as the longest."""

    def __init__(self, inputs: Mapping[str, Any], density: float) -> None:
        self._inputs, self._density = inputs, density

    def _stack(self, sent: Buffer) -> np.ndarray:
        return np.asarray(self._inputs[sent.source]).reshape(-1, *sent.shape)

    def words(self, port: Kernel, sent: Buffer) -> np.ndarray:
        turns = math.prod(filter(None, sent.stacked))

        def count(box: Any) -> int:
            if sent.source in self._inputs:
                return max(sparse_word_count(array[(*box, ...)]) for array in self._stack(sent))
            size = math.prod(box_shape(box))
            return words_for_entries(_likely_most(size, self._density, turns), size, sent.dtype)

        boxes = (box_at(sent.shape, sent.layout, x, y) for y, x in np.ndindex(port.grid))
        return np.reshape(list(map(count, boxes)), port.grid)

    def most(self, weight: _Weight, buffer: Buffer) -> int:
        if weight.sent.source not in self._inputs:
            tiles = math.prod(level.parts for level in all_levels(buffer.splits))
            tiles *= math.prod(filter(None, weight.sent.stacked))
            return _likely_most(math.prod(buffer.tile), self._density, tiles)

        def most(array: np.ndarray) -> int:
            for view in weight.views:
                array = isa.evaluate(view, [array], view.infer(isa.spec_of_array(array)))
            tiles = to_tiles(nonzero(array), buffer.layout)
            return int(tiles.reshape(len(tiles), -1).sum(1).max())

        return max(map(most, self._stack(weight.sent)))


def _follow(kernel: Kernel, arriving: Mapping[int, Buffer]) -> dict[str, _Weight]:
    """The operands of products that are streamed weights, however they have moved since."""
    held: dict[str, _Weight] = {}
    used: dict[str, _Weight] = {}
    for index, step in enumerate(kernel.program):
        read = [held.get(kernel.storage(name)) for name in step.reads]
        source, views = read[0] if read else None, ()
        if isinstance(step, Recv):
            source, views = _Weight(arriving[index]) if index in arriving else source, step.views
        elif isinstance(step, Compute) and isinstance(step.operation, isa.View):
            views = (step.operation,)
        elif isinstance(step, Compute) and step.operation != isa.Map("copy"):
            if isinstance(step.operation, isa.Product):
                used |= {name: found for name, found in zip(step.reads, read) if found}
            source = None
        elif not isinstance(step, Compute | AllGather):
            source = None
        for name in map(kernel.storage, step.writes[:1]):
            held.pop(name, None)
            if source:
                held[name] = source._replace(views=(*source.views, *views))
    return used


def count_zeros(
    kernels: Sequence[Kernel],
    transfers: Sequence[Transfer],
    inputs: Mapping[str, Any],
    density: float,
) -> list[Zeros]:
    """A weight that `inputs` lacks is taken to have this `density` of non-zeros."""
    counter, zeros = _Counter(inputs, density), [Zeros({}, {}) for _ in kernels]
    arriving: dict[int, dict[int, Buffer]] = {}
    for (port, sent_at), (k, received_at), _ in transfers:
        if isinstance(send := kernels[port].program[sent_at], Send) and send.sparse:
            sent = arriving.setdefault(k, {})[received_at] = kernels[port].by_name[send.buffer]
            zeros[port].words[sent_at] = counter.words(kernels[port], sent)
    for k, weights in arriving.items():
        for name, weight in _follow(kernels[k], weights).items():
            zeros[k].most_nonzeros[name] = counter.most(weight, kernels[k].by_name[name])
    return zeros
