"""A flow's receiving end: each PE picks its tile out of the words that its lane brought."""

import numpy as np

from wafer_model import isa
from wafer_model.engines.tiles.memory import Memory, Tiles
from wafer_model.engines.tiles.transport import NO_WORDS, Transport
from wafer_model.program import wire
from wafer_model.program.index_maps import PADDING, IndexMap
from wafer_model.program.instructions import Recv
from wafer_model.program.layout import Box, across, as_index, line_regions


def _padding(recv: Recv, found: IndexMap, dtype: str) -> np.ndarray:
    """The received tensor before any word has come: its padding is in place."""
    array = np.zeros(found.source.shape, isa.DTYPES[dtype])
    for view in recv.views:
        array = isa.evaluate(view, [array], view.infer(isa.spec_of_array(array)))
    return array


def received_tiles(
    transport: Transport, k: int, memory: Memory, recv: Recv, found: IndexMap, counts: list[int]
) -> Tiles:
    """`counts` are the words on each PE's lane."""
    kernel, listens = memory.kernel, found.lanes.listens.ravel()
    buffer = kernel.by_name[recv.buffer]
    dtype, per_word, boxes = buffer.dtype, wire.per_word(buffer.dtype), memory.boxes(buffer)
    lanes, positions = found.lane_labels(recv.views), found.stream_positions(recv.views, per_word)
    blank, sizes = _padding(recv, found, dtype), found.lanes.totals(found.source.words())

    def heard(pe: int) -> np.ndarray:
        words = transport.take(k, pe, recv.color, counts[pe])
        if recv.sparse:
            return wire.from_sparse_words(words, dtype, int(sizes[listens[pe]]))
        return wire.from_words(words, dtype)

    def filled(box: Box, elements: np.ndarray, positions: np.ndarray) -> np.ndarray:
        tile, wanted = blank[(*box, ...)].copy(), positions[(*box, ...)]
        tile[wanted != PADDING] = elements[wanted[wanted != PADDING]]
        return tile

    if kernel.on_host:
        whole = blank.copy()
        for pe, lane in enumerate(listens):
            whole[lanes == lane] = heard(pe)[positions[lanes == lane]]
        return [whole]
    if (second := recv.spread) is None:
        return [filled(box, heard(pe), positions) for pe, box in enumerate(boxes)]
    tiles, shares = [NO_WORDS] * len(boxes), found.shares(buffer, recv.views, second.axis).ravel()
    regions = line_regions(buffer.shape, buffer.layout, kernel.grid, across(second.axis))
    # Where each element comes in the stream of the line at hand.
    turn = np.full(buffer.shape, PADDING, np.int32)
    for line, region in zip(memory.lines(second.axis), map(as_index, regions)):
        lane_of, wanted = np.ravel(lanes[region]), np.ravel(positions[region])
        by_lane = np.argsort(lane_of, kind="stable")
        dealt = np.searchsorted(lane_of[by_lane], np.arange(found.lanes.size))
        order, total = np.full(len(by_lane), PADDING, np.int32), 0
        for pe in line:
            start, share = dealt[listens[pe]], int(shares[pe])
            kept = by_lane[start : start + share]
            transport.put(
                k, pe, second.send_color, wire.to_words(heard(pe)[wanted[kept]]), recv.lead
            )
            order[kept] = np.arange(total, total + share)
            dealt[listens[pe]], total = start + share, total + share + -share % per_word
        turn[region] = order.reshape(turn[region].shape)
        for pe in line:
            words = transport.take(k, pe, second.recv_color, total // per_word, lead=recv.lead)
            tiles[pe] = filled(boxes[pe], wire.from_words(words, dtype), turn)
    return tiles
