"""The footprints that a bus can have on this fabric, drawn when first asked for."""

from collections.abc import Iterator

import numpy as np

from passes.analysis.usable import reachable
from passes.routing.detours import Detours
from passes.routing.footprint import Footprint
from passes.routing.geometry import Ends, Path, draw_lanes, paths
from wafer_model.target import Target

# Work is counted in routers priced. These are what the other steps take, in that unit.
_ROUTER_WORK, _ROW_WORK, _VISIT_WORK, _DRAWING_WORK = 4, 600, 1000, 30_000
_MOST_ROUTERS_KEPT = 6_000_000


class Drawings:
    def __init__(self, target: Target) -> None:
        self.target, self.work = target, 0
        self._known: dict[Ends, dict[Path | None, Footprint | None]] = {}
        self._kept = 0
        self._damaged = np.pad(target.unusable_mask(), 1)

    def of(self, ends: Ends) -> Iterator[tuple[Path | None, Footprint]]:
        """Direct paths, and then a detour, whose path is None, if damage bars the first."""
        if self._kept > _MOST_ROUTERS_KEPT:
            self._known, self._kept = {}, 0
        known, direct = self._known.setdefault(ends, {}), paths(ends)
        for path in [*direct, None]:
            if path is None and (known[direct[0]] or not self.target.unusable):
                return
            if path not in known:
                known[path] = self._detour(ends) if path is None else self._draw(ends, path)
            if footprint := known[path]:
                yield path, footprint

    def _counted(self, footprint: Footprint) -> Footprint:
        self._kept += footprint.work
        self.work += _DRAWING_WORK + _ROUTER_WORK * footprint.work + _ROW_WORK * len(footprint.rows)
        return footprint

    def _draw(self, ends: Ends, path: Path) -> Footprint | None:
        if (lanes := draw_lanes(ends, path, self.target)) is None:
            return None
        found = self._counted(Footprint(lanes, ends, self.target))
        barred = self.target.unusable and found.touches(self._damaged)
        return None if barred else found

    def _detour(self, ends: Ends) -> Footprint | None:
        closed = np.pad(~reachable(self.target), 1, constant_values=True)
        detours = Detours(ends, closed, self.target)
        lanes = detours.around(draw_lanes(ends, Path(), self.target))
        self.work += _VISIT_WORK * detours.visits
        return self._counted(Footprint(lanes, ends, self.target)) if lanes else None
