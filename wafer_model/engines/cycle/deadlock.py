"""Explains a fabric in which nothing can move again."""

from collections.abc import Sequence

import numpy as np

from wafer_model.engines.cycle import loop
from wafer_model.engines.cycle.microcode import Label, Microcode, first_cores
from wafer_model.errors import Fault
from wafer_model.loader.phase import LoadedPhase

_MOST_LINES = 10


class Deadlock(Fault):
    """Every kernel waits for another."""


def explain(
    loaded: LoadedPhase, code: Microcode, labels: Sequence[Label], state: loop.State
) -> Deadlock:
    starts, network, lines = first_cores(loaded.kernels), loaded.network, []
    for k, kernel in enumerate(loaded.kernels):
        # The PE that is furthest behind is the one that holds the others up.
        cores = state.cores[starts[k] : starts[k + 1]]
        pe = int(np.lexsort((cores["row"], cores["step"]))[0])
        row = cores["row"][pe]
        thread, index = (
            state.threads[starts[k] + pe, code.rows["thread"][row]],
            labels[row].instruction,
        )
        if hears := thread["to_hear"] > 0:
            color = network.receivers.color[code.receivers[thread["receiver"]]]
            wait = f"receive word {thread['heard'] + 1} on color {color}"
        else:
            color = network.senders.color[code.senders[thread["sender"]]]
            wait = f"send word {thread['sent'] + 1} on color {color}"
        if transfer := loaded.transfer_at.get((k, index)):
            peer, at = transfer.sender if hears else transfer.receiver
            wait += f" {'from' if hears else 'to'} {loaded.kernels[peer].place_of(at)}"
        x, y = kernel.coordinates(np.array(pe))
        lines.append(f"{kernel.place_of(index)}: PE ({x}, {y}) waits to {wait}")
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    heading = f"deadlock at cycle {state.counters['time'][0]:,}:"
    remedy = "Have both ends of each flow reach it in the same order."
    return Deadlock("\n  ".join([heading, *lines[:_MOST_LINES], *more, remedy]))
