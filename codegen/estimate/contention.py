"""Which transfers share links, and how much they slow one another while both run."""

import itertools
from collections.abc import Set
from typing import TYPE_CHECKING, Any

import numpy as np

from codegen.estimate.links import LinkLoads
from wafer_model.loader.phase import LoadedPhase

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Transfers are taken to meet on at most so many links of each bus, its fullest.
_MOST_LINKS = 8192


class Contention:
    """`busiest[t]` is the time that transfer t takes of its busiest link. No step can be shorter
    than `link_cycles`, what all transfers together take of the link numbered `link`."""

    def __init__(self, loaded: LoadedPhase, durations: list[float]) -> None:
        # Imported here, since running an artifact needs no SciPy.
        from scipy.sparse import csr_array

        links = LinkLoads(loaded, _MOST_LINKS)
        self.link, self.link_cycles = int(links.totals.argmax()), float(links.totals.max())
        rows, number = links.of_transfers(links.watched), np.cumsum(links.watched) - 1
        starts = np.cumsum([0] + [len(row.links) for row in rows])
        columns, cycles = (np.concatenate([row[i] for row in rows] or [[]]) for i in (0, 1))
        shape = len(rows), int(number[-1]) + 2
        loads: Any = csr_array((cycles, number[columns.astype(np.int64)], starts), shape=shape)
        loads.sum_duplicates()
        spans = itertools.pairwise(loads.indptr)
        self.busiest = [float(loads.data[start:stop].max(initial=0)) for start, stop in spans]
        # The share of a transfer's time for which it keeps each link busy.
        loads.data /= np.repeat(np.maximum(durations, self.busiest), np.diff(loads.indptr))
        # For each transfer and each link that may be overfilled.
        self._shares = _contested(loads.T.tocsr()).T.copy()
        users = (self._shares > 0).astype(np.float32)
        meets = users @ users.T > 0
        self.rivals = [set(np.flatnonzero(row).tolist()) - {t} for t, row in enumerate(meets)]
        self._known: dict[frozenset[int], dict[int, float]] = {}

    def speeds_around(self, changed: int, active: Set[int]) -> dict[int, float]:
        """New speeds, as shares of full speed, for the transfers that a start or an end affects."""
        joined, waiting = set(), [changed]
        while waiting:
            found = (self.rivals[waiting.pop()] & active) - joined
            joined |= found
            waiting += found
        return self.speeds(frozenset(joined | ({changed} & active)))

    def speeds(self, running: frozenset[int]) -> dict[int, float]:
        if running not in self._known:
            self._known[running] = self._fair_speeds(running)
        return self._known[running]

    def _fair_speeds(self, running: frozenset[int]) -> dict[int, float]:
        """All speed up together; those on a link that fills up stay at that speed."""
        transfers = sorted(running)
        shares, speeds = self._shares[transfers], np.ones(len(transfers))
        shares, rising = shares[:, shares.sum(0) > 1], np.ones(len(transfers), bool)
        while (shares := shares[:, shares[rising].any(0)]).size:
            limits = (1 - speeds[~rising] @ shares[~rising]) / shares[rising].sum(0)
            if limits[full := limits.argmin()] >= 1:
                break
            stopped = rising & (shares[:, full] > 0)
            speeds[stopped], rising[stopped] = limits[full], False
        return dict(zip(transfers, speeds.tolist()))


def _contested(by_link: "csr_array") -> np.ndarray:
    """Of the links that the same transfers would overfill, the fullest: its share of each."""
    totals, links = by_link.sum(1), np.arange(by_link.shape[0])  # pyright: ignore[reportOptionalSubscript]
    links = links[totals > 1.001]
    marks = np.random.default_rng(0).integers(1, 2**40, by_link.shape[1])  # pyright: ignore[reportOptionalSubscript]
    users = np.append(0, np.cumsum(marks[by_link.indices]))[by_link.indptr]
    links = links[np.argsort(-totals[links], kind="stable")]
    fullest = links[np.unique(np.diff(users)[links], return_index=True)[1]]
    return by_link[fullest].toarray().astype(float)
