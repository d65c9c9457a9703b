"""Which flows take the time of the busiest link."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from codegen.estimate.contention import link_loads
from wafer_model.loader.phase import LoadedPhase


class LinkUser(NamedTuple):
    """Kernels go by their index in the phase. Exchanges within kernels have neither."""

    sender: int | None
    receiver: int | None
    cycles: int


def busiest_link_users(loaded: LoadedPhase) -> list[LinkUser]:
    loads = link_loads(loaded).tocoo()
    on_link = loads.col == np.bincount(loads.col, loads.data, minlength=1).argmax()
    between = {
        row: (sender[0], receiver[0])
        for row, (sender, receiver, _) in enumerate(loaded.transfers)
        if sender[0] != receiver[0]
    }
    cycles: Counter[tuple[int | None, int | None]] = Counter()
    for row, load in zip(loads.row[on_link].tolist(), loads.data[on_link].tolist()):
        cycles[between.get(row, (None, None))] += load
    return [LinkUser(*ends, round(load)) for ends, load in cycles.most_common()]
