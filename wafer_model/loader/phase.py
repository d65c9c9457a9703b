"""One configuration of the wafer: programs, routes, index maps and resident tiles."""

import copy
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wafer_model import costs
from wafer_model.errors import Fault
from wafer_model.limits import MOST_TURNS
from wafer_model.loader.checks import delivery
from wafer_model.loader.checks.dataflow import check_dataflow
from wafer_model.loader.checks.overlap import check_overlap
from wafer_model.loader.checks.rules import check_queues, check_routers
from wafer_model.loader.checks.space import check_memory, check_rectangles
from wafer_model.loader.lines import trace_collectives
from wafer_model.loader.network import Network
from wafer_model.loader.ordering import check_liveness, value_order
from wafer_model.loader.sparsity import Zeros, count_zeros
from wafer_model.loader.streams import Shares, send_of, sent_words, shares_of
from wafer_model.loader.wiring import InstructionKey, Transfer, connect
from wafer_model.program.index_maps import IndexMap
from wafer_model.program.instructions import Compute, Recv, Send
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import is_partition
from wafer_model.program.tiles import from_tiles, tiles_shape, to_tiles
from wafer_model.target import Target

# A buffer of a kernel, which goes by its index.
BufferKey = tuple[int, str]


@dataclass(frozen=True)
class Phase:
    """`routes` has the columns of `network.Route`; `tiles` come from `tiles.to_tiles`.

    A phase from format 1 is `untabled`: it set no memory aside for its index tables.
    A `weightless` one was compiled from shapes alone, and has no tiles.
    """

    kernels: tuple[Kernel, ...]
    routes: np.ndarray
    maps: Mapping[InstructionKey, IndexMap]
    tiles: Mapping[BufferKey, np.ndarray]
    untabled: bool = False
    weightless: bool = False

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


@dataclass(frozen=True)
class Schedule:
    """All that the fast engine needs of a phase's routes: an order in which its instructions can
    run, and the sender and receiver of each flow."""

    order: tuple[InstructionKey, ...]
    flows: tuple[tuple[InstructionKey, InstructionKey], ...]


def derive_index_maps(
    kernels: tuple[Kernel, ...], transfers: list[Transfer]
) -> dict[InstructionKey, IndexMap]:
    """The maps that make each receive expect what the routes bring it, as a linker would."""
    maps = {}
    for (k, index), receiver, bus in transfers:
        send = send_of(kernels[k].program[index])
        assert send is not None
        source = delivery.source_of(kernels[k], kernels[k].by_name[send.buffer])
        maps[receiver] = IndexMap(source, bus.lanes)
    return maps


