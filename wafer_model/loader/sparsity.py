"""How the zeros of streamed weights shorten a phase's transfers and products."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wafer_model import isa
from wafer_model.program.instructions import Recv, Send
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import box_at
from wafer_model.program.tiles import to_tiles
from wafer_model.program.wire import nonzero, sparse_word_count


class Zeros(NamedTuple):
    """For one kernel, by instruction: the words of each sparse send.
    And by buffer: the non-zeros on the PE that has the most."""

    words: dict[int, np.ndarray]
    most_nonzeros: dict[str, int]


def count_zeros(
    zeros: tuple[Zeros, Zeros],
    ends: tuple[tuple[Kernel, int], tuple[Kernel, int]],
    inputs: Mapping[str, Any],
) -> None:
    """Adds one sparse transfer to the `Zeros` of its sender and of its receiver."""
    (port, sent_at), (kernel, received_at) = ends
    send, recv = port.program[sent_at], kernel.program[received_at]
    assert isinstance(send, Send) and isinstance(recv, Recv)
    sent = port.by_name[send.buffer]
    if sent.source not in inputs:
        # A weight without values is taken to have no zeros.
        zeros[1].most_nonzeros[recv.buffer] = math.prod(kernel.by_name[recv.buffer].tile)
        return
    # In a repeat, every turn's message is filled up to the length of the longest.
    stack = np.asarray(inputs[sent.source]).reshape(-1, *sent.shape)
    boxes = [box_at(sent.shape, sent.layout, x, y) for y, x in np.ndindex(port.grid)]
    words = [max(sparse_word_count(array[(*box, ...)]) for array in stack) for box in boxes]
    zeros[0].words[sent_at] = np.reshape(words, port.grid)

    def most(array: np.ndarray) -> int:
        for view in recv.views:
            array = isa.evaluate(view, [array], view.infer(isa.spec_of_array(array)))
        tiles = to_tiles(nonzero(array), kernel.by_name[recv.buffer].layout)
        return int(tiles.reshape(len(tiles), -1).sum(1).max())

    zeros[1].most_nonzeros[recv.buffer] = max(map(most, stack))
