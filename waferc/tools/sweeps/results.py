"""What a sweep found, as plain data and as tables."""

import os
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from codegen.report.formatting import aligned, percent, printable, rate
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
    efficiency: float = 0
    replicas: int = 1
    tokens_per_second: float | None = None

    @staticmethod
    def of(report: dict[str, Any], sequence: int | None = None) -> "Outcome":
        target = report["target"]
        fullest = max((kernel["bytes_per_pe"] for kernel in report["kernels"]), default=0)
        speeds = ("efficiency", "samples_per_second", "cycles_per_step", "first_step_cycles")
        return Outcome(
            **{
                key: report[key]
                for key in ("mode", *speeds, "active_pes", "utilization", "replicas")
            },
            width=target["width"],
            height=target["height"],
            memory=fullest / target["sram_bytes"],
            bottleneck=report["bottleneck"]["kind"],
            host_ops=len(report["host_ops"]),
            tokens_per_second=sequence and sequence * report["samples_per_second"],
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
    replicas: int | str = 1

    @property
    def mode_text(self) -> str:
        taken = self.outcome.mode if self.outcome else self.mode
        return taken if taken == self.mode else f"{self.mode}: {taken}"

    @property
    def replicas_text(self) -> str:
        if self.outcome and self.replicas == "auto":
            return f"auto: {self.outcome.replicas}"
        return str(self.replicas)

    def __str__(self) -> str:
        replicas = [f"replicas {self.replicas_text}"] * (self.replicas != 1)
        words = (self.precision, self.mode_text, *replicas, printable(self.target))
        return f"batch {self.batch:,}, {', '.join(words)}"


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
    """In `smallest`, a row's target is the wafer that was cut to its outcome's width and height.

    `replicated` has the settings of `rows` that replicas made faster.
    """

    rows: tuple[Row, ...]
    smallest: tuple[Row, ...]
    replicated: tuple[Row, ...] = ()

    @property
    def compared(self) -> list[Row]:
        """Each of `rows`, and after it the same setting with replicas."""
        more = {(x.batch, x.precision, x.mode, x.target): [x] for x in self.replicated}
        return [
            each
            for x in self.rows
            for each in (x, *more.pop((x.batch, x.precision, x.mode, x.target), ()))
        ]

    @property
    def fastest(self) -> Row | None:
        speeds = {row: row.outcome.samples_per_second for row in self.compared if row.outcome}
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
                *(
                    "batch",
                    "precision",
                    "mode",
                    "replicas",
                    "target",
                    "efficiency",
                    "tokens/s" if best and best.tokens_per_second else "samples/s",
                    "",
                ),
                *("latency", "cycles/step", "PEs", "util.", "memory", "limit"),
            )
        ]
        for row in self.compared:
            if best and (found := row.outcome):
                length = _BAR_CHARACTERS * found.samples_per_second / best.samples_per_second
                figures = (
                    percent(found.efficiency),
                    rate(found.tokens_per_second or found.samples_per_second),
                    "#" * max(round(length), 1),
                    f"{found.first_step_cycles:,}",
                    f"{found.cycles_per_step:,}",
                    f"{found.active_pes:,}",
                    percent(found.utilization),
                    percent(found.memory),
                    found.bottleneck,
                )
            else:
                note = reasons.setdefault(_first_problem(row.reason or ""), len(reasons) + 1)
                figures = ("-", "-", f"no fit [{note}]", *[""] * 6)
            setting = row.precision, row.mode_text, row.replicas_text, row.target
            table.append((f"{row.batch:,}", *setting, *figures))
        notes = [
            textwrap.fill(f"[{n}] {printable(why)}", _WIDTH, subsequent_indent="    ")
            for why, n in reasons.items()
        ]
        return [*aligned(table, left=(1, 2, 4, 7, 13)), *[""] * bool(notes), *notes]

    def _smallest_lines(self) -> list[str]:
        table = [
            ("batch", "precision", "mode", "replicas", "cut from", "fabric", "PEs", "samples/s")
        ]
        for row in self.smallest:
            found, figures = row.outcome, ("none", "-", "-")
            if found:
                size, pes = f"{found.width}x{found.height}", f"{found.width * found.height:,}"
                figures = (size, pes, rate(found.samples_per_second))
            setting = row.precision, row.mode, row.replicas_text, row.target
            table.append((f"{row.batch:,}", *setting, *figures))
        heading = "The smallest fabric that fits, each confirmed by a compile:"
        return ["", heading, *aligned(table, left=(1, 2, 4))] if self.smallest else []

    def __str__(self) -> str:
        hosted = any(row.outcome and row.outcome.host_ops for row in self.rows)
        lines = [
            DISCLAIMER,
            "Latency is in cycles, until the first step is out.",
            *["The time of host ops is left out."] * hosted,
            "",
        ]
        verdict = f"Fastest: {self.fastest}." if self.fastest else "No setting fits."
        return "\n".join([*lines, *self._speed_lines(), "", verdict, *self._smallest_lines()])
