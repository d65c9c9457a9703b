"""A system is wafers, their links and a weight store. Given the wafers' own times, this adds what
the others take, for the estimate and the cycle engine alike. docs/using/wafers.md describes it."""

from collections.abc import Sequence
from typing import NamedTuple

from wafer_model.artifact.contents import Artifact
from wafer_model.isa import TensorSpec
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.kernel import WORD_BYTES
from wafer_model.runtime.store import CODE


class Traffic(NamedTuple):
    """The bytes of a step that enter a wafer by its I/O channels, and those that leave."""

    inward: int
    outward: int


def traffic(loaded: LoadedPhase) -> Traffic:
    moved = [0, 0]
    for transfer in loaded.transfers:
        for end, (k, _) in enumerate(transfer[:2]):
            if loaded.kernels[k].on_host:
                words = loaded.sent_words(transfer).ravel()[transfer.bus.lanes.senders]
                moved[end] += int(words.sum(dtype=int)) * WORD_BYTES * loaded.times(transfer)
    return Traffic(*moved)


def _updated_bytes(compiled: Artifact) -> int:
    sizes = {name: array.nbytes for name, array in compiled.stored.items()}
    sizes |= {x.name: TensorSpec(x.shape, x.dtype).nbytes for x in compiled.interface.absent}
    return sum(sizes[state] for state, _ in compiled.interface.store.updates)


class System:
    """`link_cycles` is what the busiest link needs for a step, and `store_cycles` the store."""

    def __init__(self, compiled: Artifact, phases: Sequence[LoadedPhase]) -> None:
        """Streamed weights' zeros count as far as the `phases` have been fed them."""
        target, interface = compiled.target, compiled.interface
        self.wafers, self.chained = interface.wafers, interface.chained
        self.traffic = list(map(traffic, phases))
        whole = Traffic(*(sum(each[way] for each in self.traffic) for way in range(2)))
        self.link_bytes = max(map(max, self.traffic if self.chained else [whole]))
        # Weights are broadcast and gradients summed on the way, so the store sees one wafer's.
        # The optimizer reads and writes each of its states once.
        self.store_bytes = (sum(whole) + 2 * _updated_bytes(compiled)) * (CODE in compiled.stored)
        per_byte = target.clock_hz / target.link_bytes_per_second
        self.link_cycles = self.link_bytes * per_byte
        self.store_cycles = self.store_bytes * target.clock_hz / target.store_bytes_per_second
        hop = target.link_latency_ns * target.clock_hz / 1e9
        # What links add to the way through one step.
        self.crossing_cycles = 2 * hop * (self.wafers > 1)
        if self.chained:
            self.crossing_cycles = sum(hop + x.inward * per_byte for x in self.traffic[1:])

    def period(self, periods: Sequence[float]) -> float:
        """From each phase's own. Wafers in a chain work on different steps at once."""
        wafers = max(periods) if self.chained else sum(periods) + self.crossing_cycles
        return max(wafers, self.link_cycles, self.store_cycles)

    def latency(self, latencies: Sequence[float]) -> float:
        return max(sum(latencies) + self.crossing_cycles, self.link_cycles, self.store_cycles)
