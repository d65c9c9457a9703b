"""The analytic estimate of a phase's speed. docs/timing.md gives the model and its checks."""

from dataclasses import dataclass

import numpy as np

from codegen.estimate.contention import Contention
from codegen.estimate.timetable import Timetable
from codegen.estimate.transfers import LumpedTiming, timing_of
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.kernel import Compute

_STEPS, _SETTLING_STEPS = 16, 9
# Past this product of PEs and kernels, each kernel gets one clock instead of one for each PE.
MOST_DETAIL = 400_000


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


def _occupations(loaded: LoadedPhase, durations: list[float]) -> list[Occupation]:
    found = [
        Occupation(
            sum(loaded.compute_cycles(k, s) for s in kernel.program if isinstance(s, Compute))
        )
        for k, kernel in enumerate(loaded.kernels)
    ]
    for (sender, receiver, _), duration in zip(loaded.transfers, durations):
        ends = {sender.kernel, receiver.kernel}
        part = "collectives" if len(ends) == 1 else "flows"
        part = "io" if any(loaded.kernels[k].on_host for k in ends) else part
        for k in ends:
            setattr(found[k], part, getattr(found[k], part) + duration + loaded.target.issue_cycles)
    return found


def estimate(loaded: LoadedPhase, most_detail: int = MOST_DETAIL) -> Estimate:
    loaded.check_liveness()
    sizes = [kernel.width * kernel.height for kernel in loaded.kernels]
    timings = [timing_of(loaded, transfer) for transfer in loaded.transfers]
    durations = [timing.duration for timing in timings]
    contention = Contention(loaded, durations)
    if sum(sizes) * len(sizes) > most_detail:
        ends = (
            (sizes[sender.kernel], sizes[receiver.kernel])
            for sender, receiver, _ in loaded.transfers
        )
        timings = [LumpedTiming(timing, *pair) for timing, pair in zip(timings, ends)]
        clocks = [0.0] * len(sizes)
    else:
        clocks = [np.zeros(size) for size in sizes]
    times = Timetable(loaded, timings, contention, clocks).output_times(_STEPS)
    period = (times[-1] - times[_SETTLING_STEPS]) / (_STEPS - 1 - _SETTLING_STEPS)
    return Estimate(
        max(period, contention.link_cycles),
        times[0],
        _occupations(loaded, durations),
        loaded.network.describe_link(contention.link),
        contention.link_cycles,
    )
