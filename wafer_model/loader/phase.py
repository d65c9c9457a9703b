"""One configuration of the wafer: programs, routes, index maps and resident tiles."""

import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wafer_model.errors import Fault
from wafer_model.loader.actions import Action, actions_of
from wafer_model.loader.checks.dataflow import check_dataflow
from wafer_model.loader.checks.delivery import (
    check_index_map,
    check_transfer,
    sent_buffer,
    source_of,
)
from wafer_model.loader.checks.space import check_memory, check_rectangles
from wafer_model.loader.network import Network
from wafer_model.loader.ordering import check_liveness, value_order
from wafer_model.loader.sparsity import Zeros, count_zeros
from wafer_model.loader.wiring import Transfer, connect
from wafer_model.program.index_maps import IndexMap
from wafer_model.program.kernel import Buffer, Compute, Kernel, Recv, Send
from wafer_model.program.layout import from_tiles, is_partition, tiles_shape, to_tiles
from wafer_model.target import Target

# A buffer or an instruction of a kernel, which goes by its index.
BufferKey = tuple[int, str]
StepKey = tuple[int, int]


@dataclass(frozen=True)
class Phase:
    """`routes` has the columns of `network.Route`; `tiles` come from `layout.to_tiles`."""

    kernels: tuple[Kernel, ...]
    routes: np.ndarray
    maps: Mapping[StepKey, IndexMap]
    tiles: Mapping[BufferKey, np.ndarray]

    def buffers(self, *kinds: str) -> Iterator[tuple[BufferKey, Buffer]]:
        for k, kernel in enumerate(self.kernels):
            for buffer in kernel.buffers:
                if buffer.kind in kinds:
                    yield (k, buffer.name), buffer

    def host_buffers(self, instruction: type[Send | Recv]) -> Iterator[tuple[BufferKey, Buffer]]:
        """What the host sends to the wafer, or what it receives."""
        for k, kernel in enumerate(self.kernels):
            for step in kernel.program if kernel.on_host else ():
                if isinstance(step, instruction):
                    yield (k, step.buffer), kernel.by_name[step.buffer]


def derive_index_maps(kernels: tuple[Kernel, ...], network: Network) -> dict[StepKey, IndexMap]:
    """The maps that make each receive expect what these routes bring it, as a linker would."""
    actions = [actions_of(kernel, {}, network.target) for kernel in kernels]
    maps = {}
    for sender, receiver, bus in connect(network, kernels, actions):
        origin = kernels[sender.kernel]
        action = actions[receiver.kernel][receiver.action]
        buffer = sent_buffer(origin, actions[sender.kernel][sender.action])
        if buffer and not action.second_leg:
            maps[receiver.kernel, action.instruction] = IndexMap(
                source_of(origin, buffer), bus.lanes
            )
    return maps


class LoadedPhase:
    """A phase that has been traced and checked, as every engine needs it."""

    def __init__(self, phase: Phase, target: Target, network: Network | None = None) -> None:
        self.phase, self.target, self.kernels = phase, target, phase.kernels
        check_rectangles(self.kernels, target)
        for kernel in self.kernels:
            check_dataflow(kernel)
            check_memory(kernel, target)
        for key, buffer in phase.buffers("constant", "state"):
            self._check_tiles(key, buffer)
        self.network = network or Network(phase.routes, target)
        self._zeros = [Zeros({}, {}) for _ in self.kernels]
        self.actions = [self._actions(k) for k in range(len(self.kernels))]
        self.transfers = connect(self.network, self.kernels, self.actions)
        for transfer in self.transfers:
            sender, receiver = ((self.kernels[k], self.actions[k][a]) for k, a in transfer[:2])
            found = phase.maps.get((transfer.receiver.kernel, receiver[1].instruction))
            check_transfer(transfer, sender, receiver, found)

    def _check_tiles(self, key: BufferKey, buffer: Buffer) -> None:
        place = f"kernel {self.kernels[key[0]].name!r}, buffer {buffer.name!r}"
        tiles, shape = self.phase.tiles.get(key), tiles_shape(buffer.shape, buffer.layout)
        if tiles is None or tiles.shape != shape or tiles.dtype.name != buffer.dtype:
            raise Fault(f"{place}: the weights lack its tiles, {buffer.dtype}{list(shape)}")
        if is_partition(buffer.shape, buffer.layout):
            return
        if buffer.kind == "state":
            raise Fault(f"{place}: the tiles of a state may not overlap or leave gaps")
        rebuilt = to_tiles(from_tiles(tiles, buffer.shape, buffer.layout), buffer.layout)
        if rebuilt.tobytes() != tiles.tobytes():
            raise Fault(f"{place}: its tiles disagree where they overlap")

    def _actions(self, k: int) -> list[Action]:
        kernel, maps = self.kernels[k], {}
        for index, step in enumerate(kernel.program):
            if isinstance(step, Recv):
                check_index_map(kernel, index, self.phase.maps.get((k, index)))
                maps[index] = self.phase.maps[k, index]
        return actions_of(kernel, maps, self.target)

    def fed(self, inputs: Mapping[str, Any]) -> "LoadedPhase":
        """The phase with the word counts and times that these streamed weights' zeros give it."""
        zeros = [Zeros({}, {}) for _ in self.kernels]
        for transfer in self.transfers:
            (source, sent), (sink, received) = (self.step_key(transfer, side) for side in (0, 1))
            if getattr(self.kernels[source].program[sent], "sparse", False):
                ends = (self.kernels[source], sent), (self.kernels[sink], received)
                count_zeros((zeros[source], zeros[sink]), ends, inputs)
        if not any(found.words for found in zeros):
            return self
        fed = copy.copy(self)
        fed._zeros, fed.actions = zeros, []
        for k, kernel in enumerate(self.kernels):
            maps = {index: found for (at, index), found in self.phase.maps.items() if at == k}
            fed.actions.append(actions_of(kernel, maps, self.target, zeros[k]))
        return fed

    def compute_cycles(self, k: int, step: Compute) -> int:
        return self.kernels[k].compute_cycles(step, self.target, self._zeros[k].most_nonzeros)

    def check_liveness(self) -> None:
        """Kept apart from loading, so that the cycle engine can show a deadlock as it happens."""
        check_liveness(self.kernels, self.actions, self.transfers)

    @functools.cached_property
    def order(self) -> list[StepKey]:
        return value_order(self.kernels, self.actions, self.transfers)

    def step_key(self, transfer: Transfer, side: int) -> StepKey:
        """The instruction at the sending (0) or receiving (1) side of a transfer."""
        k, a = transfer.sender if side == 0 else transfer.receiver
        return k, self.actions[k][a].instruction
