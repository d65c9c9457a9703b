"""Which flows take the time of the busiest link."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from codegen.estimate.links import LinkLoads
from wafer_model.loader.phase import LoadedPhase


class LinkUser(NamedTuple):
    """Kernels go by their index in the phase. Exchanges within kernels have neither."""

    sender: int | None
    receiver: int | None
    cycles: int


def busiest_link_users(loaded: LoadedPhase) -> list[LinkUser]:
    loads = LinkLoads(loaded)
    busiest = np.arange(len(loads.totals)) == loads.totals.argmax()
    cycles: Counter[tuple[int | None, int | None]] = Counter()
    for transfer, load in zip(loaded.transfers, loads.of_transfers(busiest)):
        if (ends := (transfer.sender[0], transfer.receiver[0]))[0] != ends[1]:
            cycles[ends] += round(float(load.cycles.sum()) * loaded.times(transfer))
    cycles[None, None] = round(loads.totals.max()) - cycles.total()
    return [LinkUser(*ends, load) for ends, load in (+cycles).most_common()]
