"""How many more transfers each instruction leaves microthreads and queues for."""

import numpy as np

from wafer_model.loader.checks.overlap import check_overlap
from wafer_model.loader.checks.rules import RELAY_NEEDS, Relays, needs_at_once
from wafer_model.program.instructions import Recv, Send
from wafer_model.program.kernel import Kernel
from wafer_model.target import Target


def spare_transfers(kernel: Kernel, target: Target, relays: Relays) -> np.ndarray:
    """Below 0 where it has too many. `relays` are in the kernel, with colors for their lanes."""
    overlap, own = check_overlap(kernel), {}
    for index, usage in overlap.usages.items():
        step = kernel.program[index]
        if not isinstance(step, Send | Recv) or (isinstance(step, Recv) and step.own):
            colors = usage.sends_on | usage.hears_on
            own[index] = np.isin(relays.lanes // 2, [color // 2 for color in colors])
    spare = np.full(len(kernel.program), target.microthreads)
    for last, needs in needs_at_once(overlap, relays, own):
        spare[last] = min(spare[last], *(getattr(target, x) - needs[x] for x in RELAY_NEEDS))
    return spare
