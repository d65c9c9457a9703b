"""Explains a fabric in which nothing can move again."""

from collections.abc import Sequence

import numpy as np

from wafer_model.engines.cycle import loop
from wafer_model.engines.cycle import microcode as m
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
        pe = int(np.lexsort((cores[:, loop.ROW], cores[:, loop.STEP]))[0])
        row = cores[pe, loop.ROW]
        thread, index = (
            state.threads[starts[k] + pe, code.rows[row, m.THREAD]],
            labels[row].instruction,
        )
        if hears := thread[m.RECV_COUNT] > 0:
            color = network.receivers.color[code.receivers[thread[m.RECV_END]]]
            wait = f"receive word {thread[loop.HEARD] + 1} on color {color}"
        else:
            color = network.senders.color[code.senders[thread[m.SEND_END]]]
            wait = f"send word {thread[loop.SENT] + 1} on color {color}"
        if transfer := loaded.transfer_at.get((k, index)):
            peer, at = transfer.sender if hears else transfer.receiver
            wait += f" {'from' if hears else 'to'} {loaded.kernels[peer].place_of(at)}"
        x, y = kernel.coordinates(np.array(pe))
        lines.append(f"{kernel.place_of(index)}: PE ({x}, {y}) waits to {wait}")
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    heading = f"deadlock at cycle {state.counters[loop.TIME]:,}:"
    remedy = "Have both ends of each flow reach it in the same order."
    return Deadlock("\n  ".join([heading, *lines[:_MOST_LINES], *more, remedy]))