class LoadedPhase:
    """A phase that has been traced and checked, as every engine needs it."""

    def __init__(
        self, phase: Phase, target: Target, traced: tuple[Network, list[Transfer]] | None = None
    ) -> None:
        self.phase, self.target, self.kernels = phase, target, phase.kernels
        check_rectangles(self.kernels, target)
        overlaps = []
        for kernel in self.kernels:
            check_dataflow(kernel)
            overlaps.append(check_overlap(kernel))
            check_memory(kernel, target)
        for key, buffer in phase.buffers("constant", "state"):
            self._check_tiles(key, buffer)
        self.network = traced[0] if traced else Network(phase.routes, target)
        self.relays = check_routers(self.network)
        self._zeros, self.assumed_sparsity = [Zeros({}, {}) for _ in self.kernels], 0.0
        # For each receive: the runs of words that a PE keeps, and the words of its second leg.
        self.runs: dict[InstructionKey, int] = {}
        self.shares: dict[InstructionKey, Shares] = {}
        self._check_receives()
        self.line_lanes = [trace_collectives(self.network, kernel) for kernel in self.kernels]
        self.transfers = traced[1] if traced else connect(self.network, self.kernels)
        delivery.check_ports(self.transfers, self.kernels)
        own = [dict(found) for found in self.line_lanes]
        for transfer in self.transfers:
            delivery.check_transfer(transfer, self.kernels, phase.maps[transfer.receiver])
            delivery.check_repeats(transfer, self.kernels)
            if transfer.sender == transfer.receiver:
                k, index = transfer.sender
                own[k][index] = [*own[k].get(index, ()), transfer.bus.network_lanes]
        # Whether each kernel has more colors than queues.
        self.rebinds = [False] * len(self.kernels)
        # The most queues, microthreads and filters that any PE takes at once.
        self.most_needs: Counter[str] = Counter()
        for k, kernel in enumerate(self.kernels):
            if not kernel.on_host:
                use = check_queues(kernel, target, overlaps[k], self.relays, own[k])
                self.rebinds[k], self.most_needs = use.rebinds, self.most_needs | use.most

    def _check_tiles(self, key: BufferKey, buffer: Buffer) -> None:
        place = f"kernel {self.kernels[key[0]].name!r}, buffer {buffer.name!r}"
        if buffer.kind == "state" and not is_partition(buffer.shape, buffer.layout):
            raise Fault(f"{place}: the tiles of a state may not overlap or leave gaps")
        if self.phase.weightless:
            return
        tiles, shape = self.phase.tiles.get(key), tiles_shape(buffer.shape, buffer.layout)
        if tiles is None or tiles.shape != shape or tiles.dtype.name != buffer.dtype:
            raise Fault(f"{place}: the weights lack its tiles, {buffer.dtype}{list(shape)}")
        if is_partition(buffer.shape, buffer.layout):
            return
        rebuilt = to_tiles(from_tiles(tiles, buffer.shape, buffer.layout), buffer.layout)
        if rebuilt.tobytes() != tiles.tobytes():
            raise Fault(f"{place}: its tiles disagree where they overlap")

    def _check_receives(self) -> None:
        for k, kernel in enumerate(self.kernels):
            for index, step in enumerate(kernel.program):
                if not isinstance(step, Recv):
                    continue
                delivery.check_index_map(kernel, index, self.phase.maps.get((k, index)))
                found = self.phase.maps[k, index]
                self.runs[k, index], table = delivery.picking_of(kernel, step, found.source)
                if table > step.table_bytes and not self.phase.untabled:
                    raise Fault(
                        f"{kernel.place_of(index)}: its index map needs a table of {table} bytes, "
                        f"and it has {step.table_bytes}"
                    )
                if step.spread:
                    self.shares[k, index] = shares_of(kernel, step, found)
                    delivery.check_shares(kernel, index, step, self.shares[k, index])

    def fed(self, inputs: Mapping[str, Any], sparsity: float = 0) -> "LoadedPhase":
        """The phase with the word counts and times that these streamed weights' zeros give it.
        Of any other weight, the share `sparsity` is taken for zeros."""
        zeros = count_zeros(self.kernels, self.transfers, inputs, 1 - sparsity)
        if not any(found.words for found in zeros):
            return self
        fed = copy.copy(self)
        fed._zeros, fed.assumed_sparsity = zeros, sparsity
        return fed

    def sent_words(self, transfer: Transfer) -> np.ndarray:
        """The words from each PE of the sending kernel, or ABSENT."""
        k, index = transfer.sender
        send = send_of(self.kernels[k].program[index])
        assert send is not None
        known = self._zeros[k].words.get(index)
        return sent_words(self.kernels[k], send) if known is None else known

    def heard_words(self, transfer: Transfer) -> np.ndarray:
        lanes = transfer.bus.lanes
        return lanes.totals(self.sent_words(transfer))[lanes.listens]

    def compute_cycles(self, k: int, step: Compute) -> int:
        nonzeros = self._zeros[k].most_nonzeros
        return costs.compute_cycles(self.target, self.kernels[k], step, nonzeros)

    def setup_cycles(self, transfer: Transfer, key: InstructionKey) -> int:
        """What it takes the kernel at one end of a flow to start it."""
        sends, hears = (key == end for end in transfer[:2])
        merges = sends and transfer.bus.merges
        return costs.setup_cycles(self.target, sends + hears, merges, self.rebinds[key[0]])

    def partner(self, key: InstructionKey) -> InstructionKey:
        """The other end of a flow."""
        sender, receiver, _ = self.transfer_at[key]
        return receiver if key == sender else sender

    def times(self, transfer: Transfer) -> int:
        """How often a flow runs in a step."""
        return max(self.kernels[k].times(index) for k, index in transfer[:2])

    def trace(
        self, k: int, most_turns: int = MOST_TURNS, most_repeats: int = MOST_TURNS
    ) -> Iterator[tuple[int, int | None]]:
        """As `Kernel.trace`. A host port follows the repeats of the kernel that it serves."""
        kernel = self.kernels[k]
        ends = {self.partner((k, i)): i for i in range(len(kernel.program) * kernel.on_host)}
        if not any(self.kernels[other].nests[at] for other, at in ends):
            return kernel.trace(most_turns, most_repeats)
        other = min(ends)[0]
        served = ((other, at) for at, _ in self.kernels[other].trace(1, most_repeats))
        return ((ends[key], None) for key in served if key in ends)

    def check_liveness(self) -> None:
        """Kept apart from loading, so that the cycle engine can show a deadlock as it happens."""
        check_liveness(self.kernels, self.transfers)

    def schedule(self) -> Schedule:
        self.check_liveness()
        flows = tuple((transfer.sender, transfer.receiver) for transfer in self.transfers)
        return Schedule(tuple(self.order), flows)

    @functools.cached_property
    def order(self) -> list[InstructionKey]:
        return value_order(self.kernels, self.transfers)

    @functools.cached_property
    def transfer_at(self) -> dict[InstructionKey, Transfer]:
        """The transfer of each send and each receive."""
        return {key: transfer for transfer in self.transfers for key in transfer[:2]}

    @functools.cached_property
    def drains(self) -> list[int]:
        """Whose end is a step's: the host's receiving ports and kernels with repeats, or all."""
        ports = sorted({k for (k, _), _ in self.phase.host_buffers(Recv)})
        repeating = [k for k, kernel in enumerate(self.kernels) if kernel.repeats]
        return repeating + ports if ports else list(range(len(self.kernels)))
