"""The analytic estimate of a phase's speed. docs/internals/timing.md gives its model."""

from dataclasses import dataclass

import numpy as np

from codegen.estimate.cells import Cells, Clock
from codegen.estimate.contention import Contention
from codegen.estimate.local import LocalTiming
from codegen.estimate.timetable import Timetable
from codegen.estimate.transfers import LaneTiming, lane_timings
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import Compute, End, Next, Recv, Send

_STEPS, _SETTLING_STEPS = 16, 9
# The most clocks along each side of a kernel.
MOST_CELLS = 8


@dataclass
class Occupation:
    """The cycles of a step for which a kernel works, if it never waits for another."""

    compute: float = 0
    collectives: float = 0
    flows: float = 0
    io: float = 0

    @property
    def total(self) -> float:
        return self.compute + self.collectives + self.flows + self.io


@dataclass(frozen=True)
class Estimate:
    """`period` is the steady time between steps, and `latency` that until the first is out."""

    period: float
    latency: float
    kernels: list[Occupation]
    # The busiest link, as `Network.describe_link` gives it, and its cycles in a step.
    link: tuple[int, int, str]
    link_cycles: float


def _charged(
    loaded: LoadedPhase, timings: list[LaneTiming], local: list[LocalTiming]
) -> list[list[float]]:
    cycles = [list(timing.cycles) for timing in local]
    for transfer, timing in zip(loaded.transfers, timings):
        for (k, index), moved in dict(zip(transfer[:2], timing.moved)).items():
            overlaps = getattr(loaded.kernels[k].program[index], "token", "")
            busy = float(moved.max()) if overlaps else timing.duration
            each = loaded.setup_cycles(transfer, (k, index)) + busy
            cycles[k][index] += each * loaded.times(transfer)
    return cycles


def _occupation(loaded: LoadedPhase, k: int, cycles: list[float]) -> Occupation:
    found = Occupation()
    for index, step in enumerate(loaded.kernels[k].program):
        part = "compute" if isinstance(step, Compute | End | Next) else "collectives"
        if isinstance(step, Send | Recv):
            ends = {kernel for kernel, _ in loaded.transfer_at[k, index][:2]}
            part = "collectives" if len(ends) == 1 else "flows"
            part = "io" if any(loaded.kernels[kernel].on_host for kernel in ends) else part
        setattr(found, part, getattr(found, part) + cycles[index])
    return found


def _relayed(loaded: LoadedPhase, cells: list[Cells]) -> list[Clock]:
    """The words that each kernel's cores pass on in a step, for flows that it does not wait for."""
    stolen = [np.zeros(each.shape) for each in cells]
    if not len(loaded.relays.lanes):
        return stolen
    words = np.zeros(len(loaded.network.lane_senders))
    own: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in cells]
    for transfer in loaded.transfers:
        lanes, totals = (
            transfer.bus.network_lanes,
            transfer.bus.lanes.totals(loaded.sent_words(transfer)),
        )
        totals = totals * loaded.times(transfer)
        words[lanes] += totals
        for k, index in set(transfer[:2]):
            if not getattr(loaded.kernels[k].program[index], "token", ""):
                own[k].append((lanes, totals))
    for k, kernel in enumerate(loaded.kernels):
        (x, y, lanes), others = loaded.relays.within(kernel), words.copy()
        for waited, totals in own[k]:
            others[waited] -= totals
        each = np.bincount(y * kernel.width + x, others[lanes])
        stolen[k] = cells[k].largest(np.arange(len(each)), each)
    return stolen


def _timed(
    loaded: LoadedPhase, most_cells: int
) -> tuple[list[Cells], list[LaneTiming], list[LocalTiming]]:
    cells = [Cells(kernel.grid, most_cells) for kernel in loaded.kernels]
    return (
        cells,
        lane_timings(loaded, cells),
        [LocalTiming(loaded, k, each) for k, each in enumerate(cells)],
    )


def instruction_cycles(loaded: LoadedPhase) -> list[list[float]]:
    """For each kernel, what each instruction takes of its occupation."""
    return _charged(loaded, *_timed(loaded, MOST_CELLS)[1:])


def estimate(loaded: LoadedPhase, most_cells: int = MOST_CELLS) -> Estimate:
    loaded.check_liveness()
    cells, timings, local = _timed(loaded, most_cells)
    contention = Contention(loaded, [timing.duration for timing in timings])
    # A lone kernel with repeats has no pipeline to fill.
    steps, settling = (
        (3, 1) if any(k.repeats for k in loaded.kernels) else (_STEPS, _SETTLING_STEPS)
    )
    timetable = Timetable(loaded, timings, local, contention, _relayed(loaded, cells))
    times = timetable.output_times(steps)
    period = (times[-1] - times[settling]) / (steps - 1 - settling)
    cycles = _charged(loaded, timings, local)
    return Estimate(
        max(period, contention.link_cycles),
        times[0],
        [_occupation(loaded, k, each) for k, each in enumerate(cycles)],
        loaded.network.describe_link(contention.link),
        contention.link_cycles,
    )
