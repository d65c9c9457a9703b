"""Runs a phase with no fusion: in every turn, each PE computes from the words that reached it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wafer_model import isa
from wafer_model.engines.tiles.collectives import run_collective
from wafer_model.engines.tiles.memory import Memory, Tiles
from wafer_model.engines.tiles.receives import received_tiles
from wafer_model.engines.tiles.transport import NO_WORDS, Transport
from wafer_model.isa.operation import COMBINERS, Tile
from wafer_model.loader.phase import BufferKey, LoadedPhase
from wafer_model.loader.streams import send_of
from wafer_model.loader.wiring import InstructionKey
from wafer_model.program import wire
from wafer_model.program.collectives import ABSENT
from wafer_model.program.instructions import Collective, Compute, Recv, Repeat, Send
from wafer_model.program.layout import TIME, all_levels, box_shape
from wafer_model.program.tiles import tile_index


class TileEngine:
    def __init__(
        self, loaded: LoadedPhase, state: Mapping[BufferKey, np.ndarray], transport: Transport
    ) -> None:
        self._loaded, self._transport = loaded, transport
        self._memories = [Memory(kernel) for kernel in loaded.kernels]
        for (k, name), buffer in loaded.phase.buffers("constant"):
            stored, memory = loaded.phase.tiles[k, name], self._memories[k]
            distinct: dict[int, np.ndarray] = {}
            tiles = [
                distinct.setdefault(index, stored[(index, *map(slice, box_shape(box)), ...)])
                for (y, x), box in zip(np.ndindex(memory.kernel.grid), memory.boxes(buffer))
                for index in [tile_index(buffer.layout, x, y)]
            ]
            memory.write(name, tiles)
        for key, buffer in loaded.phase.buffers("state"):
            self._memories[key[0]].fill(buffer, np.asarray(state[key]))

    def state(self) -> dict[BufferKey, np.ndarray]:
        arrays = {}
        for (k, name), buffer in self._loaded.phase.buffers("state"):
            arrays[k, name] = np.zeros(buffer.shape, isa.DTYPES[buffer.dtype])
            for box, tile in zip(self._memories[k].boxes(buffer), self._memories[k].read(name)):
                arrays[k, name][box] = tile
        return arrays

    def step(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        loaded, outputs = self._loaded, {}
        for _, buffer in loaded.phase.host_buffers(Recv):
            outputs[buffer.source] = np.zeros(buffer.source_spec.shape, isa.DTYPES[buffer.dtype])
        done: set[InstructionKey] = set()
        for k, start in loaded.order:
            kernel = loaded.kernels[k]
            if kernel.on_host or (k, start) in done:
                continue
            # A loop or a repeat runs whole at its start.
            span = range(start, 1 + kernel.repeats.get(start, kernel.loops.get(start, start)))
            done.update((k, index) for index in span)
            turns: dict[int, int | None] = {}
            for index, chunk in kernel.trace(span=span):
                step = kernel.program[index]
                turns |= {index: chunk} if isinstance(step, Repeat) else {}
                now = [turns[at] for at in kernel.nests[index]]
                if isinstance(step, Recv):
                    self._serve((k, index), now, inputs)
                self._run(k, index, chunk)
                if isinstance(step, Send):
                    self._serve((k, index), now, outputs)
        return outputs

    def _serve(
        self, key: InstructionKey, turns: list[Any], tensors: Mapping[str, np.ndarray]
    ) -> None:
        """Runs the host's end of a flow, if it has one."""
        k, index = self._loaded.partner(key)
        memory, step = self._memories[k], self._loaded.kernels[k].program[index]
        if memory.kernel.on_host and isinstance(step, Send | Recv):
            buffer = memory.kernel.by_name[step.buffer]
            tensor = np.asarray(tensors[buffer.source])[(*buffer.at_turns(turns), ...)]
            if isinstance(step, Send):
                memory.fill(buffer, tensor)
            self._run(k, index, None)
            if isinstance(step, Recv):
                tensor[...] = memory.read(buffer.name)[0]

    def _run(self, k: int, index: int, chunk: int | None) -> None:
        loaded, memory = self._loaded, self._memories[k]
        step = memory.kernel.program[index]
        if isinstance(step, Compute):
            memory.write(step.output, _computed(memory, step, chunk), chunk)
        elif isinstance(step, Repeat):
            memory.fill(memory.kernel.by_name[step.counter], np.array(chunk, np.int32))
        elif isinstance(step, Collective):
            run_collective(self._transport, k, memory, step, chunk)
        if send := send_of(step):
            words = loaded.sent_words(loaded.transfer_at[k, index]).ravel()
            pack, tiles = (
                wire.to_sparse_words if send.sparse else wire.to_words,
                memory.read(send.buffer),
            )
            for pe in np.flatnonzero(words != ABSENT).tolist():
                message = pack(tiles[pe]) if words[pe] else NO_WORDS
                if send.sparse:
                    message = np.pad(message, (0, words[pe] - len(message)))
                self._transport.put(k, pe, send.color, message)
        if isinstance(step, Recv):
            counts = loaded.heard_words(loaded.transfer_at[k, index]).ravel().tolist()
            found = loaded.phase.maps[k, index]
            memory.write(
                step.buffer, received_tiles(self._transport, k, memory, step, found, counts)
            )


def _computed(memory: Memory, step: Compute, chunk: int | None) -> Tiles:
    inputs, output = (
        [memory.kernel.by_name[x] for x in step.inputs],
        memory.kernel.by_name[step.output],
    )
    tiles, boxes = [memory.read(name, chunk) for name in step.inputs], memory.boxes(output, chunk)
    first, earlier, combine = memory.boxes(inputs[0], chunk) if inputs else boxes, None, "add"
    if chunk and not output.turns:
        rule = step.operation.rule([buffer.spec for buffer in inputs], output.spec)
        timed = {
            index.loop
            for access, buffer in zip(rule.operands, inputs)
            for index, split in zip(access, buffer.layout)
            if index and TIME in {level.axis for level in all_levels([split])}
        }
        if timed & set(rule.ordered):
            tiles[0] = memory.read(output.name)
        else:
            earlier, combine = memory.read(output.name), rule.combine
    results: Tiles = []
    # PEs that hold the very same operands would repeat the very same sum.
    done: dict[tuple, np.ndarray] = {}
    for pe, box in enumerate(boxes):
        operands = [each[pe] for each in tiles]
        origins = tuple(s.start for s in box), tuple(s.start for s in first[pe])
        if (key := (origins, box_shape(box), *map(id, operands))) not in done:
            tile = Tile(box_shape(box), *origins)
            if 0 in tile.shape:
                done[key] = np.zeros(tile.shape, isa.DTYPES[output.dtype])
            else:
                done[key] = isa.evaluate(step.operation, operands, output.spec, tile)
        with np.errstate(all="ignore"):
            results.append(
                np.asarray(COMBINERS[combine](earlier[pe], done[key])) if earlier else done[key]
            )
    return results
