"""How many more transfers each instruction leaves microthreads and queues for."""

import numpy as np

from wafer_model.loader.checks.overlap import check_overlap
from wafer_model.loader.checks.rules import Relays
from wafer_model.program.instructions import Recv, Send
from wafer_model.program.kernel import Kernel
from wafer_model.target import Target


def spare_transfers(kernel: Kernel, target: Target, relays: Relays) -> np.ndarray:
    """Below 0 where it has too many. `relays` are in the kernel, with colors for their lanes.

    A relay for the kernel's own lanes runs only with their instruction, and others always.
    """
    overlap, own = check_overlap(kernel), {}
    for index, usage in overlap.usages.items():
        step = kernel.program[index]
        if not isinstance(step, Send | Recv) or (isinstance(step, Recv) and step.own):
            colors = usage.sends_on | usage.hears_on
            own[index] = np.isin(relays.lanes // 2, [color // 2 for color in colors])
    always = ~np.logical_or.reduce([np.zeros(len(relays.x), bool), *own.values()])
    spare = np.full(len(kernel.program), target.microthreads)
    known: dict[bytes, int] = {}
    for indices, last in overlap.together.items():
        active = np.logical_or.reduce([always, *(own[i] for i in indices & own.keys())])
        if (key := active.tobytes()) not in known:
            known[key] = relays.most_on_a_pe(active)
        needs = overlap.needs(indices)
        names = "microthreads", "input_queues", "output_queues"
        least = min(getattr(target, name) - needs[name] for name in names)
        spare[last] = min(spare[last], least - known[key])
    return spare
