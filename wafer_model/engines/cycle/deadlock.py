"""Explains a fabric in which nothing can move again."""

import numpy as np

from wafer_model.engines.cycle import machine as m
from wafer_model.engines.cycle.loop import State
from wafer_model.engines.cycle.machine import Machine, first_cores
from wafer_model.errors import Fault
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import Site

_MOST_LINES = 10


class Deadlock(Fault):
    """Every kernel waits for another."""


def explain(loaded: LoadedPhase, machine: Machine, state: State) -> Deadlock:
    action, sent, heard = (
        np.asarray(x) for x in (state.cores.action, state.cores.sent, state.cores.heard)
    )
    rows = machine.actions[machine.first_row + action * machine.row_step]
    starts = first_cores(loaded.kernels)
    sender_of = {transfer.receiver: transfer.sender for transfer in loaded.transfers}
    receiver_of = {transfer.sender: transfer.receiver for transfer in loaded.transfers}
    lines = []
    for k, kernel in enumerate(loaded.kernels):
        # The PE that is furthest behind is the one that holds the others up.
        steps = np.asarray(state.cores.step[starts[k] : starts[k + 1]])
        pe = int(np.lexsort((action[starts[k] : starts[k + 1]], steps))[0])
        core, site = starts[k] + pe, Site(k, int(action[starts[k] + pe]))
        stuck = loaded.actions[k][site.action]
        if stuck.recv and heard[core] < rows[core, m.RECV_COUNT]:
            wait = f"receive word {heard[core] + 1} on color {stuck.recv.color} from"
            other = sender_of[site]
        elif stuck.send:
            wait = f"send word {sent[core] + 1} on color {stuck.send.color} to"
            other = receiver_of[site]
        else:
            continue
        x, y = kernel.coordinates(np.array(pe))
        peer = loaded.kernels[other.kernel].place_of(
            loaded.actions[other.kernel][other.action].instruction
        )
        lines.append(f"{kernel.place_of(stuck.instruction)}: PE ({x}, {y}) waits to {wait} {peer}")
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    remedy = "Have both ends of each flow reach it in the same order."
    return Deadlock(
        "\n  ".join(
            [f"deadlock at cycle {int(state.time):,}:", *lines[:_MOST_LINES], *more, remedy]
        )
    )
