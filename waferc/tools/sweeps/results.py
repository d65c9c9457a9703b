"""What a sweep found, as plain data and as tables."""

import os
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from codegen.report.formatting import aligned, percent, printable
from codegen.report.page.summary import DISCLAIMER
from wafer_model.errors import Error
from wafer_model.files import write_atomically
from waferc.tools.destinations import check_destinations

_WIDTH, _BAR_CHARACTERS = 100, 12


@dataclass(frozen=True)
class Outcome:
    """From the report of a real compile. `mode` is the one taken, and speeds are estimates."""

    mode: str
    width: int
    height: int
    samples_per_second: float
    cycles_per_step: int
    first_step_cycles: int
    active_pes: int
    utilization: float
    memory: float
    bottleneck: str
    host_ops: int

    @staticmethod
    def of(report: dict[str, Any]) -> "Outcome":
        target = report["target"]
        fullest = max((kernel["bytes_per_pe"] for kernel in report["kernels"]), default=0)
        speeds = ("samples_per_second", "cycles_per_step", "first_step_cycles")
        return Outcome(
            **{key: report[key] for key in ("mode", *speeds, "active_pes", "utilization")},
            width=target["width"],
            height=target["height"],
            memory=fullest / target["sram_bytes"],
            bottleneck=report["bottleneck"]["kind"],
            host_ops=len(report["host_ops"]),
        )


@dataclass(frozen=True)
class Row:
    """A setting, with either its outcome or the reason that it does not fit."""

    batch: int
    precision: str
    mode: str
    target: str
    outcome: Outcome | None
    reason: str | None = None

    @property
    def mode_text(self) -> str:
        taken = self.outcome.mode if self.outcome else self.mode
        return taken if taken == self.mode else f"{self.mode}: {taken}"

    def __str__(self) -> str:
        return f"batch {self.batch:,}, {self.precision}, {self.mode_text}, {printable(self.target)}"


def _first_problem(reason: str) -> str:
    """A ValidationError has a heading, and then a line for each problem."""
    return " ".join(line.strip() for line in reason.split("\n")[:2]).replace(
        "problems: ", "problems, such as ", 1
    )


def plot_format(path: Path) -> Literal["svg", "png"]:
    if path.suffix.lower() not in (".svg", ".png"):
        raise Error(f"{path}: a plot is SVG or PNG. Give a name that ends in .svg or .png.")
    return "svg" if path.suffix.lower() == ".svg" else "png"


@dataclass(frozen=True)
class Sweep:
    """In `smallest`, a row's target is the wafer that was cut to its outcome's width and height."""

    rows: tuple[Row, ...]
    smallest: tuple[Row, ...]

    @property
    def fastest(self) -> Row | None:
        speeds = {row: row.outcome.samples_per_second for row in self.rows if row.outcome}
        return max(speeds, key=speeds.__getitem__, default=None)

    def to_json(self) -> dict[str, Any]:
        return {key: list(rows) for key, rows in asdict(self).items()}

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """As SVG or PNG, by the name's ending."""
        from waferc.tools.sweeps.plot import render_plot  # Matplotlib is slow to import.

        check_destinations([path := Path(path)])
        write_atomically(path, render_plot(self, plot_format(path)))

    def _speed_lines(self) -> list[str]:
        best = self.fastest.outcome if self.fastest else None
        reasons: dict[str, int] = {}
        table: list[tuple[str, ...]] = [
            (
                *("batch", "precision", "mode", "target", "samples/s", ""),
                *("cycles/step", "PEs", "util.", "memory", "limit"),
            )
        ]
        for row in self.rows:
            if best and (found := row.outcome):
                length = _BAR_CHARACTERS * found.samples_per_second / best.samples_per_second
                figures = (
                    f"{found.samples_per_second:,.0f}",
                    "#" * max(round(length), 1),
                    f"{found.cycles_per_step:,}",
                    f"{found.active_pes:,}",
                    percent(found.utilization),
                    percent(found.memory),
                    found.bottleneck,
                )
            else:
                note = reasons.setdefault(_first_problem(row.reason or ""), len(reasons) + 1)
                figures = ("-", f"no fit [{note}]", *[""] * 5)
            table.append((f"{row.batch:,}", row.precision, row.mode_text, row.target, *figures))
        notes = [
            textwrap.fill(f"[{n}] {printable(why)}", _WIDTH, subsequent_indent="    ")
            for why, n in reasons.items()
        ]
        return [*aligned(table, left=(1, 2, 3, 5, 10)), *[""] * bool(notes), *notes]

    def _smallest_lines(self) -> list[str]:
        table = [("batch", "precision", "mode", "cut from", "fabric", "PEs", "samples/s")]
        for row in self.smallest:
            found, figures = row.outcome, ("none", "-", "-")
            if found:
                size, pes = f"{found.width}x{found.height}", f"{found.width * found.height:,}"
                figures = (size, pes, f"{found.samples_per_second:,.0f}")
            table.append((f"{row.batch:,}", row.precision, row.mode, row.target, *figures))
        heading = "The smallest fabric that fits, each confirmed by a compile:"
        return ["", heading, *aligned(table, left=(1, 2, 3))] if self.smallest else []

    def __str__(self) -> str:
        hosted = any(row.outcome and row.outcome.host_ops for row in self.rows)
        lines = [DISCLAIMER, *["They leave out the time of host ops."] * hosted, ""]
        verdict = f"Fastest: {self.fastest}." if self.fastest else "No setting fits."
        return "\n".join([*lines, *self._speed_lines(), "", verdict, *self._smallest_lines()])
