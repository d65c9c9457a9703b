"""The result of running a program on the cycle engine."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from codegen.fingerprint import TRACE_KEY, fingerprint
from codegen.report.formatting import percent, printable
from wafer_model.engines.cycle import Activity, CycleEngine, LinkLoad, Span, chrome_trace
from wafer_model.files import write_atomically
from wafer_model.loader.phase import LoadedPhase
from wafer_model.system import System

_LINKS_SHOWN = 5
# Intervals that never become equal go round in a pattern; this many cover the usual ones.
_UNSETTLED_INTERVALS = 6


def _period(engine: CycleEngine) -> float:
    later = np.diff(engine.output_cycles)[-_UNSETTLED_INTERVALS:]
    return engine.steady_interval() or float(later.mean())


@dataclass(frozen=True)
class Simulation:
    """`outputs` are the last step's. There is one engine for each phase."""

    outputs: dict[str, np.ndarray]
    steps: int
    clock_hz: int
    engines: list[CycleEngine]
    phases: Sequence[LoadedPhase] = ()
    system: System | None = None

    @property
    def cycles(self) -> int:
        return sum(engine.cycle for engine in self.engines)

    @property
    def cycles_per_step(self) -> float:
        """The steady interval between outputs. A single step, or one with host ops, does not
        overlap the next: then it is the time from the first input to the last output."""
        if self.steps == 1:
            return self.first_step_cycles
        periods = list(map(_period, self.engines))
        return float(self.system.period(periods) if self.system else sum(periods))

    @property
    def first_step_cycles(self) -> float:
        latencies = [engine.output_cycles[0] for engine in self.engines]
        return float(self.system.latency(latencies) if self.system else sum(latencies))

    @property
    def kernels(self) -> list[Activity]:
        return [activity for engine in self.engines for activity in engine.activity()]

    @property
    def links(self) -> list[LinkLoad]:
        """Each phase's links, the busiest first."""
        return [link for engine in self.engines for link in engine.link_loads()]

    @property
    def timeline(self) -> list[Span]:
        spans, offset = [], 0
        for engine in self.engines:
            spans += [
                s._replace(start=s.start + offset, end=s.end + offset) for s in engine.timeline()
            ]
            offset += engine.cycle
        return spans

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file that Perfetto opens."""
        trace = chrome_trace(self.timeline, self.clock_hz)
        trace["otherData"] = {TRACE_KEY: fingerprint(self.phases)}
        write_atomically(Path(path), json.dumps(trace).encode())

    def __str__(self) -> str:
        kernels = self.kernels
        width = max([len("kernel"), *(len(printable(found.kernel)) for found in kernels)])
        measure = "between outputs" if self.steps > 1 else "from input to output"
        lines = [
            f"Simulated {self.cycles:,} cycles: {self.cycles_per_step:,.0f} {measure}.",
            "",
            f"{'kernel':<{width}}  {'busy':>7}  {'starved':>7}  {'blocked':>7}",
        ]
        for name, *parts in kernels:
            shares = "  ".join(f"{percent(part / sum(parts)):>7}" for part in parts)
            lines.append(f"{printable(name):<{width}}  {shares}")
        lines += ["", "Busiest links:"]
        for link in sorted(self.links, key=lambda link: -link.wavelets)[:_LINKS_SHOWN]:
            lines.append(
                f"  into ({link.x}, {link.y}) from the {link.side}: {link.wavelets:,} wavelets"
            )
        return "\n".join(lines)
